"""From one folder of class folders to a calibrated detector: split, train, calibrate, test and report.

    python own_photos.py my_classes --output output/photos
    python own_photos.py my_classes --aux other_things --unknown things_to_reject --output output/photos

Flags after -- go to train_apt.py. The detector is OUT/run, for predict.py.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

import cli
from cli import InputError, first_few


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a folder with a folder of photos for each class")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the split, the run and the report")
    add("--aux", type=Path, metavar="DIR", help="photos of other things, to train against")
    add("--unknown", type=Path, nargs="+", default=[], metavar="DIR", help="photos to be rejected, only to test on")
    add("--classnames", type=Path, metavar="FILE", help="lines of a class folder and its name")
    add("--shots", type=cli.positive_int, default=16, help="training photos of a class, but at most half of them")
    add("--accept", type=cli.fraction, default=0.95, help="share of known photos to accept")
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
import calibration
import datasets
import files
import photos
import tables
import train_apt
from class_names import name_classes
from datasets import Classes
from predict import COLUMNS, as_row
from predictor import Predictor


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


def share(name: str, outcomes: list[bool]) -> str:
    return f"{name}: {sum(outcomes)} of {len(outcomes)}" + (
        f" ({100 * sum(outcomes) / len(outcomes):.1f}%)" if outcomes else ""
    )


def measure(predictor: Predictor, test: Classes, unknown: dict[str, list[str]], folder: Path) -> list[str]:
    names = dict(zip(predictor.run.labels, predictor.detector.display_names, strict=True))
    truth = [names[label] for label, paths in test.items() for _ in paths]
    results = predictor.predict(datasets.all_photos(test))
    lines = [
        share("Known photos accepted", [bool(result.known) for result in results]),
        share(
            "Known photos in the right class",
            [result.prediction == name for result, name in zip(results, truth, strict=True)],
        ),
    ]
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
    for source in filter(None, (args.folder, args.aux, *args.unknown)):
        if args.output.resolve().is_relative_to(source.resolve()):
            raise InputError(f"--output {args.output} is inside {source}. Choose a folder outside the photos.")
    classes = datasets.labelled_photos(args.folder)
    names = name_classes(list(classes), args.folder, args.classnames)
    unknown = dict(zip(datasets.set_names(args.unknown), map(datasets.find_photos, args.unknown), strict=True))
    photos.check_photos(path for paths in (*classes.values(), *unknown.values()) for path in paths)
    parts = split(distinct_photos(classes), args.shots, args.accept, args.seed)

    run, lists = (
        args.output / "run",
        {args.output / f"{name}.txt": datasets.list_lines(part) for name, part in parts.items()},
    )
    lists[args.output / "names.txt"] = [f"{label}\t{name}" for label, name in zip(classes, names, strict=True)]
    for path, lines in lists.items():
        if run.exists() and path.exists() and path.read_text("utf-8", "surrogateescape").splitlines() != lines:
            raise InputError(
                f"{args.output} holds a run on other photos, names or another split. Choose another --output."
            )
    for path, lines in lists.items():
        files.write_lines(path, lines)

    flags = [f"--classnames={args.output / 'names.txt'}", *cli.model_flags(args)]
    if args.aux:
        tested = [f"--id={args.folder}", *(f"--ood={path}" for path in args.unknown)]
        build_aux.main([f"--source={args.aux}", *tested, f"--output={args.output / 'aux.txt'}", *flags])
        flags.append(f"--aux={args.output / 'aux.txt'}")
    train_apt.main(
        [
            f"--train={args.output / 'train.txt'}",
            f"--output={run}",
            f"--seed={args.seed}",
            "--views=8",
            *flags,
            *args.train_flags,
        ]
    )

    predictor = Predictor(run, None, args.backbone, args.device, args.precision, args.cache, args.cache_gb)
    predictor.calibrate(datasets.all_photos(parts["calibration"]), args.accept)
    lines = ["Photos: " + ", ".join(f"{name} {sum(map(len, part.values()))}" for name, part in parts.items())]
    lines += measure(predictor, parts["test"], unknown, args.output)
    files.write_lines(
        args.output / "report.md", ["# Results", "", *(f"- {tables.escape_markdown(line)}" for line in lines)]
    )
    print(*lines, f"To judge new photos: python predict.py {shlex.quote(str(run))} PHOTO_OR_DIR", sep="\n")


if __name__ == "__main__":
    cli.run(main)
