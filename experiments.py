"""A whole experiment: curate, train every method and seed, score and report. Run it again to carry on.

    python experiments.py table2 --data /data --imagenet21k /data/imagenet21k --output output/paper
    python experiments.py table4 --train d/train --id d/val --ood d/far --hard d/near --aux d/aux --output output/mine
    python experiments.py apt --data /data --aux d/aux --sweep lr 0.0005 0.002 0.008 --output output/paper

Flags after -- go to every train_apt.py, as in: -- --epochs 5 --views 8. Presets with one --output share their runs.
"""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError, warn
from apt_ood.paper.presets import PRESETS, VARIANTS


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.epilog = "presets:\n" + "\n".join(f"  {name:11}{preset.about}" for name, preset in PRESETS.items())
    add = parser.add_argument
    add("preset", choices=PRESETS, metavar="PRESET", help="see below")
    add("--output", type=Path, required=True, metavar="OUT", help="folder for the runs, the cache and the reports")
    add(
        "--methods",
        nargs="+",
        choices=VARIANTS,
        metavar="NAME",
        help=f"in place of the preset's: {', '.join(VARIANTS)}",
    )
    add("--sweep", nargs="+", metavar=("FLAG", "VALUE"), help="a flag of train_apt.py, without dashes, and its values")
    add("--baseline", choices=["zero-shot", *VARIANTS], metavar="NAME", default="zero-shot", help="of the differences")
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
    args.plan = replace(preset := PRESETS[args.preset], methods=tuple(dict.fromkeys(args.methods or preset.methods)))
    if args.sweep:
        if len(args.sweep) < 3:
            parser.error("--sweep takes a flag and two values or more, as in: --sweep lr 0.001 0.002")
        args.plan = replace(args.plan, sweep=args.sweep[0].replace("_", "-"), values=tuple(args.sweep[1:]))
    if args.baseline not in ("zero-shot", *args.plan.methods):
        parser.error(f"--baseline must be zero-shot or one of {', '.join(args.plan.methods)}")
    if not (args.data or (args.train and args.id and (args.ood or args.hard))):
        parser.error("give --data, or all of --train, --id and --ood")
    curated = args.imagenet21k and "openood" not in preset.tasks if args.data else args.aux_source
    args.needs_aux = any(VARIANTS[name].get("aux") for name in args.plan.methods)
    if (args.needs_aux and not (args.aux or curated)) or (args.aux and args.aux_source):
        parser.error("these methods need auxiliary photos: give --aux, or else --aux-source or --imagenet21k")
    if "--method" in {flag.partition("=")[0] for flag in args.train_flags}:
        parser.error("the preset sets --method itself")
    args.shots, args.seeds = args.shots or preset.shots, list(dict.fromkeys(args.seeds))
    if len(set(args.shots)) < len(args.shots):
        parser.error("--shots names a number twice")
    args.second_encoder = args.second_encoder or "none"  # the paper has CLIP alone
    args.cache = args.cache or args.output / "cache"
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from itertools import product
from typing import Any

import build_aux
import train_apt
from apt_ood import files, processes
from apt_ood.curation.sources import WNID_LISTS, locate_classes, missing_classes, read_class_list
from apt_ood.data import folders, photos
from apt_ood.data.class_names import class_indices, name_classes
from apt_ood.data.lists import UNLABELLED
from apt_ood.paper import figures
from apt_ood.paper.data_root import DataRoot, Task, openood_task
from apt_ood.paper.figures import HARD_SET
from apt_ood.paper.presets import Preset
from apt_ood.processes import pick_device
from apt_ood.reports import plots, tables
from datasets import draw_shots
from eval_glmcm import evaluate
from report import OUTPUTS, write_report

CLASSES_REMOVED_BY_THE_PAPER = 23


@dataclass
class Data:
    tasks: list[Task]
    aux: Path
    departures: list[str]  # why the paper's figures do not compare; empty if they do
    curation: dict[str, Any]  # arguments of build_aux.build(), if `aux` is still to be made


@dataclass
class Job:
    name: str  # its row in the table, shared with its other seeds
    curve: str  # in a sweep, its line and its place on it
    value: Any
    flags: dict[str, Any]


def own_data(args: argparse.Namespace) -> Data:
    task = Task("own", args.train, args.id, args.ood, args.hard, args.classnames)
    tested = {"id": args.id, "ood": args.ood + args.hard, "test": [args.train], "classnames": args.classnames}
    curation = {"source": args.aux_source, **tested} if args.aux_source and args.needs_aux else {}
    return Data([task], args.aux or args.output / "lists/aux.txt", ["these are other photos"], curation)


def paper_data(args: argparse.Namespace, task_names: Sequence[str]) -> Data:
    """Finds and lists everything, and loads no model."""
    if "openood" in task_names:
        return Data([openood_task(args.data, args.classnames)], args.aux, ["these are OpenOOD's sets"], {})
    curates = args.needs_aux and not args.aux
    lists, needed = args.output / "lists", "standard hard" if curates else " ".join(task_names)
    root = DataRoot(args.data, lists, with_standard_sets="standard" in needed)
    departures = root.departures

    def wnid_list(name: str) -> str:
        if not args.imagenet21k:
            raise InputError(f"{args.preset} tests on {HARD_SET}: give --imagenet21k, or the set itself with --hard.")
        classes, present = (
            str(args.lists / WNID_LISTS[name][0]) if args.lists else name,
            locate_classes(args.imagenet21k),
        )
        if missing := missing_classes(args.imagenet21k, read_class_list(classes), present, args.allow_missing):
            departures.append(f"{name} lacks {len(missing)} classes")
        return classes

    curation: dict[str, Any] = {}
    if curates:  # the paper removes whole classes, so no single photo is dropped for its looks
        curation = {"source": args.imagenet21k, "classes": wnid_list("imagenet-extra"), "allow_missing": True}
        curation |= {"id": root.val, "ood": root.standard, "test": [lists / f"{HARD_SET}.txt"]}
        curation |= {"drop_classes": CLASSES_REMOVED_BY_THE_PAPER, "look_alike": 1}
    if args.hard:
        root.write(HARD_SET, {UNLABELLED: [path for each in args.hard for path in folders.find_photos(each)]})
        departures.append("the hard set is your own")
    elif "hard" in needed:
        root.build_hard_set(args.imagenet21k, read_class_list(wnid_list("imagenet-1k-ood")))
    if args.aux and args.needs_aux:
        departures.append("the auxiliary photos are your own")
    if args.train_flags or args.sweep or args.backbone not in (None, cli.DEFAULT_BACKBONE):
        departures.append("the settings are not the paper's")
    for departure in departures:
        warn(f"{departure}.")
    tasks = [root.task(name, args.classnames) for name in task_names]
    return Data(tasks, args.aux or lists / "ImageNet-Extra-2.0.txt", departures, curation)


def swept_values(preset: Preset) -> dict[str, Any]:
    """Each value as it is typed, and as train_apt.py's parser reads it."""
    if not preset.sweep:
        return {"": None}
    flag, defaults = preset.sweep.replace("-", "_"), train_apt.parse_flags()
    if flag not in defaults or flag in (*train_apt.MACHINE_FLAGS, *train_apt.PATH_FLAGS, "method", "seed", "name"):
        raise InputError(f"--sweep {preset.sweep} is not a setting of a training. See train_apt.py --help.")
    if isinstance(defaults[flag], bool):
        if not set(preset.values) <= {"off", "on"}:
            raise InputError(f"--sweep {preset.sweep} takes the values off and on.")
        return {str(value): value == "on" for value in preset.values}
    values = {
        str(value): train_apt.parse_flags([f"--{preset.sweep}={value}"])[flag] if value != 0 else 0  # no aux photos
        for value in preset.values
    }
    if len(set(values.values())) < len(preset.values):
        raise InputError("--sweep names a value twice.")
    return values


def plan_jobs(args: argparse.Namespace, preset: Preset, task: Task, aux: Path) -> Iterator[Job]:
    common = train_apt.parse_flags(args.train_flags) | cli.model_options(args)
    common |= {"train": task.train, "classnames": task.classnames}
    swept, values = preset.sweep.replace("-", "_"), swept_values(preset)
    for shots, method, typed, seed in product(args.shots, preset.methods, values, args.seeds):
        name, flags, value = method, VARIANTS[method], values[typed]
        curve = f"{method}, {shots}-shot"
        if swept == "shots":
            shots, curve = value, method
        elif value != vars(train_apt.settings(**common | flags)).get(swept):  # the default's run is the other presets'
            name, flags = f"{method} {preset.sweep}={typed}", flags | {swept: value}
        if flags.get("aux_batch_size") == 0:  # that is the method without auxiliary photos
            name, flags = next(item for item in VARIANTS.items() if item[1] == {"method": flags["method"]})
        folder = (
            args.output / "runs" / task.runs_folder / re.sub("[+ =/]", "-", f"{name} {shots}shot seed{seed}").lower()
        )
        own = {"aux": aux if flags.get("aux") else None, "shots": shots, "seed": seed, "output": folder}
        train_apt.settings(**common | flags)  # refuses a bad value now, not after the runs before it
        yield Job(f"{name}, {shots}-shot", curve, value, common | flags | own)


def check_task(task: Task, most_shots: int) -> None:
    """Every mistake in the folders should surface now, not after hours of training."""
    labels = list(draw_shots(folders.labelled_photos(task.train), most_shots, seed=0))
    names, tested = name_classes(labels, task.train, task.classnames), folders.photos_by_class(task.id)
    class_indices(tested, labels, names, f"--id {task.id}")
    photos.check_photos(folders.all_photos(tested) + folders.all_photos(folders.named_sets(task.ood + task.hard)))


def train_on_own_device(flags: dict[str, Any]) -> None:
    train_apt.train_run(**flags | {"device": multiprocessing.current_process().name})


def take_device(free: Any) -> None:
    """A worker is named after the device that it keeps."""
    multiprocessing.current_process().name = free.get()


def train_all(jobs: Sequence[Job], devices: Sequence[str]) -> None:
    if len(devices) == 1:
        for job in jobs:
            train_apt.train_run(**job.flags)
        return
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    free = context.SimpleQueue()
    for device in devices:
        free.put(device)
    with ProcessPoolExecutor(len(devices), context, take_device, (free,)) as workers:
        list(workers.map(train_on_own_device, [job.flags for job in jobs]))


def plot_sweep(results: list[dict[str, Any]], hard: list[str], jobs: Sequence[Job], flag: str, path: Path) -> None:
    rows = {row.method: row for row in tables.summarise(results, hard) if row.score == "glmcm"}
    method_of = {row["run"]: row["method"] for row in results}
    curves: dict[str, dict[str, dict[Any, list[float]]]] = {}
    for job in jobs:
        for ood, metrics in rows[method_of[str(job.flags["output"])]].values.items():
            curves.setdefault(ood, {}).setdefault(job.curve, {})[job.value] = metrics["fpr95"]
    plots.sweep(curves, flag, path)


def score_and_report(args: argparse.Namespace, task: Task, jobs: list[Job], out: Path, departures: list[str]) -> None:
    preset, sets = args.plan, task.ood + task.hard
    methods, trained = ["zero-shot", *(job.name for job in jobs)], [job.flags["output"] for job in jobs]
    results = evaluate(trained, task.id, sets, out, zero_shot=True, methods=methods, **cli.model_options(args))

    names = folders.set_names(sets)
    hard = names[len(task.ood) :]
    published = None if departures else figures.published(methods, names)
    note = 'Rows marked "paper" are quoted from Miao et al., ICCV 2025.'
    if departures:
        note = f"The paper's figures are left out: {'; '.join(departures)}."
    if preset.sweep:
        plot_sweep(results, hard, jobs, preset.sweep, out / "sweep.png")
    first_runs = (str(job.flags["output"]) for job in jobs if job.curve.partition(",")[0] == args.baseline)
    baseline = {row["run"]: row["method"] for row in results}[next(first_runs, "zero-shot")]
    table = write_report(out, "glmcm", hard, baseline, published, [note], ["sweep"] if preset.sweep else [])
    print(tables.as_text(table), note, sep="\n")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    preset = args.plan
    args.shots = args.shots[:1] if preset.sweep == "shots" else args.shots
    gpus = processes.devices()[1:] if not args.device and processes.default_device() == "cuda" else []
    devices = [str(pick_device(name)) for name in args.devices or ([args.device] if args.device else gpus or ["cpu"])]
    args.device = devices[0]
    inputs = [args.data, args.imagenet21k, args.train, args.id, *args.ood, *args.hard, args.aux, args.aux_source]
    files.keep_apart([args.cache, *(args.output / name for name in (args.preset, "runs"))], inputs)
    if args.aux:
        folders.find_photos(args.aux)
    data = paper_data(args, preset.tasks) if args.data else own_data(args)
    jobs = [list(plan_jobs(args, preset, task, data.aux)) for task in data.tasks]
    reports = [args.output / args.preset / (task.runs_folder if len(data.tasks) > 1 else "") for task in data.tasks]
    for task, task_jobs, folder in zip(data.tasks, jobs, reports, strict=True):
        check_task(task, max(job.flags["shots"] for job in task_jobs))
        files.prepare([folder / name for name in ("results.json", "scores.csv", "sweep.png", "sweep.pdf", *OUTPUTS)])

    if data.curation:
        build_aux.build(**data.curation, output=data.aux, exclude=args.exclude, **cli.model_options(args))
    for task, task_jobs, folder in zip(data.tasks, jobs, reports, strict=True):
        train_all(task_jobs, devices)
        score_and_report(args, task, task_jobs, folder, data.departures)


if __name__ == "__main__":
    cli.run(main)
