"""Stage 3: score ID and OOD photos with MCM, GL-MCM and our own scores; measure FPR95, AUROC, AUPR and accuracy.

    python eval_glmcm.py output/apt-seed* --id data/val --ood data/textures data/scenes --output output/eval
    python eval_glmcm.py --id data/val --ood data/textures --output output/zero-shot

Each photo is encoded once, however many runs there are. Writes results.json and scores.csv.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from apt_ood import cli
from apt_ood.data.class_names import TEMPLATE
from apt_ood.errors import InputError, warn


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("run_paths", type=Path, nargs="*", metavar="RUN", help="run folders, or model.pth.tar-N (none: zero-shot)")
    add("--id", type=Path, required=True, metavar="DIR", help="ID test photos; in class folders, for an accuracy")
    add("--ood", type=Path, nargs="+", action="extend", required=True, metavar="DIR", help="a folder or list a set")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the results")
    add("--classnames", type=Path, metavar="FILE", help="for zero-shot and model.pth.tar-N; a run has its own names")
    add("--zero-shot", action="store_true", help="score the zero-shot prompt too, on the first run's classes")
    add("--template", default=TEMPLATE, help="the zero-shot prompt")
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
import torch

import train_apt
from apt_ood import files, processes, runs
from apt_ood.clip.backbone import Backbone
from apt_ood.clip.text_encoder import START
from apt_ood.clip.weights import read_tensors
from apt_ood.data import folders, photos
from apt_ood.data.class_names import announce, class_indices, find_class_name_file, name_classes, read_class_names
from apt_ood.data.features import FeatureSource, open_features
from apt_ood.data.folders import Classes
from apt_ood.reports import tables
from apt_ood.scoring.metrics import ood_metrics
from apt_ood.scoring.scorer import Columns, Scorer, from_run, from_template, open_for, score_batches
from prompt_learner import PromptLearner

Scored = dict[str, Columns]  # by set


def classes_of_test_set(source: Path, labels: list[str], classnames: Path | None) -> tuple[list[str], list[str]]:
    """Labels and names for a prompt that has none of its own: the folders of --id, or else the class-name file."""
    if len(labels) > 1:
        return labels, name_classes(labels, source, classnames)
    file = classnames or find_class_name_file(source)
    names = read_class_names(file, labels) if file else {}
    if len(names) < 2:
        raise InputError(f"--id {source} has fewer than two class folders. List the classes with --classnames.")
    return list(names), list(names.values())


def from_dassl(backbone: Backbone, path: Path, labels: list[str], names: list[str], class_position: str) -> Scorer:
    """CoOp's, LoCoOp's and SCT's checkpoints record neither the classes, nor their position, nor the backbone."""
    tensors = {name.replace("module.", ""): tensor.float() for name, tensor in read_tensors(path).items()}
    if (context := tensors.get("state_dict.ctx")) is None:
        raise InputError(f"{path} holds no CoOp context. Give prompt_learner/model.pth.tar-N of CoOp, LoCoOp or SCT.")
    own_start = backbone.text.token_embeddings[START].cpu()  # tells one backbone from another
    start = tensors.get("state_dict.token_prefix", own_start[None, None])[0, 0]
    if context.shape[-1] != len(own_start) or not torch.allclose(start, own_start, 1e-2, 1e-5):
        raise InputError(f"{path} was trained on another backbone than {backbone.name}. Name it with --backbone.")
    if context.ndim == 3 and len(context) != len(labels):
        raise InputError(f"{path} has a context for each of {len(context)} classes, but --id has {len(labels)}.")
    learner = PromptLearner(backbone.text, names, context.shape[-2], "", context.ndim == 3, class_position)
    learner.requires_grad_(False).load_state_dict({"ctx": context})
    return Scorer(str(path), labels, names, learner.encode(backbone.logit_scale))


def score_sets(source: FeatureSource, scorers: list[Scorer], sets: Classes, temperature: float) -> list[Scored]:
    scored: list[Scored] = [{} for _ in scorers]
    for name, paths in sets.items():
        batches = source.centre_views(processes.my_share(paths), name, describe=any(each.open_set for each in scorers))
        for results, own in zip(scored, score_batches(batches, len(paths), scorers, temperature), strict=True):
            shares = [share for share in processes.gather(own) if share]
            results[name] = {column: np.concatenate([share[column] for share in shares]) for column in shares[0]}
    return scored


def result_rows(scorer: Scorer, method: str, scored: Scored, targets: list[int] | None) -> Iterator[dict[str, Any]]:
    inside = scored["id"]
    for score in scorer.score_names:
        accuracy = targets and 100 * float(np.mean(inside[f"{score}_prediction"] == targets))
        for ood, outside in list(scored.items())[1:]:
            row = {"run": scorer.name, "score": score, "ood": ood, **ood_metrics(inside[score], outside[score])}
            row |= {"id_accuracy": accuracy, "n_id": len(inside[score]), "n_ood": len(outside[score])}
            yield row | {"method": method, "seed": scorer.flags.get("seed"), "format": tables.FORMAT}


def score_rows(
    scorer: Scorer, scored: Scored, targets: list[int] | None, sets: Classes, columns: list[str]
) -> Iterator[list[object]]:
    names = scorer.display_names
    for set_name, paths in sets.items():
        results = scored[set_name]
        for index, path in enumerate(paths):
            label = names[targets[index]] if set_name == "id" and targets else ""
            cells = {column: values[index].item() for column, values in results.items()}
            cells |= {column: names[cell] for column, cell in cells.items() if column.endswith("_prediction")}
            yield [
                scorer.name,
                set_name,
                path,
                label,
                cells["mcm_prediction"],
                *(cells.get(each, "") for each in columns),
            ]


def evaluate(
    run_paths: Sequence[Path],
    id: Path,
    ood: Sequence[Path],
    output: Path,
    classnames: Path | None = None,
    zero_shot: bool = False,
    template: str = TEMPLATE,
    temperature: float = 1.0,
    class_position: str = "end",
    methods: Sequence[str] = (),  # each prompt's row of the table, if not named by its flags
    **model: Any,
) -> list[dict[str, Any]]:
    """The whole stage: writes scores.csv and results.json, and returns the latter."""
    classes = {label: paths for label, paths in folders.photos_by_class(id).items() if paths}
    sets = {"id": folders.all_photos(classes), **folders.named_sets(ood)}
    print("Photos:", ", ".join(f"{name} {len(paths):,}" for name, paths in sets.items()))
    outputs = [output / "scores.csv", output / "results.json"]
    processes.on_first(lambda: files.prepare(outputs, [id, *ood, classnames], model.get("cache")))
    photos.check_photos(folders.all_photos(sets))

    paths = list({path.resolve(): path for path in run_paths}.values())
    own = {path: runs.read_run(path) for path in paths if not (".pth.tar" in path.name and path.is_file())}
    if first := next(iter(own.values()), None):
        labels, names, source = first.labels, first.class_names, open_for(list(own.values()), **model)
    else:
        labels, names = classes_of_test_set(id, list(filter(None, classes)), classnames)
        announce(names)
        source = open_features(**model)
    scorers = [from_template(source.backbone, labels, names, template)] if zero_shot or not paths else []
    for path in paths:
        if path in own:
            scorers.append(from_run(source, own[path], str(path)))
        else:
            scorers.append(from_dassl(source.backbone, path, labels, names, class_position))
    targets = [class_indices(classes, scorer.labels, scorer.class_names, f"--id {id}") for scorer in scorers]
    if None in targets:
        warn(f"--id {id} is not in class folders, so there is no accuracy.")

    scored = score_sets(source, scorers, sets, temperature)

    defaults = train_apt.parse_flags()  # for the flags that came after a run
    methods = tables.method_names([(each.name, each.flags and defaults | each.flags) for each in scorers], methods)
    results = [row for each in zip(scorers, methods, scored, targets, strict=True) for row in result_rows(*each)]
    if processes.is_first():
        columns = list(dict.fromkeys(row["score"] for row in results))
        columns += dict.fromkeys(f"{score}_prediction" for scorer in scorers for score in scorer.open_set)
        rows = (row for each in zip(scorers, scored, targets, strict=True) for row in score_rows(*each, sets, columns))
        files.write_csv(output / "scores.csv", ["run", "set", "path", "label", "prediction", *columns], rows)
        files.write_json(output / "results.json", results)
    return results


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    processes.start()
    print(tables.as_text(tables.summarise(evaluate(**vars(args)))))
    print(f"Wrote {args.output / 'results.json'} and {args.output / 'scores.csv'}.")


if __name__ == "__main__":
    cli.run(main)
