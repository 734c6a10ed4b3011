"""A whole experiment: curate, train every method and seed, score and report. Run it again to carry on.

    python experiments.py table2 --data /data --imagenet21k /data/imagenet21k --output output/paper
    python experiments.py table4 --train d/train --id d/val --ood d/far --hard d/near --aux d/aux --output output/mine

Flags after -- go to every train_apt.py, as in: -- --epochs 5 --views 8. Presets with one --output share their runs.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import cli
from cli import InputError
from presets import METHODS, PRESETS, Preset


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.epilog = "presets:\n" + "\n".join(f"  {name:8}{preset.about}" for name, preset in PRESETS.items())
    add = parser.add_argument
    add("preset", choices=PRESETS, metavar="PRESET", help="see below")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the runs, the cache and the reports")
    add("--shots", type=cli.positive_int, nargs="+", help="(default: the paper's for that preset)")
    add("--seeds", type=cli.natural_int, nargs="+", default=[1, 2, 3], help="(default: 1 2 3)")
    add("--devices", nargs="+", metavar="DEVICE", help="each takes its own runs (default: all GPUs, or --device)")
    add("--classnames", type=Path, metavar="FILE", help="lines of a class folder and its name")
    add("--exclude", type=Path, metavar="FILE", help="classes or photos to keep out of a curated auxiliary set")

    add = parser.add_argument_group("the paper's data").add_argument
    add("--data", type=Path, metavar="ROOT", help="holds ImageNet, iNaturalist, SUN, Places and Textures")
    add("--imagenet21k", type=Path, metavar="DIR", help="source of ImageNet-Extra 2.0 and ImageNet-1k-OOD")
    add("--lists", type=Path, metavar="DIR", help="local copies of their two wnid lists (default: download them)")
    add("--allow-missing", action="store_true", help="go on without the listed classes that --imagenet21k lacks")

    add = parser.add_argument_group("your own folders or lists").add_argument
    add("--train", type=Path, metavar="DIR", help="class folders to train on")
    add("--id", type=Path, metavar="DIR", help="ID test photos")
    add("--ood", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help="OOD sets, to be averaged")
    add("--hard", type=Path, nargs="+", action="extend", default=[], metavar="DIR", help="OOD sets outside the average")
    add("--aux", type=Path, metavar="DIR_OR_LIST", help="auxiliary photos, used as they are")
    add("--aux-source", type=Path, metavar="DIR", help="instead of --aux: a pool for build_aux.py to curate")
    cli.add_model_flags(parser)

    args = cli.parse_with_train_flags(parser, argv)
    if args.data and (args.train or args.id or args.ood or args.aux_source):
        parser.error("--data stands in place of --train, --id, --ood and --aux-source")
    if args.data and not (args.imagenet21k or args.aux):
        parser.error("--data needs --imagenet21k, or auxiliary photos of your own with --aux")
    if not args.data and not (
        args.train and args.id and (args.ood or args.hard) and bool(args.aux) != bool(args.aux_source)
    ):
        parser.error("give --data, or all of --train, --id, --ood and one of --aux and --aux-source")
    if "--method" in {flag.partition("=")[0] for flag in args.train_flags}:
        parser.error("the preset sets --method itself")
    args.cache = args.cache or args.output / "cache"
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

import datasets
import eval_glmcm
import files
import paper
import photos
import plots
import tables
import train_apt
from backbone import pick_device
from class_names import name_classes
from experiment_data import Task, plan_data
from report import write_report


@dataclass
class Job:
    name: str  # its row in the table, shared with its other seeds
    curve: str  # in a sweep, its line and its place on it
    value: float | None
    folder: Path
    flags: list[str]


def plan_jobs(args: argparse.Namespace, preset: Preset, task: Task, aux: Path) -> list[Job]:
    common = [f"--train={task.train}", *([f"--classnames={task.classnames}"] if task.classnames else [])]
    common += cli.model_flags(args) + args.train_flags
    jobs = []
    for shots in args.shots or preset.shots:
        for method in preset.methods:
            flags = [*common, *METHODS[method].split(), f"--shots={shots}"]
            default = vars(train_apt.parse_args([*flags, "--output=."])).get(preset.sweep.replace("-", "_"))
            for value in preset.values or [None]:
                variant, swept = method, []
                if (preset.sweep, value) == ("aux-batch-size", 0):
                    variant = method.partition("+")[0]
                elif value != default:  # the default's run is that of the other presets
                    variant, swept = f"{method} {preset.sweep}={value}", [f"--{preset.sweep}={value}"]
                for seed in dict.fromkeys(args.seeds):
                    stem = re.sub(r"[+ =]", "-", variant.lower())
                    folder = args.output / "runs" / task.classes / f"{stem}-{shots}shot-seed{seed}"
                    own = [
                        *swept,
                        *([f"--aux={aux}"] if "+" in variant else []),
                        f"--seed={seed}",
                        f"--output={folder}",
                    ]
                    jobs.append(Job(f"{variant}, {shots}-shot", f"{method}, {shots}-shot", value, folder, flags + own))
    return jobs


def check_task(task: Task, most_shots: int) -> None:
    """Every mistake in the folders should surface now, not after hours of training."""
    classes = datasets.draw_shots(datasets.labelled_photos(task.train), most_shots, seed=0)
    names = name_classes(list(classes), task.train, task.classnames)
    eval_glmcm.id_targets(list(classes), names, eval_glmcm.id_classes(task.id), task.id)
    datasets.set_names(task.ood + task.hard)
    photos.check_photos(path for source in (task.id, *task.ood, *task.hard) for path in datasets.find_photos(source))


_worker_device = ""


def _take_device(devices: Any) -> None:
    global _worker_device
    _worker_device = devices.get()


def _train_in_worker(flags: list[str]) -> None:
    train_apt.main([*flags, f"--device={_worker_device}"])


def train_all(jobs: Sequence[Job], devices: Sequence[str]) -> None:
    if len(devices) == 1:
        for job in jobs:
            train_apt.main([*job.flags, f"--device={devices[0]}"])
        return
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    free = context.SimpleQueue()
    for device in devices:
        free.put(device)
    with ProcessPoolExecutor(len(devices), context, _take_device, (free,)) as workers:
        list(workers.map(_train_in_worker, [job.flags for job in jobs]))


def plot_sweep(results: list[dict[str, Any]], hard: list[str], jobs: Sequence[Job], flag: str, path: Path) -> None:
    rows = {row.method: row for row in tables.summarise(results, hard) if row.score == "glmcm"}
    curves: dict[str, dict[str, dict[float, list[float]]]] = {}
    for job in jobs:
        for ood, metrics in rows[job.name].values.items():
            curves.setdefault(ood, {}).setdefault(job.curve, {})[job.value or 0] = metrics["fpr95"]
    plots.sweep(curves, flag, path)


def score_and_report(
    args: argparse.Namespace, task: Task, jobs: list[Job], folder: Path, departures: list[str]
) -> None:
    preset, sets = PRESETS[args.preset], task.ood + task.hard
    flags = [f"--id={task.id}", *(f"--ood={path}" for path in sets), f"--output={folder}", *cli.model_flags(args)]
    methods = ["zero-shot", *(job.name for job in jobs)]
    results = eval_glmcm.evaluate(
        eval_glmcm.parse_args([*flags, "--zero-shot", "--", *(str(job.folder) for job in jobs)]), methods
    )

    names = datasets.set_names(sets)
    hard = names[len(task.ood) :]
    quoted = [f"{method}, {shots}-shot" for method in preset.quoted for shots in args.shots or preset.shots]
    published = None if departures else paper.published(methods + quoted, names)
    note = 'Rows marked "paper" are quoted from Miao et al., ICCV 2025.'
    if departures:
        note = f"The paper's figures are left out: {'; '.join(departures)}."
    if preset.sweep:
        plot_sweep(results, hard, jobs, preset.sweep, folder / "sweep.png")
    table = write_report(folder, "glmcm", hard, published, [note], ["sweep.png"] if preset.sweep else [])
    print(tables.as_text(table), note, sep="\n")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    preset = PRESETS[args.preset]
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = [str(pick_device(name)) for name in args.devices or ([args.device] if args.device else gpus or ["cpu"])]
    args.device = devices[0]
    if args.shots and len(set(args.shots)) < len(args.shots):
        raise InputError("--shots names a number twice.")
    files.prepare_folder(args.output)
    data = plan_data(args, preset.tasks)
    jobs = [plan_jobs(args, preset, task, data.aux) for task in data.tasks]
    for task in data.tasks:
        check_task(task, max(args.shots or preset.shots))

    data.curate()
    for task, task_jobs in zip(data.tasks, jobs, strict=True):
        train_all(task_jobs, devices)
        folder = args.output / args.preset / (task.classes if len(data.tasks) > 1 else "")
        score_and_report(args, task, task_jobs, folder, data.departures)


if __name__ == "__main__":
    cli.run(main)
