"""The data of an experiment: the user's folders, or the paper's sets with those built from ImageNet-21k."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import build_aux
import cli
import datasets
import files
from aux_sources import WNID_LISTS, locate_classes, read_class_list
from cli import InputError
from data_root import DataRoot, Task
from paper import HARD_SET

CLASSES_REMOVED_BY_THE_PAPER = 23
HARD_PHOTOS_A_CLASS = 50


@dataclass
class ExperimentData:
    tasks: list[Task]
    aux: Path
    departures: list[str]  # why the paper's figures do not compare; empty if they do
    curation: list[str] = field(default_factory=list)  # flags of build_aux.py, if `aux` is still to be made

    def curate(self) -> None:
        if self.curation:
            build_aux.main([*self.curation, f"--output={self.aux}"])


def plan_data(args: argparse.Namespace, task_names: Sequence[str]) -> ExperimentData:
    """Finds and lists everything, and loads no model."""
    if args.aux:
        datasets.find_photos(args.aux)
    data = paper_data(args, task_names) if args.data else own_data(args)
    if data.curation:
        data.curation += cli.model_flags(args) + ([f"--exclude={args.exclude}"] if args.exclude else [])
    return data


def own_data(args: argparse.Namespace) -> ExperimentData:
    task = Task("own", args.train, args.id, args.ood, args.hard, args.classnames)
    data = ExperimentData([task], args.aux or args.output / "lists/aux.txt", ["these are other photos"])
    if args.aux_source:
        data.curation = [
            f"--source={args.aux_source}",
            f"--id={args.id}",
            *(f"--ood={path}" for path in args.ood + args.hard),
        ]
        data.curation += [f"--test={args.train}", *([f"--classnames={args.classnames}"] if args.classnames else [])]
    return data


def paper_data(args: argparse.Namespace, task_names: Sequence[str]) -> ExperimentData:
    lists = args.output / "lists"
    root = DataRoot(args.data, lists, with_standard_sets=not args.aux or any("standard" in name for name in task_names))
    departures, hard_set = root.departures, lists / f"{HARD_SET}.txt"
    needs_hard_set = not args.aux or any("hard" in name for name in task_names)

    def from_21k(name: str) -> list[str]:
        if not args.imagenet21k:
            raise InputError(f"{args.preset} tests on {HARD_SET}: give --imagenet21k, or the set itself with --hard.")
        classes = str(args.lists / WNID_LISTS[name][0]) if args.lists else name
        wanted, present = read_class_list(classes), locate_classes(args.imagenet21k)
        if missing := [wnid for wnid in wanted if wnid not in present]:
            if not args.allow_missing:
                raise InputError(
                    f"{args.imagenet21k} lacks {len(missing)} classes of {name}: {' '.join(missing)}. "
                    "Add them, or pass --allow-missing."
                )
            departures.append(f"{name} lacks {len(missing)} classes")
        return [f"--source={args.imagenet21k}", f"--classes={classes}", "--allow-missing"]

    extra = [] if args.aux else from_21k("imagenet-extra")
    if args.hard:
        pooled = {datasets.UNLABELLED: [path for source in args.hard for path in datasets.find_photos(source)]}
        files.write_lines(hard_set, datasets.list_lines(pooled))
        departures.append("the hard set is your own")
    elif needs_hard_set:
        build_aux.main(
            [
                *from_21k("imagenet-1k-ood"),
                f"--per-class={HARD_PHOTOS_A_CLASS}",
                "--curate=none",
                f"--output={hard_set}",
            ]
        )
        root.check_size(HARD_SET, hard_set)

    if args.aux:
        departures.append("the auxiliary photos are your own")
    if args.train_flags or args.backbone not in (None, cli.DEFAULT_BACKBONE):
        departures.append("the settings are not the paper's")
    for departure in departures:
        cli.warn(f"{departure}.")
    data = ExperimentData(
        [root.task(name, hard_set, args.classnames) for name in task_names],
        args.aux or lists / "ImageNet-Extra-2.0.txt",
        departures,
    )
    if extra:  # the paper removes whole classes, so no single photo is dropped for its looks
        data.curation = [*extra, f"--id={root.val}", *(f"--ood={path}" for path in root.standard), f"--test={hard_set}"]
        data.curation += [f"--drop-classes={CLASSES_REMOVED_BY_THE_PAPER}", "--look-alike=1"]
    return data
