"""From one folder of class folders to a calibrated detector: split, train, calibrate, test and report.

    bash run_all.sh photos my_classes
    bash run_all.sh photos my_classes --aux other_things --unknown things_to_reject

Flags after -- go to train_apt.py. The detector is OUT/run, for predict.py.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError, first_few


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a folder with a folder of photos for each class")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the split, the run and the report")
    add("--aux", type=Path, metavar="DIR", help="photos of other things, to train against")
    add("--unknown", type=Path, nargs="+", default=[], metavar="DIR", help="photos to be rejected, only to test on")
    add("--classnames", type=Path, metavar="FILE", help="lines of a class folder and its name")
    add("--shots", type=cli.positive_int, default=16, help="training photos of a class, but at most half of them")
    add("--accept", type=cli.fraction, default=cli.DEFAULT_ACCEPT, help="share of known photos to accept")
    add("--seed", type=cli.natural_int, default=1, help="of the split and the training")
    cli.add_model_flags(parser)
    args = cli.parse_with_train_flags(parser, argv)
    if not 0 < args.accept < 1:
        parser.error("--accept must lie between 0 and 1, such as 0.95")
    args.cache = args.cache or args.output / "cache"
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

import shlex

import build_aux
import train_apt
from apt_ood import files, runs
from apt_ood.data import folders, photos
from apt_ood.data.class_names import find_class_name_file, name_classes
from apt_ood.data.folders import Classes
from apt_ood.reports import tables
from apt_ood.scoring import calibration
from apt_ood.scoring.predictor import Predictor
from predict import COLUMNS, as_row

VIEWS = 8
LISTS, REPORTS = ("train.txt", "calibration.txt", "test.txt", "names.txt"), ("verdicts.csv", "report.md")


def distinct_photos(classes: Classes) -> Classes:
    """One of each set of identical files: a copy of a training photo must not end up among the held-out ones."""
    first_seen: dict[str, tuple[str, str]] = {}
    distinct: Classes = {label: [] for label in classes}
    for label, paths in classes.items():
        for path in paths:
            first_label, first_path = first_seen.setdefault(photos.file_digest(path), (label, path))
            if first_label != label:
                raise InputError(f"{first_path} and {path} are one photo in two classes. Remove one.")
            distinct[label] += [path] if path == first_path else []
    return distinct


def split(classes: Classes, shots: int, accept: float, seed: int) -> dict[str, Classes]:
    """What is not trained on is halved at random, unless calibration needs more."""
    if few := [label for label, paths in classes.items() if len(paths) < 2]:
        raise InputError(f"the classes {first_few(few)} have one photo each, and need two or more. Add photos.")
    generator = random.Random(seed)
    train = {label: sorted(generator.sample(paths, min(shots, len(paths) // 2))) for label, paths in classes.items()}
    held_out = [path for label, paths in classes.items() for path in paths if path not in train[label]]
    calibration.rank(len(held_out), accept)
    chosen = set(generator.sample(held_out, max(len(held_out) // 2, calibration.photos_needed(accept))))
    parts = {"calibration": chosen, "test": set(held_out) - chosen}
    return {"train": train} | {
        name: {label: [path for path in paths if path in part] for label, paths in classes.items()}
        for name, part in parts.items()
    }


def has_lines(path: Path, lines: list[str]) -> bool:
    return path.is_file() and path.read_text("utf-8", "surrogateescape").split("\n")[:-1] == lines


def share(name: str, outcomes: list[bool]) -> str:
    percent = f" ({100 * sum(outcomes) / len(outcomes):.1f}%)" if outcomes else ""
    return f"{name}: {sum(outcomes)} of {len(outcomes)}{percent}"


def measure(predictor: Predictor, test: Classes, unknown: dict[str, list[str]], folder: Path) -> list[str]:
    names = dict(zip(predictor.run.labels, predictor.scorer.display_names, strict=True))
    truth = [names[label] for label, paths in test.items() for _ in paths]
    results = predictor.predict(folders.all_photos(test))
    right = [result.prediction == name for result, name in zip(results, truth, strict=True)]
    lines = [share("Known photos accepted", [bool(result.known) for result in results])]
    lines.append(share("Known photos in the right class", right))
    for name, paths in unknown.items():
        rejected = predictor.predict(paths)
        lines.append(share(f"Unknown photos rejected, {name}", [not result.known for result in rejected]))
        results += rejected
    if errors := [result.error for result in results if result.error]:
        raise InputError(f"{first_few(errors)}. Replace or remove them.")
    files.write_csv(folder / "verdicts.csv", COLUMNS, map(as_row, results))
    return lines


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    flags = train_apt.parse_flags(args.train_flags)
    inputs = [args.folder, args.aux, *args.unknown, args.classnames, find_class_name_file(args.folder)]
    files.keep_apart([args.cache, *(args.output / name for name in ("run", "aux.txt", *LISTS, *REPORTS))], inputs)
    classes = folders.labelled_photos(args.folder)
    names = name_classes(list(classes), args.folder, args.classnames)
    unknown = folders.named_sets(args.unknown)
    photos.check_photos(folders.all_photos(classes) + folders.all_photos(unknown), thorough=True)
    parts = split(distinct_photos(classes), args.shots, args.accept, args.seed)

    run, model = args.output / "run", cli.model_options(args)
    lists = {args.output / f"{name}.txt": folders.list_lines(part) for name, part in parts.items()}
    lists[args.output / "names.txt"] = [f"{label}\t{name}" for label, name in zip(classes, names, strict=True)]
    changed = [path for path, lines in lists.items() if not has_lines(path, lines)]
    files.prepare([*changed, *(args.output / name for name in REPORTS)])
    if changed and runs.started_settings(run):
        raise InputError(f"{args.output} holds a run on other photos, names or split. Choose another --output.")
    for path in changed:
        files.write_lines(path, lists[path])

    aux, classnames = args.aux and args.output / "aux.txt", args.output / "names.txt"
    if aux:
        build_aux.build(args.aux, aux, args.folder, args.unknown, classnames=classnames, **model)
    flags |= {"train": args.output / "train.txt", "aux": aux, "classnames": classnames, "output": run}
    train_apt.train_run(**flags | model | {"seed": args.seed, "views": flags["views"] or VIEWS})

    predictor = Predictor(run, **model)
    predictor.calibrate(args.output / "calibration.txt", args.accept)
    lines = ["Photos: " + ", ".join(f"{name} {sum(map(len, part.values()))}" for name, part in parts.items())]
    lines += measure(predictor, parts["test"], unknown, args.output)
    bullets = [f"- {tables.escape_markdown(line)}" for line in lines]
    files.write_lines(args.output / "report.md", ["# Results", "", *bullets])
    print(*lines, f"To judge new photos: python predict.py {shlex.quote(str(run))} PHOTO_OR_DIR", sep="\n")


if __name__ == "__main__":
    cli.run(main)
