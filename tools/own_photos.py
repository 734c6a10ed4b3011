"""From one folder of class folders to a calibrated detector: split, train, calibrate, test and report.

    bash run_all.sh photos my_classes
    bash run_all.sh photos my_classes --aux other_things --unknown things_to_reject

Flags after -- go to train_apt.py. The detector is OUT/run, for predict.py; judge it by OUT/report.html. Change the
photos and repeat the command to update it: the earlier detector is kept in OUT/earlier.
"""

import argparse
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from apt_ood import cli
from apt_ood.errors import InputError, first_few, warn


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("folder", type=Path, metavar="DIR", help="a folder with a folder of photos for each class")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the split, the run and the report")
    add("--aux", type=Path, metavar="DIR", help="examples of unknowns, above all look-alikes")
    add("--unknown", type=Path, nargs="+", default=[], metavar="DIR", help="photos to be rejected, only to test on")
    add("--classnames", type=Path, metavar="FILE", help="lines of a class folder and its name")
    add("--shots", type=cli.positive_int, help="most training photos of a class (default: about half of them)")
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


import train_apt
from apt_ood import files, runs
from apt_ood.curation import likeness
from apt_ood.data import folders, photos
from apt_ood.data.class_names import find_class_name_file, match_classes, name_classes
from apt_ood.data.folders import Classes, all_photos
from apt_ood.data.split import distinct_photos, split
from apt_ood.reports.judging import write_judgement
from apt_ood.scoring import calibration
from apt_ood.scoring.predictor import THRESHOLDS, Predictor

VIEWS = 1  # the default score does not use the tuned prompt, so it is trained cheaply
LISTS = ("train.txt", "calibration.txt", "test.txt", "names.txt", "aux.txt")
OUTPUTS = (*LISTS, "tested.json", "verdicts.csv", "report.html")


def examples_of_unknowns(aux: Path, classes: Classes, names: list[str], others: list[str]) -> Classes:
    """The user's labels are believed: only classes of a known name go, and copies of known and test photos."""
    pool = folders.photos_by_class(aux)
    same_name = match_classes(list(filter(None, pool)), list(classes), names)
    copies = likeness.copies_among(all_photos(pool), all_photos(classes) + others)
    kept = {label: [path for path in pool[label] if path not in copies] for label in pool if label not in same_name}
    dropped = [f"the known class {label}" for label in same_name]
    if dropped := dropped + [f"{path} (a copy of {other})" for path, other in copies.items()]:
        warn(f"left out of --aux: {first_few(dropped, 3)}.")
    if not all_photos(kept):
        raise InputError(f"nothing of --aux {aux} is left. Give other photos than the known and the --unknown ones.")
    return kept


def earlier_runs(output: Path) -> list[Path]:
    return sorted((path for path in output.glob("earlier/*") if path.name.isdigit()), key=lambda path: int(path.name))


def train(output: Path, flags: dict[str, Any]) -> Path:
    """The run's folder. A detector that is in use stays in place until its successor is calibrated."""
    with suppress(runs.AnotherRun):
        train_apt.train_run(**flags | {"output": output / "run"})
        return output / "run"
    try:
        train_apt.train_run(**flags | {"output": output / "next"})
    except runs.AnotherRun:  # an update that was stopped, on photos that have changed again
        set_aside(output / "next")
        train_apt.train_run(**flags | {"output": output / "next"})
    return output / "next"


def set_aside(run: Path) -> None:
    number = max((int(path.name) for path in earlier_runs(run.parent)), default=0) + 1
    (run.parent / "earlier").mkdir(exist_ok=True)
    run.rename(run.parent / "earlier" / str(number))


def latest_earlier(output: Path, model: dict[str, Any]) -> Predictor | None:
    for run in reversed(earlier_runs(output)):
        if (run / THRESHOLDS).exists():
            try:
                return Predictor(run, **{name: model[name] for name in ("device", "precision", "cache", "cache_gb")})
            except InputError as error:
                warn(f"there is no comparison with {run}: {error}")
    return None


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    flags, model, output = train_apt.parse_flags(args.train_flags), cli.model_options(args), args.output
    if flags["prompt_only"]:
        raise InputError("--prompt-only fits no detector. Use it with train_apt.py.")
    inputs = [args.folder, args.aux, *args.unknown, args.classnames, find_class_name_file(args.folder)]
    files.keep_apart([output / name for name in ("run", "next", "earlier")], inputs)
    files.prepare([output / name for name in OUTPUTS], inputs, args.cache)
    classes, unknown = folders.labelled_photos(args.folder), folders.named_sets(args.unknown)
    names = name_classes(list(classes), args.folder, args.classnames)
    photos.check_photos(all_photos(classes) + all_photos(unknown), thorough=True)
    aux = examples_of_unknowns(args.aux, classes, names, all_photos(unknown)) if args.aux else {}

    record, needed = output / "tested.json", calibration.photos_needed(args.accept)
    tested = set(runs.read_record(record)["digests"] if record.exists() else ())
    parts = split(distinct_photos(classes), args.seed, tested, args.shots, needed)
    is_exact = len(all_photos(parts["calibration"])) >= needed
    if not is_exact and sum(len(paths) > 1 for paths in parts["train"].values()) < 2:
        raise InputError("a threshold needs two classes with two different training photos each. Add photos.")
    tested |= set(map(photos.file_digest, all_photos(parts["test"])))
    files.write_json(record, {"format": 1, "digests": sorted(tested)})
    for name, part in (parts | {"aux": aux}).items():
        files.write_lines(output / f"{name}.txt", folders.list_lines(part))
    files.write_lines(output / "names.txt", (f"{label}\t{name}" for label, name in zip(classes, names, strict=True)))

    flags |= {"train": output / "train.txt", "aux": args.aux and output / "aux.txt", "classnames": output / "names.txt"}
    run = train(output, flags | model | {"seed": args.seed, "views": flags["views"] or VIEWS})
    predictor = Predictor(run, **model)
    held_out = output / "calibration.txt" if all_photos(parts["calibration"]) else []
    predictor.calibrate(held_out, args.accept, cross_fit=not is_exact)
    if run.name == "next":
        if files.is_early(output / "report.md", files.EARLY_SPLIT):  # 0.1's report goes with its detector
            (output / "report.md").rename(output / "run/report.md")
        set_aside(output / "run")
        predictor.folder = run.rename(output / "run")
    write_judgement(output, predictor, latest_earlier(output, model), parts, aux, unknown)
    print(f"Open {output / 'report.html'}. For new photos: python predict.py {shlex.quote(str(output / 'run'))} PHOTOS")


if __name__ == "__main__":
    cli.run(main)
