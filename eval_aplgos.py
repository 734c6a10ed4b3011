"""Evaluate OOD object detectors by VOS's protocol: FPR95, AUROC and AUPR over boxes, and mAP.

    python eval_aplgos.py output/aplgos --id val.json images --ood unknown_photos --ood coco.json val2017 --output out
    python eval_aplgos.py --crops output/crops --id val.json --ood coco.json --boxes one.json two.json --output out

Every confident box on an ID photo counts as ID, and every one on an OOD photo as OOD. Writes results.json, boxes.csv
and, for each run and set, a picture with known boxes in green and unknown ones in red.
"""

import argparse
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="*", metavar="RUN", help="--output folders of train_aplgos.py")
    add("--id", type=Path, nargs="+", required=True, metavar="PATH", help="annotations [photos]")
    add(
        "--ood", type=Path, nargs="+", action="append", required=True, metavar="PATH", help="photos, or annotations too"
    )
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the results")
    add(
        "--crops",
        type=Path,
        nargs="+",
        default=[],
        metavar="RUN",
        help="of --method crops: score all boxes with them too",
    )
    add(
        "--boxes",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="another detector's COCO results: on --id, then on each --ood",
    )
    add("--pictures", type=cli.natural_int, default=8, help="photos drawn of each set")
    cli.add_model_flags(parser)
    args = parser.parse_args(argv)
    if not (args.runs or args.boxes):
        parser.error("give a RUN, or --boxes and --crops")
    if args.boxes and not (
        args.crops and len(args.boxes) == 1 + len(args.ood) and args.id[0].suffix.lower() == ".json"
    ):
        parser.error("--boxes needs --crops, COCO JSON as --id, and one file for that and for each --ood")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from apt_ood import files, processes
from apt_ood.data import folders, photos
from apt_ood.objects import verdicts
from apt_ood.objects.box_metrics import Boxes, detection_quality, unknown_accepted
from apt_ood.objects.crops import CropJudge
from apt_ood.objects.finding import Finder, confident, foreign_boxes, read_run
from apt_ood.objects.sets.reading import read_set
from apt_ood.objects.sets.scenes import BoxSet, label_scenes
from apt_ood.processes import pick_device
from apt_ood.reports import plots, tables
from apt_ood.scoring.metrics import ood_metrics, threshold95
from train_aplgos import default_flags

COLUMNS = {"fpr95": "FPR95", "auroc": "AUROC", "aupr": "AUPR", "map": "mAP", "map50": "mAP at 0.5"}
COLUMNS["unknown_accepted"] = "Unknown objects accepted"
NO_METRICS: dict[str, Any] = dict.fromkeys(("fpr95", "auroc", "aupr", "fpr95_ood_positive"))


@dataclass
class Entry:
    """One source of boxes under one score."""

    run: str
    method: str
    classes: list[str]
    quality: dict[str, float]
    boxes: dict[str, list[Boxes]]  # the confident ones, by set


def entries(
    args: argparse.Namespace, sets: dict[str, BoxSet], methods: dict[Path, str], judges: dict[Path, CropJudge]
) -> Iterator[Entry]:
    """Each detector under its own score and each crop run's; then another program's boxes under the latter."""
    known, described = sets["id"], [(str(folder), judge.flags) for folder, judge in judges.items()]
    titles = tables.method_names(described)
    for source, method in methods.items():
        if source in args.runs:
            finder, classes = Finder(run := read_run(source), pick_device(args.device)), run["classes"]
            found = {name: finder(each.scenes) for name, each in sets.items()}
        else:
            classes, pairs = known.classes, zip(sets.items(), args.boxes, strict=True)
            found = {name: foreign_boxes(file, each.scenes, known.categories, classes) for (name, each), file in pairs}
        if not processes.is_first():
            continue
        label_scenes(known.scenes, classes)
        quality = detection_quality(known.scenes, found["id"], len(classes))
        kept = {name: confident(each, quality["box_threshold"]) for name, each in found.items()}
        if source in args.runs:
            yield Entry(str(source), method, classes, quality, kept)
        for (folder, judge), title in zip(judges.items(), titles, strict=True):
            judged = {name: judge(sets[name].scenes, each) for name, each in kept.items()}
            yield Entry(f"{source} + {folder}", f"{method} + {title}", judge.classes, quality, judged)


def measure(entry: Entry, sets: dict[str, BoxSet]) -> Iterator[dict[str, Any]]:
    """Also marks each box as `known` at the score that accepts 95% of the ID ones."""
    scores = {name: np.concatenate([boxes["score"] for boxes in each]) for name, each in entry.boxes.items()}
    threshold = threshold95(scores["id"]) if len(scores["id"]) else np.inf
    for boxes in chain(*entry.boxes.values()):
        boxes["known"] = boxes["score"] >= threshold
    for name in list(sets)[1:]:
        counts = {"n_id": len(scores["id"]), "n_ood": len(scores[name])}
        row: dict[str, Any] = {"run": entry.run, "method": entry.method, "ood": name}
        row |= ood_metrics(scores["id"], scores[name]) if all(counts.values()) else NO_METRICS
        accepted = unknown_accepted(sets[name].scenes, entry.boxes[name], entry.classes)
        yield row | entry.quality | counts | {"unknown_accepted": accepted, "format": tables.FORMAT}


def summary(results: list[dict[str, Any]]) -> str:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in results:
        groups.setdefault((row["method"], row["ood"]), []).append(row)
    cells = [["Method", "OOD set", "Runs", *COLUMNS.values()]]
    for key, rows in groups.items():
        values = ([row[column] for row in rows] for column in COLUMNS)
        cells.append([*key, str(len(rows)), *("-" if None in each else tables.figure(each) for each in values)])
    return tables.align(cells)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    processes.start()
    sets = {"id": read_set(args.id, "test")}
    for name, paths in zip(folders.set_names([paths[0] for paths in args.ood]), args.ood, strict=True):
        sets[name] = read_set(paths, "test", annotated=False)
    if not any(scene.boxes for scene in sets["id"].scenes):
        raise InputError(f"--id {args.id[0]} has no boxes. Give annotated photos of the known classes.")
    distinct, described = list({folder.resolve(): folder for folder in args.runs}.values()), []
    for folder in distinct:
        run = read_run(folder)
        label_scenes(sets["id"].scenes, run["classes"])
        described.append((str(folder), default_flags() | run["flags"] | run["origin"]))
    methods = dict(zip(distinct, tables.method_names(described), strict=True))
    methods |= {args.boxes[0]: args.boxes[0].stem} if args.boxes else {}
    judges = {folder: CropJudge(folder, **cli.model_options(args)) for folder in args.crops}
    for judge in judges.values():
        label_scenes(sets["id"].scenes, judge.classes)
    stems = [
        f"{source.name}{end}" for source in methods for end in [""] * (source in distinct) + ["-crops"] * len(judges)
    ]
    pictures = [
        {name: args.output / f"{number}-{stem}-{name.replace('/', '-')}.png" for name in sets if args.pictures}
        for number, stem in enumerate(stems, start=1)
    ]
    outputs = [args.output / "results.json", args.output / "boxes.csv", *chain(*(each.values() for each in pictures))]
    processes.on_first(lambda: files.prepare(outputs, chain(args.id, *args.ood, args.boxes or ()), args.cache))

    results: list[dict[str, Any]] = []
    rows: list[list[object]] = []
    for entry, own_pictures in zip(entries(args, sets, methods, judges), pictures, strict=False):
        results += measure(entry, sets)
        for name, found in entry.boxes.items():
            rows += ([entry.run, name, *row] for row in verdicts.rows(sets[name].scenes, found, entry.classes))
            shown = [(scene, boxes) for scene, boxes in zip(sets[name].scenes, found, strict=True) if len(boxes["box"])]
            spaced = shown[:: max(1, len(shown) // max(1, args.pictures))][: args.pictures]
            if panels := [(np.asarray(photos.read(scene.path)), boxes) for scene, boxes in spaced]:
                plots.boxes(panels, entry.classes, own_pictures[name])
    if processes.is_first():
        files.write_csv(args.output / "boxes.csv", ["run", "set", *verdicts.COLUMNS], rows)
        files.write_json(args.output / "results.json", results)
        print(summary(results), f"Wrote results.json, boxes.csv and pictures in {args.output}.", sep="\n")


if __name__ == "__main__":
    cli.run(main)
