"""The open-set detector beside its plain peers, on any folders of class folders, with some classes held out.

    bash run_all.sh domains birds steel satellite
    bash run_all.sh domains birds steel satellite --study ablation --shots 4

A domain is a folder of class folders, or holds `train` and `test` ones, and optionally a splits.json with lists of
known classes. Its other classes are the look-alike unknowns, and the other domains' test photos the unrelated ones.
"""

import argparse
import math
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError, first_few

STUDIES = ("peers", "ablation", "examples", "constants", "reports")


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("domains", type=Path, nargs="+", metavar="DIR", help="a folder for each domain")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the tables and the cache")
    add("--shots", type=cli.positive_int, nargs="+", default=[16, 4], help="first photos of a class (default: 16 4)")
    add("--study", choices=STUDIES, default="peers", help="see docs/open-set.md")
    cli.add_model_flags(parser)
    args = parser.parse_args(argv)
    args.cache = args.cache or args.output / "cache"
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

import numpy as np
import torch
from sklearn.metrics.cluster import contingency_matrix
from torch import Tensor

from apt_ood import files, processes
from apt_ood.data import photos
from apt_ood.data.class_names import TEMPLATE, name_classes
from apt_ood.data.features import Descriptors, FeatureSource, open_features
from apt_ood.data.folders import Classes, all_photos, labelled_photos, set_names
from apt_ood.data.lists import comparable
from apt_ood.reports import sorting, tables
from apt_ood.scoring import open_set, scores
from apt_ood.scoring.calibration import approximate_threshold
from apt_ood.scoring.gaussians import class_means, squared_distances
from apt_ood.scoring.metrics import ood_metrics
from apt_ood.scoring.open_set import Constants, OpenSet, clip_only, encode_names, joined, look_alike_ranks, select
from apt_ood.scoring.vocabulary import general_words, word_features

KNOWN_SHARE, SPLITS = 0.6, 3
GRID = {
    **{"ridge": (0.1, 1), "inflation": (0.3, 1), "background": (0.6, 0.9), "photo_weight": (2.5, 10)},
    **{"meaningful": (1, 4), "offset_shots": (1, 16), "pull": (0.03, 0.3)},
}
FIGURES = ("fpr95", "auroc", "accuracy", "unrelated_fpr95")
REPORT_FIGURES = ("accepted", "rejected", "estimate", "error", "purity", "in_largest_group", "groups_a_class")


@dataclass
class Domain:
    train: list[Descriptors]  # for each class
    test: list[Descriptors]
    names: Descriptors
    codes: Descriptors  # of names that mean nothing
    general: Tensor  # the general words, less all of this domain's names
    splits: list[list[int]]  # the known classes of each


@dataclass
class Task:
    x: Descriptors
    labels: Tensor
    names: Descriptors
    codes: Descriptors
    general: Tensor
    examples: list[Descriptors]  # training photos of each unknown class


Method = Callable[[Task], Callable[[Descriptors], tuple[Tensor, Tensor]]]  # fits what gives scores and class logits


def join(parts: Sequence[Descriptors]) -> Descriptors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def read_domain(folder: Path, shots: int) -> tuple[Classes, Classes, list[str], list[list[int]]]:
    if (folder / "train").is_dir() and (folder / "test").is_dir():
        source, train, test = folder / "train", *map(labelled_photos, (folder / "train", folder / "test"))
    else:
        source, train = folder, labelled_photos(folder)
        test = {label: paths[shots:] for label, paths in train.items()}
    labels = list(train)
    if short := [label for label in labels if len(train[label]) < shots or not test.get(label)]:
        raise InputError(f"{folder}: {first_few(short)} need {shots} training photos and a test photo. Lower --shots.")
    known = round(KNOWN_SHARE * len(labels))
    splits = [random.Random(seed).sample(labels, known) for seed in range(SPLITS)]
    splits = files.read_json(folder / "splits.json") if (folder / "splits.json").is_file() else splits
    if not all(len(set(split)) > 1 and set(split) < set(labels) for split in splits):
        raise InputError(f"{folder} needs three classes or more, and each split two of them but not all.")
    train, test = {label: train[label][:shots] for label in labels}, {label: test[label] for label in labels}
    photos.check_photos(all_photos(train) + all_photos(test))
    return train, test, name_classes(labels, source), [sorted(map(labels.index, split)) for split in splits]


def encode_domain(
    source: FeatureSource, train: Classes, test: Classes, names: list[str], splits: list[list[int]]
) -> Domain:
    generator, words, taken = random.Random(names[0]), general_words(), set(map(comparable, names))
    codes = [f"{''.join(generator.choices('ABKMPQXZ', k=2))}-{generator.randint(1000, 9999)}" for _ in names]
    general = word_features(source.backbone, words, TEMPLATE)[[comparable(word) not in taken for word in words]]
    text, (train_x, test_x) = (
        encode_names(source, names + codes),
        (list(map(source.descriptors, each.values())) for each in (train, test)),
    )
    return Domain(
        train_x, test_x, select(text, slice(len(names))), select(text, slice(len(names), None)), general, splits
    )


def ours(
    keys: str = "", alone: bool = False, coded: bool = False, examples: slice = slice(0), **changes: float
) -> Method:
    """`keys` picks descriptors by a pattern, and `examples` the unknown classes of which two photos are given."""

    def method(task: Task) -> OpenSet:
        x = {name: values for name, values in task.x.items() if name == "clip" or re.search(keys, name)}
        names = {name: values for name, values in (task.codes if coded else task.names).items() if name in x}
        unknowns = [select(part, slice(2)) for part in task.examples[examples]]
        names = clip_only(names) if alone else names
        return open_set.fit(
            x, task.labels, names, task.general, join(unknowns) if unknowns else None, Constants(**changes)
        )[0]

    return method


def plain(kind: str, *keys: str) -> Method:
    """What a user would try first, on the encoders' own outputs side by side."""

    def method(task: Task) -> Callable[[Descriptors], tuple[Tensor, Tensor]]:
        x, classes = torch.cat([task.x[key] for key in keys], dim=1).double(), len(task.names["clip"])
        means = class_means(x, task.labels)
        scatter = (x - means[task.labels]).T @ (x - means[task.labels])
        ridge = scatter.trace() / max(1, min(len(x) - classes, x.shape[1])) + 1e-9
        root = torch.linalg.cholesky(torch.linalg.inv(scatter + ridge * torch.eye(len(scatter), device=x.device)))

        def score(test: Descriptors) -> tuple[Tensor, Tensor]:
            y = torch.cat([test[key] for key in keys], dim=1).double()
            if kind == "zero-shot":
                return scores.mcm(cosines := test["clip"] @ task.names["clip"].T, 1), cosines
            if kind == "nearest":
                logits = (y @ x.T).unflatten(1, (classes, -1)).amax(dim=2)
            else:
                logits = -squared_distances(y @ root, means @ root)
            return logits.amax(dim=1), logits

        return score

    return method


def study(name: str, with_second: bool) -> dict[str, Method]:
    if name == "constants":
        return {"as shipped": ours()} | {f"{key}={value}": ours(**{key: value}) for key in GRID for value in GRID[key]}  # type: ignore[arg-type]
    if name == "examples":
        return {
            "No examples": ours(),
            "The tested classes": ours(examples=slice(1, None, 2)),
            "Other classes": ours(examples=slice(0, None, 2)),
        }
    if name == "ablation":
        return {
            "The whole detector": ours(),
            "without the middle and late layers": ours("last|siglip$"),
            "without the background distance": ours(background=0),
            "without fitted weights": ours(pull=1e6),
            "without words": ours(meaningful=math.inf),
            "without SigLIP 2's text": ours(alone=True),
        }
    methods = {"Zero-shot MCM": plain("zero-shot", "clip"), "Nearest photo, CLIP": plain("nearest", "clip")}
    methods["Mahalanobis, CLIP"] = plain("mahalanobis", "clip")
    methods |= {"Open-set, CLIP alone": ours("clip"), "Open-set, CLIP alone, codes as names": ours("clip", coded=True)}
    if with_second:
        methods |= {
            "Nearest photo, SigLIP 2": plain("nearest", "siglip"),
            "Mahalanobis, SigLIP 2": plain("mahalanobis", "siglip"),
        }
        methods |= {"Mahalanobis, both": plain("mahalanobis", "clip", "siglip")}
        methods |= {"Open-set": ours(), "Open-set, codes as names": ours(coded=True)}
    return methods


def task_of(domain: Domain, known: list[int], shots: int) -> Task:
    x = join([select(domain.train[index], slice(shots)) for index in known])
    labels = torch.arange(len(known), device=domain.general.device).repeat_interleave(shots)
    examples = [own for index, own in enumerate(domain.train) if index not in known]
    return Task(x, labels, select(domain.names, known), select(domain.codes, known), domain.general, examples)


def check_reports(domain: Domain, known: list[int], shots: int) -> list[float]:
    """REPORT_FIGURES: how far the own-photos report and --sort can be believed, with a cross-fitted threshold."""
    task, unknown = task_of(domain, known, shots), [own for index, own in enumerate(domain.test) if index not in known]
    detector, left_out = open_set.fit(task.x, task.labels, task.names, task.general)
    threshold = approximate_threshold(left_out.scores.cpu().numpy(), cli.DEFAULT_ACCEPT)
    accepted = detector(join([domain.test[index] for index in known]))[0] >= threshold
    rejected = (detector(join(unknown))[0] < threshold).cpu().numpy()
    estimate = np.mean(look_alike_ranks(task.x, task.labels, task.names, task.general, None) <= 1 - cli.DEFAULT_ACCEPT)

    train, test = (joined(each, list(task.names)).cpu() for each in (task.x, join(unknown)))
    groups = sorting.group(test, sorting.group_radius(train, task.labels.cpu())).numpy()
    counts = contingency_matrix([index for index, own in enumerate(unknown) for _ in own["clip"]], groups)
    shares = [accepted.float().mean().item(), rejected.mean(), estimate, abs(estimate - rejected.mean())]
    shares += [counts.max(axis=axis).sum() / counts.sum() for axis in (0, 1)]
    return [100 * share for share in shares] + [counts.shape[1] / counts.shape[0]]


def measure(
    method: Method, domain: Domain, known: list[int], shots: int, unrelated: list[Descriptors], tested: slice
) -> list[float]:
    """FIGURES, with the unknown classes of `tested` as the look-alikes."""
    unknown = [index for index in range(len(domain.train)) if index not in known]
    detector = method(task_of(domain, known, shots))

    def scored(parts: Iterable[Descriptors]) -> np.ndarray:
        return torch.cat([detector(part)[0] for part in parts]).cpu().numpy()

    inside = [detector(domain.test[index]) for index in known]
    right = torch.cat([logits.argmax(dim=1) == label for label, (_, logits) in enumerate(inside)])
    known_scores = torch.cat([values for values, _ in inside]).cpu().numpy()
    alike = ood_metrics(known_scores, scored(domain.test[index] for index in unknown[tested] or unknown))
    far = ood_metrics(known_scores, scored(unrelated))["fpr95"] if unrelated else math.nan
    return [alike["fpr95"], alike["auroc"], 100 * right.float().mean().item(), far]


def chosen_without_each_domain(results: dict[str, np.ndarray], names: list[str]) -> dict[str, np.ndarray]:
    """Each domain gets the setting with the best AUROC on the others. Arrays are [shots, domains, splits, FIGURES]."""
    chosen = results["as shipped"].copy()
    for index, name in enumerate(names):
        best = max(results, key=lambda setting: np.delete(results[setting], index, axis=1)[..., 1].mean())
        chosen[:, index] = results[best][:, index]
        print(f"Without {name}, the best setting is: {best}")
    return results | {"chosen on the other domains": chosen}


def table(results: dict[str, np.ndarray], names: list[str]) -> list[list[str]]:
    """Arrays are [domains, splits, FIGURES]. The spread is that of the splits' means over the domains."""
    cells = [["Method", *names, "Mean", "Accuracy", "Unrelated"]]
    for method, values in results.items():
        fpr95, auroc, accuracy, unrelated = (
            "" if np.isnan(each[0]) else tables.figure(each.tolist()) for each in values.mean(axis=0).T
        )
        cells.append(
            [
                method,
                *(f"{each[0]:.0f} / {each[1]:.0f}" for each in values.mean(axis=1)),
                f"{fpr95} / {auroc}",
                accuracy,
                unrelated,
            ]
        )
    return cells


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    names, output = set_names(args.domains), args.output / f"{args.study}.csv"
    if args.study == "constants" and len(names) < 2:
        raise InputError("--study constants leaves a domain out, so it needs two or more.")
    if args.study == "reports" and min(args.shots) < 2:
        raise InputError("--study reports leaves photos out, so it needs --shots 2 or more.")
    files.prepare([output], args.domains, args.cache)
    listed = [read_domain(folder, max(args.shots)) for folder in args.domains]
    source = open_features(**cli.model_options(args))
    domains = [encode_domain(source, *each) for each in listed]
    splits = min(len(domain.splits) for domain in domains)
    if args.study == "reports":
        grid = product(args.shots, zip(names, domains, strict=True), range(splits))
        checks = [[shots, name, at, *check_reports(own, own.splits[at], shots)] for shots, (name, own), at in grid]
        files.write_csv(output, ["shots", "domain", "split", *REPORT_FIGURES], checks)
        by_shots = {shots: zip(*(row[3:] for row in checks if row[0] == shots), strict=True) for shots in args.shots}
        cells = [[str(shots), *map(tables.figure, columns)] for shots, columns in by_shots.items()]
        print(tables.align([["Shots", *REPORT_FIGURES], *cells]), "Mean ± sample deviation of all splits.", sep="\n")
        return
    tested = slice(1, None, 2) if args.study == "examples" else slice(None)

    results = {}
    for title, method in processes.progress(study(args.study, bool(source.second)).items(), unit="method"):
        results[title] = np.empty((len(args.shots), len(domains), splits, len(FIGURES)))
        for at, domain, split in np.ndindex(results[title].shape[:-1]):
            own = domains[domain]
            unrelated = [join(each.test) for each in domains if each is not own and args.study != "constants"]
            results[title][at, domain, split] = measure(
                method, own, own.splits[split], args.shots[at], unrelated, tested
            )
    if args.study == "constants":
        results = chosen_without_each_domain(results, names)

    rows = (
        [title, args.shots[at], names[domain], split, *values[at, domain, split].tolist()]
        for title, values in results.items()
        for at, domain, split in np.ndindex(values.shape[:-1])
    )
    files.write_csv(output, ["method", "shots", "domain", "split", *FIGURES], rows)
    for at, shots in enumerate(args.shots):
        print(
            f"\n{shots} shots\n{tables.align(table({title: values[at] for title, values in results.items()}, names))}"
        )
    print(f"Look-alike FPR95 / AUROC, accuracy, unrelated FPR95; ± over {splits} splits. See {output}.")


if __name__ == "__main__":
    cli.run(main)
