"""Class, score and a verdict of known or unknown for each photo.

    python predict.py output/run --calibrate held_out          once: sets the threshold and stores it with the run
    python predict.py output/run photo.jpg more_photos --output verdicts.csv
    python predict.py output/run more_photos --sort sorted     copies them into folders, the unknown ones in groups
    python predict.py output/run --export model.onnx
    python predict.py output/detector photos --pictures drawn  with a run of train_aplgos.py: a row for each box

A photo that cannot be read gets a row with its error, and makes the exit status 1.
"""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError, first_few, warn


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="the --output folder of train_apt.py or train_aplgos.py")
    add("photos", type=Path, nargs="*", metavar="PHOTO_OR_DIR", help="photos, folders of them, or .txt or .csv lists")
    add("--calibrate", type=Path, metavar="DIR", help="photos of the known classes that were not trained on")
    add("--accept", type=cli.fraction, help="with --calibrate: the share of known photos to accept (default: 0.95)")
    add("--score", help="openset, openset_clip, negwords, glmcm, ... (default: the first that the run has)")
    add("--output", type=cli.file_ending(".csv"), metavar="FILE.csv", help="write a CSV file instead of a table")
    add("--regions", "--pictures", type=Path, metavar="DIR", help="draw the regions behind each score, or the boxes")
    add("--sort", type=Path, metavar="DIR", help="copy the photos into class folders, and groups of unknown ones")
    add("--export", type=cli.file_ending(".onnx"), metavar="FILE.onnx", help="write the detector as one ONNX file")
    add("--crops", type=Path, metavar="RUN", help="for a detector: judge its boxes with this run of --method crops")
    add("--boxes", type=Path, metavar="FILE.json", help="for a run of --method crops: any detector's COCO results")
    cli.add_model_flags(parser)
    args = parser.parse_intermixed_args(argv)
    if not args.photos and (args.output or args.regions or args.sort or not (args.calibrate or args.export)):
        parser.error("give photos to judge, or only --calibrate DIR or --export FILE")
    if args.accept is not None and not args.calibrate:
        parser.error("--accept needs --calibrate DIR")
    args.accept = cli.DEFAULT_ACCEPT if args.accept is None else args.accept
    if args.boxes and args.calibrate and args.photos:
        parser.error("--boxes are of one set of photos: calibrate in one command, and judge in the next")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

import numpy as np

from apt_ood import files, runs
from apt_ood.data import photos
from apt_ood.data.folders import find_photos, is_set
from apt_ood.reports import tables
from apt_ood.reports.sorting import sort_photos
from apt_ood.scoring.export import write_onnx
from apt_ood.scoring.predictor import VERDICT_COLUMNS, Predictor, as_row, brief


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = (
        [f"{cell:.6g}" if isinstance(cell, float) else str(cell or "") for cell in row[: len(header)]] for row in rows
    )
    print(tables.align([header, *cells]))


def picture_paths(folder: Path | None, paths: Sequence[str], kind: str) -> list[Path]:
    names = (f"{number:04}-{Path(path).stem[:50]}-{kind}.png" for number, path in enumerate(paths, start=1))
    return [folder / name for name in names] if folder else []


def predict_boxes(args: argparse.Namespace) -> None:
    from apt_ood.objects import verdicts  # this and the next two are slow to import
    from apt_ood.objects.sets.reading import read_photos
    from apt_ood.reports import plots

    if args.sort or args.export or args.score:
        raise InputError(f"--sort, --export and --score are for whole photos, and {args.run} judges boxes.")
    scenes = [scene for path in args.photos for scene in read_photos(path)]
    pictures = picture_paths(args.regions, [scene.path for scene in scenes], "boxes")
    files.prepare([*filter(None, [args.output]), *pictures], [*args.photos, args.calibrate, args.boxes], args.cache)
    predictor = verdicts.BoxPredictor(args.run, args.crops, args.boxes, **cli.model_options(args))
    if args.calibrate:
        announce(predictor.calibrate(args.calibrate, args.accept), args.accept, "boxes")
    if not scenes:
        return
    found, errors = predictor.predict(scenes)
    rows = [[*row, ""] for row in verdicts.rows(scenes, found, predictor.classes)]
    rows += [[path, *[""] * (len(verdicts.COLUMNS) - 1), error] for path, error in errors.items()]
    if args.output:
        files.write_csv(args.output, [*verdicts.COLUMNS, "error"], rows)
    else:
        print_table(verdicts.COLUMNS + ["error"] * bool(errors), rows)
    for scene, boxes, path in zip(scenes, found, pictures, strict=False):
        if scene.path not in errors:
            plots.boxes([(np.asarray(photos.read(scene.path)), boxes)], predictor.classes, path)
    finish(predictor.key in predictor.stored, list(errors.values()), len(scenes))


def announce(threshold: float, accept: float, things: str) -> None:
    print(f"Stored the threshold {threshold:.6g}, to accept {100 * accept:g}% of such {things}.", file=sys.stderr)


def finish(is_calibrated: bool, errors: Sequence[str], count: int) -> None:
    if not is_calibrated:
        warn("no verdicts, as the run has no threshold: add --calibrate DIR, with held-out photos of its classes.")
    if errors:
        raise InputError(f"{len(errors)} of {count} photos have no result: {first_few(errors, 3)}.")


def predict_photos(args: argparse.Namespace) -> None:
    paths = [photo for path in args.photos for photo in (find_photos(path) if is_set(path) else [str(path)])]
    pictures = picture_paths(args.regions, paths, "regions")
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
        announce(predictor.calibrate(args.calibrate, args.accept), args.accept, "photos")
    if args.export:
        write_onnx(args.run, args.export, args.score, **model)
        print(f"Wrote {args.export}, of {args.export.stat().st_size / 1e6:.0f} MB.", file=sys.stderr)
    if not paths:
        return
    if args.sort and predictor.threshold is None:
        raise InputError("--sort needs verdicts: add --calibrate DIR, with held-out photos of the run's classes.")

    results = list(map(brief, predictor.stream(paths)))
    errors = [result.error for result in results if result.error]
    if args.sort:
        counts = sort_photos(predictor, results, args.sort)
        print(tables.align([[str(args.sort / place), str(count)] for place, count in sorted(counts.items())]))
    if args.output:
        files.write_csv(args.output, VERDICT_COLUMNS, map(as_row, results))
    elif not args.sort:
        print_table(VERDICT_COLUMNS if errors else VERDICT_COLUMNS[:-1], map(as_row, results))
    if args.regions:
        from apt_ood.reports.regions import draw_evidence  # matplotlib is slow to import

        draw_evidence(predictor, [pair for pair in zip(results, pictures, strict=True) if not pair[0].error])
    finish(predictor.threshold is not None, errors, len(results))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    is_for_boxes = any((args.run / name).is_file() for name in (runs.DETECTOR, runs.CROPS)) or args.crops or args.boxes
    (predict_boxes if is_for_boxes else predict_photos)(args)


if __name__ == "__main__":
    cli.run(main)
