"""Evaluate OOD object detectors by VOS's protocol: FPR95, AUROC and AUPR over boxes, and mAP.

    python eval_aplgos.py output/aplgos --id val.json images --ood unknown_photos --ood coco.json val2017 --output out

Every confident box on an ID photo counts as ID, and every one on an OOD photo as OOD. Writes results.json, boxes.csv
and, for each run and set, a picture with known boxes in green and unknown ones in red.
"""

import argparse
from collections.abc import Sequence
from itertools import chain, product
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="--output folders of train_aplgos.py")
    add("--id", type=Path, nargs="+", required=True, metavar="PATH", help="annotations [photos]")
    add("--ood", type=Path, nargs="+", action="append", required=True, metavar="PATH", help="photos, or JSON [photos]")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the results")
    add("--pictures", type=cli.natural_int, default=8, help="photos drawn of each set")
    add("--device", help="cpu, cuda or cuda:N (default: cuda where present)")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.before_imports(parse_args)

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from apt_ood import files, processes, runs
from apt_ood.data import folders, photos
from apt_ood.objects.annotations import Scene, label_scenes, load_photo, read_scenes
from apt_ood.objects.aplgos import new_detector
from apt_ood.objects.box_metrics import Boxes, detection_quality
from apt_ood.processes import pick_device
from apt_ood.reports import plots, tables
from apt_ood.scoring.metrics import ood_metrics, threshold95
from train_aplgos import default_flags

COLUMNS = {"fpr95": "FPR95", "auroc": "AUROC", "aupr": "AUPR", "map": "mAP", "map50": "mAP at 0.5"}
NO_METRICS: dict[str, Any] = dict.fromkeys(("fpr95", "auroc", "aupr"))


def read_run(folder: Path) -> dict[str, Any]:
    if not (folder / runs.DETECTOR).is_file():
        raise InputError(f"{folder} has no {runs.DETECTOR}. Give the --output of a train_aplgos.py that finished.")
    run = runs.load(folder / runs.DETECTOR)
    if "origin" not in run:  # format 1 has the digests of its inputs in run.json alone
        inputs = runs.started_settings(folder) if (folder / runs.SETTINGS).exists() else None
        run["origin"] = {"train": runs.digest(inputs | {"flags": None} if inputs else folder)[: runs.SHORT]}
    return run | {"flags": default_flags() | run["flags"]}


@torch.no_grad()
def detect(run: dict[str, Any], sets: dict[str, list[Scene]], device: torch.device) -> dict[str, list[Boxes]]:
    detector = new_detector(run["flags"], len(run["classes"]), run["text_width"])
    detector.load_state_dict(run["state"])
    detector.to(device).eval()
    detections = {}
    for name, scenes in sets.items():
        share = []
        for scene in processes.progress(processes.my_share(scenes), desc=name, unit="photo", leave=False):
            boxes = detector.boxes.detect(load_photo(scene.path).to(device))
            boxes["score"] = detector.score(boxes.pop("features"))
            share.append({column: values.cpu().numpy() for column, values in boxes.items()})
        detections[name] = [boxes for share in processes.gather(share) for boxes in share]
    return detections


def judge(found: dict[str, list[Boxes]], box_threshold: float) -> tuple[dict[str, list[Boxes]], dict[str, np.ndarray]]:
    """The confident boxes, each with `known` at the score that accepts 95% of the ID ones; and each set's scores."""

    def confident(boxes: Boxes) -> Boxes:
        return {column: values[boxes["top_probability"] >= box_threshold] for column, values in boxes.items()}

    kept = {name: list(map(confident, each)) for name, each in found.items()}
    scores = {name: np.concatenate([boxes["score"] for boxes in each]) for name, each in kept.items()}
    threshold = threshold95(scores["id"]) if len(scores["id"]) else np.inf
    for boxes in (boxes for each in kept.values() for boxes in each):
        boxes["known"] = boxes["score"] >= threshold
    return kept, scores


def box_rows(
    run: str, classes: list[str], sets: dict[str, list[Scene]], kept: dict[str, list[Boxes]]
) -> Iterator[list[object]]:
    for name, scenes in sets.items():
        for scene, boxes in zip(scenes, kept[name], strict=True):
            columns = (boxes[column].tolist() for column in ("box", "label", "probability", "score", "known"))
            for box, label, probability, score, known in zip(*columns, strict=True):
                yield [run, name, scene.path, *box, classes[label], probability, score, str(known).lower()]


def summary(results: list[dict[str, Any]]) -> str:
    groups: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for row in results:
        groups.setdefault((row["method"], row["ood"]), []).append(row)
    cells = [["Method", "OOD set", "Runs", *COLUMNS.values()]]
    for key, rows in groups.items():
        values = ([row[column] for row in rows] for column in COLUMNS)
        cells.append([*key, str(len(rows)), *("no boxes" if None in each else tables.figure(each) for each in values)])
    return tables.align(cells)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    processes.start()
    device = pick_device(args.device)
    sets = {"id": read_scenes(args.id)[0]}
    for name, paths in zip(folders.set_names([paths[0] for paths in args.ood]), args.ood, strict=True):
        sets[name] = read_scenes(paths, annotated=False)[0]
    if not any(scene.boxes for scene in sets["id"]):
        raise InputError(f"--id {args.id[0]} has no boxes. Give annotated photos of the known classes.")
    distinct, described = list({folder.resolve(): folder for folder in args.runs}.values()), []
    for folder in distinct:
        run = read_run(folder)
        label_scenes(sets["id"], run["classes"])
        described.append((str(folder), run["flags"] | run["origin"]))
    numbered = product(enumerate(distinct, start=1), sets if args.pictures else ())
    pictures = {(n, name): args.output / f"{n}-{one.name}-{name.replace('/', '-')}.png" for (n, one), name in numbered}
    outputs = [args.output / "results.json", args.output / "boxes.csv", *pictures.values()]
    processes.on_first(lambda: files.prepare(outputs, chain(args.id, *args.ood)))

    results: list[dict[str, Any]] = []
    rows: list[list[object]] = []
    for number, (folder, method) in enumerate(zip(distinct, tables.method_names(described), strict=True), start=1):
        run = read_run(folder)
        detections = detect(run, sets, device)
        if not processes.is_first():
            continue
        label_scenes(sets["id"], run["classes"])
        quality = detection_quality(sets["id"], detections["id"], len(run["classes"]))
        kept, scores = judge(detections, quality["box_threshold"])
        rows += box_rows(str(folder), run["classes"], sets, kept)
        for name in list(sets)[1:]:
            counts = {"n_id": len(scores["id"]), "n_ood": len(scores[name])}
            metrics = ood_metrics(scores["id"], scores[name]) if all(counts.values()) else NO_METRICS
            row = {"run": str(folder), "method": method, "ood": name}
            results.append(row | metrics | quality | counts | {"format": tables.FORMAT})
        for name, scenes in sets.items():
            shown = [(scene, boxes) for scene, boxes in zip(scenes, kept[name], strict=True) if len(boxes["box"])]
            if panels := [(np.asarray(photos.read(scene.path)), boxes) for scene, boxes in shown[: args.pictures]]:
                plots.boxes(panels, run["classes"], pictures[number, name])
    if processes.is_first():
        header = ["run", "set", "path", "left", "top", "right", "bottom", "prediction", "probability", "score", "known"]
        files.write_csv(args.output / "boxes.csv", header, rows)
        files.write_json(args.output / "results.json", results)
        print(summary(results), f"Wrote results.json, boxes.csv and pictures in {args.output}.", sep="\n")


if __name__ == "__main__":
    cli.run(main)
