"""Stage 3: score ID and OOD photos with MCM and GL-MCM, and measure FPR95, AUROC, AUPR and accuracy.

    python eval_glmcm.py output/apt-seed* --id data/val --ood data/textures data/scenes --output output/eval
    python eval_glmcm.py --id data/val --ood data/textures --output output/zero-shot

Each photo is encoded once, however many runs there are. Writes results.json and scores.csv.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import cli
from cli import InputError, first_few


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("runs", type=Path, nargs="*", metavar="RUN", help="run folders, or model.pth.tar-N files (none: zero-shot)")
    add("--id", type=Path, required=True, metavar="DIR", help="ID test photos; in class folders, for an accuracy")
    add("--ood", type=Path, nargs="+", action="extend", required=True, metavar="DIR", help="a folder or list a set")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the results")
    add("--classnames", type=Path, metavar="FILE", help="for zero-shot and model.pth.tar-N; a run has its own names")
    add("--zero-shot", action="store_true", help="score the zero-shot prompt too, on the first run's classes")
    add("--template", default="a photo of a {}.", help="the zero-shot prompt")
    add("--temperature", type=cli.positive_float, default=1.0, help="tau of Eq. 4, on raw cosines")
    add("--class-position", choices=["end", "middle", "front"], default="end", help="of a model.pth.tar-N")
    cli.add_model_flags(parser)
    args = parser.parse_args(argv)
    if "{}" not in args.template:
        parser.error("--template needs {} where the class name goes")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

from typing import Any

import numpy as np

import datasets
import detector as detectors
import files
import photos
import processes
import runs
import tables
from backbone import Backbone, load_backbone
from class_names import find_class_name_file, match_classes, name_classes, read_class_names
from detector import Detector
from features import FeatureSource
from metrics import ood_metrics

Scored = dict[str, dict[str, np.ndarray]]  # set -> "prediction" or a score's name -> a value for each photo


def classes_of_test_set(args: argparse.Namespace, folders: list[str]) -> tuple[list[str], list[str]]:
    """Labels and names for a prompt that has none of its own: the folders of --id, or else the class-name file."""
    if len(folders) > 1:
        return folders, name_classes(folders, args.id, args.classnames)
    file = args.classnames or find_class_name_file(args.id)
    names = read_class_names(file, folders) if file else {}
    if len(names) < 2:
        raise InputError(f"--id {args.id} has fewer than two class folders. List the classes with --classnames.")
    return list(names), list(names.values())


def load_detectors(args: argparse.Namespace, folders: list[str]) -> tuple[Backbone, list[Detector]]:
    paths = list({path.resolve(): path for path in args.runs}.values())
    own = {path: runs.read_run(path) for path in paths if not runs.is_dassl_checkpoint(path)}
    first = next(iter(own.values()), None)
    labels, names = (first.labels, first.class_names) if first else classes_of_test_set(args, folders)
    backbone = load_backbone(args.backbone or (first and first.backbone), args.device, args.precision)
    loaded = [detectors.zero_shot(backbone, labels, names, args.template)] if args.zero_shot or not paths else []
    for path in paths:
        if path in own:
            loaded.append(detectors.from_run(backbone, own[path], str(path)))
        else:
            loaded.append(detectors.from_dassl(backbone, path, labels, names, args.class_position))
    return backbone, loaded


def id_classes(source: Path) -> dict[str, list[str]]:
    return {folder: paths for folder, paths in datasets.photos_by_class(source).items() if paths}


def id_targets(labels: list[str], names: list[str], classes: dict[str, list[str]], source: Path) -> np.ndarray | None:
    """Each ID photo's class index, matched by name; None if the photos are not in class folders."""
    matches = match_classes(list(classes), labels, names)
    if len(classes) == 1 and not matches:
        cli.warn(f"--id {source} is not in class folders, so there is no accuracy.")
        return None
    if unknown := [folder or "photos outside any folder" for folder in classes if folder not in matches]:
        raise InputError(f"--id {source} has classes that the prompt has not: {first_few(unknown)}. Move them out.")
    return np.array([matches[folder] for folder, paths in classes.items() for _ in paths])


def score_sets(
    source: FeatureSource, loaded: list[Detector], sets: dict[str, list[str]], temperature: float
) -> list[Scored]:
    scored: list[Scored] = [{} for _ in loaded]
    for name, paths in sets.items():
        collectors = [detectors.Collector(len(processes.my_share(paths))) for _ in loaded]
        for batch in source.centre_views(processes.my_share(paths), name):
            features = batch.complete()
            for detector, collector in zip(loaded, collectors, strict=True):
                collector.add(detector(features, temperature))
        for results, collector in zip(scored, collectors, strict=True):
            shares = [share for share in processes.gather(collector.arrays()) if share]
            results[name] = {column: np.concatenate([share[column] for share in shares]) for column in shares[0]}
    return scored


def result_rows(
    detector: Detector, method: str, scored: Scored, targets: np.ndarray | None
) -> Iterator[dict[str, Any]]:
    inside = scored["id"]
    accuracy = None if targets is None else 100 * float(np.mean(inside["prediction"] == targets))
    for score in [name for name in inside if name != "prediction"]:
        for ood in [name for name in scored if name != "id"]:
            yield {
                "run": detector.name,
                "score": score,
                "ood": ood,
                **ood_metrics(inside[score], scored[ood][score]),
                "id_accuracy": accuracy,
                "n_id": len(inside[score]),
                "n_ood": len(scored[ood][score]),
                "method": method,
                "seed": detector.flags.get("seed"),
                "format": runs.FORMAT,
            }


def score_rows(
    detector: Detector, scored: Scored, targets: np.ndarray | None, sets: dict[str, list[str]], columns: list[str]
) -> Iterator[list[object]]:
    names = detector.display_names
    for set_name, paths in sets.items():
        results = scored[set_name]
        for index, path in enumerate(paths):
            label = names[targets[index]] if set_name == "id" and targets is not None else ""
            values = [float(results[column][index]) if column in results else "" for column in columns]
            yield [detector.name, set_name, path, label, names[results["prediction"][index]], *values]


def evaluate(args: argparse.Namespace, methods: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Write scores.csv and results.json, and return the latter. `methods` names each detector's row of the table."""
    classes = id_classes(args.id)
    sets = {"id": datasets.all_photos(classes)}
    sets |= dict(zip(datasets.set_names(args.ood), map(datasets.find_photos, args.ood), strict=True))
    print("Photos:", ", ".join(f"{name} {len(paths):,}" for name, paths in sets.items()))
    processes.on_first(lambda: files.prepare_folder(args.output))
    photos.check_photos(path for paths in sets.values() for path in paths)
    backbone, loaded = load_detectors(args, [folder for folder in classes if folder])
    targets = [id_targets(detector.labels, detector.class_names, classes, args.id) for detector in loaded]

    scored = score_sets(FeatureSource(backbone, args.cache, args.cache_gb), loaded, sets, args.temperature)

    methods = methods or tables.method_names([(detector.name, detector.flags) for detector in loaded])
    results = [row for each in zip(loaded, methods, scored, targets, strict=True) for row in result_rows(*each)]
    if processes.is_first():
        columns = list(dict.fromkeys(row["score"] for row in results))
        rows = (row for each in zip(loaded, scored, targets, strict=True) for row in score_rows(*each, sets, columns))
        files.write_csv(args.output / "scores.csv", ["run", "set", "path", "label", "prediction", *columns], rows)
        files.write_json(args.output / "results.json", results)
    return results


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    processes.start()
    print(tables.as_text(tables.summarise(evaluate(args))))
    print(f"Wrote {args.output / 'results.json'} and {args.output / 'scores.csv'}.")


if __name__ == "__main__":
    cli.run(main)
