"""Class, score and a verdict of known or unknown for each photo.

    python predict.py output/run --calibrate held_out          once: sets the threshold and stores it with the run
    python predict.py output/run photo.jpg more_photos --output verdicts.csv

A photo that cannot be read gets a row with its error, and makes the exit status 1.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError, first_few, warn


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the --output folder of train_apt.py")
    add("photos", type=Path, nargs="*", metavar="PHOTO_OR_DIR", help="photos, folders of them, or .txt lists")
    add("--calibrate", type=Path, metavar="DIR", help="photos of the known classes that were not trained on")
    add("--accept", type=cli.fraction, help="with --calibrate: the share of known photos to accept (default: 0.95)")
    add("--score", help="mcm, glmcm, ... (default: negwords)")
    add("--output", type=Path, metavar="FILE.csv", help="write a CSV file instead of a table")
    add("--regions", type=Path, metavar="DIR", help="draw the regions behind each photo's score into this folder")
    cli.add_model_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if not args.photos and (args.output or args.regions or not args.calibrate):
        parser.error("give photos to judge, or only --calibrate DIR")
    if args.accept is not None and not args.calibrate:
        parser.error("--accept needs --calibrate DIR")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

from apt_ood import files
from apt_ood.data import folders
from apt_ood.data.class_names import class_indices
from apt_ood.reports import tables
from apt_ood.scoring.predictor import Prediction, Predictor

COLUMNS = ["path", "prediction", "score", "known", "error"]


def photos_named(path: Path) -> list[str]:
    """A file named on the command line is a photo whatever its ending, unless it is a list."""
    return [str(path)] if path.is_file() and path.suffix.lower() != ".txt" else folders.find_photos(path)


def calibrate(predictor: Predictor, folder: Path, accept: float) -> None:
    classes = folders.photos_by_class(folder)
    named = {label: paths for label, paths in classes.items() if label}
    class_indices(named, predictor.run.labels, predictor.run.class_names, f"--calibrate {folder}")
    threshold = predictor.calibrate(folders.all_photos(classes), accept)
    print(f"Stored the threshold {threshold:.6g}, to accept {100 * accept:g}% of such photos.", file=sys.stderr)


def as_row(result: Prediction) -> list[object]:
    known = "" if result.known is None else str(result.known).lower()
    return [result.path, result.prediction or "", result.score, known, result.error or ""]


def print_table(results: Sequence[Prediction]) -> None:
    cells = [COLUMNS if any(result.error for result in results) else COLUMNS[:-1]]
    for row in map(as_row, results):
        cells.append([f"{cell:.6g}" if isinstance(cell, float) else str(cell or "") for cell in row[: len(cells[0])]])
    print(tables.align(cells))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    paths = [photo for path in args.photos for photo in photos_named(path)]
    if args.output:
        files.prepare_file(args.output, ".csv")
    if args.regions:
        files.prepare_folder(args.regions)
    predictor = Predictor(args.run, args.score, **cli.model_options(args))
    if args.calibrate:
        calibrate(predictor, args.calibrate, cli.DEFAULT_ACCEPT if args.accept is None else args.accept)
    if not paths:
        return

    results = predictor.predict(paths)
    if args.output:
        files.write_csv(args.output, COLUMNS, map(as_row, results))
    else:
        print_table(results)
    if args.regions:
        from apt_ood.reports.regions import draw_evidence  # matplotlib is slow to import

        draw_evidence(predictor, [result for result in results if not result.error], args.regions)
    if predictor.threshold is None:
        warn("no verdicts, as the run has no threshold: add --calibrate DIR, with held-out photos of its classes.")
    if errors := [result.error for result in results if result.error]:
        raise InputError(f"{len(errors)} of {len(results)} photos have no result: {first_few(errors, 3)}.")


if __name__ == "__main__":
    cli.run(main)
