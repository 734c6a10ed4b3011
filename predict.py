"""Class, score and a verdict of known or unknown for each photo.

    python predict.py output/run --calibrate held_out          once: sets the threshold and stores it with the run
    python predict.py output/run photo.jpg more_photos --output verdicts.csv
    python predict.py output/run more_photos --sort sorted     copies them into folders, the unknown ones in groups
    python predict.py output/run --export model.onnx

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
    add("photos", type=Path, nargs="*", metavar="PHOTO_OR_DIR", help="photos, folders of them, or .txt or .csv lists")
    add("--calibrate", type=Path, metavar="DIR", help="photos of the known classes that were not trained on")
    add("--accept", type=cli.fraction, help="with --calibrate: the share of known photos to accept (default: 0.95)")
    add("--score", help="openset, openset_clip, negwords, glmcm, ... (default: the first that the run has)")
    add("--output", type=cli.file_ending(".csv"), metavar="FILE.csv", help="write a CSV file instead of a table")
    add("--regions", type=Path, metavar="DIR", help="draw the regions behind each photo's score into this folder")
    add("--sort", type=Path, metavar="DIR", help="copy the photos into class folders, and groups of unknown ones")
    add("--export", type=cli.file_ending(".onnx"), metavar="FILE.onnx", help="write the detector as one ONNX file")
    cli.add_model_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if not args.photos and (args.output or args.regions or args.sort or not (args.calibrate or args.export)):
        parser.error("give photos to judge, or only --calibrate DIR or --export FILE")
    if args.accept is not None and not args.calibrate:
        parser.error("--accept needs --calibrate DIR")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

from apt_ood import files
from apt_ood.data.folders import find_photos, is_set
from apt_ood.reports import tables
from apt_ood.reports.sorting import sort_photos
from apt_ood.scoring.export import write_onnx
from apt_ood.scoring.predictor import VERDICT_COLUMNS, Prediction, Predictor, as_row, brief


def print_table(results: Sequence[Prediction]) -> None:
    cells = [VERDICT_COLUMNS if any(result.error for result in results) else VERDICT_COLUMNS[:-1]]
    for row in map(as_row, results):
        cells.append([f"{cell:.6g}" if isinstance(cell, float) else str(cell or "") for cell in row[: len(cells[0])]])
    print(tables.align(cells))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    paths = [photo for path in args.photos for photo in (find_photos(path) if is_set(path) else [str(path)])]
    names = (f"{number:04}-{Path(path).stem[:50]}-regions.png" for number, path in enumerate(paths, start=1))
    pictures = [args.regions / name for name in names] if args.regions else []
    inputs, model = [*args.photos, args.calibrate], cli.model_options(args)
    files.keep_apart([args.sort], inputs)
    if args.sort and (inside := [path for path in args.photos if path.resolve().is_relative_to(args.sort.resolve())]):
        raise InputError(f"--sort {args.sort} holds the input {inside[0]}, and might write into it. Choose another.")
    files.prepare([*filter(None, [args.output, args.export]), *pictures], inputs, args.cache)
    if paths or args.calibrate:
        predictor = Predictor(args.run, args.score, **model)
        calibrated = predictor.stored_thresholds().get(predictor.score, {}).get("precision", args.precision)
        if args.precision not in (None, calibrated) and not args.calibrate:
            warn(f"the threshold was set in {calibrated}, so verdicts near it may differ in {args.precision}.")
    if args.calibrate:
        accept = cli.DEFAULT_ACCEPT if args.accept is None else args.accept
        threshold = predictor.calibrate(args.calibrate, accept)
        print(f"Stored the threshold {threshold:.6g}, to accept {100 * accept:g}% of such photos.", file=sys.stderr)
    if args.export:
        write_onnx(args.run, args.export, args.score, **model)
        print(f"Wrote {args.export}, of {args.export.stat().st_size / 1e6:.0f} MB.", file=sys.stderr)
    if not paths:
        return
    if args.sort and predictor.threshold is None:
        raise InputError("--sort needs verdicts: add --calibrate DIR, with held-out photos of the run's classes.")

    results = list(map(brief, predictor.stream(paths)))
    if args.sort:
        counts = sort_photos(predictor, results, args.sort)
        print(tables.align([[str(args.sort / place), str(count)] for place, count in sorted(counts.items())]))
    if args.output:
        files.write_csv(args.output, VERDICT_COLUMNS, map(as_row, results))
    elif not args.sort:
        print_table(results)
    if args.regions:
        from apt_ood.reports.regions import draw_evidence  # matplotlib is slow to import

        draw_evidence(predictor, [pair for pair in zip(results, pictures, strict=True) if not pair[0].error])
    if predictor.threshold is None:
        warn("no verdicts, as the run has no threshold: add --calibrate DIR, with held-out photos of its classes.")
    if errors := [result.error for result in results if result.error]:
        raise InputError(f"{len(errors)} of {len(results)} photos have no result: {first_few(errors, 3)}.")


if __name__ == "__main__":
    cli.run(main)
