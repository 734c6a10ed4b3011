"""Train an OOD object detector: APLGOS, VOS or plain Faster R-CNN. The sizes and steps are VOS's for PASCAL VOC.

    python train_aplgos.py --train VOC2007 --train VOC2012 --output output/aplgos
    python train_aplgos.py --train train.json images --method vos --output output/vos
    python train_aplgos.py --train data.yaml --method crops --output output/crops      judges any detector's boxes

The same command resumes a run that was stopped, and skips one that finished.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from apt_ood import cli
from apt_ood.cli import natural_int, positive_float, positive_int, weight
from apt_ood.errors import InputError, first_few


def new_parser() -> argparse.ArgumentParser:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument_group("data and method").add_argument
    add("--train", type=Path, nargs="+", action="append", required=True, metavar="PATH", help="annotations [photos]")
    add("--classes", type=Path, metavar="FILE", help="one name a line (default: those of the annotations)")
    add("--output", type=Path, required=True, metavar="RUN", help="the run's folder")
    add("--method", choices=["aplgos", "vos", "plain", "crops"], default="aplgos", help="see docs/aplgos.md")
    add("--shots", type=positive_int, default=16, help="crops: the most boxes of a class that are fitted on")
    add("--name", help="its row in tables, shared with its other seeds (default: made of its flags)")
    add("--seed", type=natural_int, default=1, help="of everything random")

    add = parser.add_argument_group("detector").add_argument
    add("--trunk", default="resnet50.a1_in1k", help="a timm model, such as regnetx_040.pycls_in1k")
    add("--trunk-weights", default="hub", metavar="FILE", help="its ImageNet weights: hub, none or a file")
    add("--start", type=Path, metavar="RUN", help="begin with this finished detector's weights, as a shared phase I")
    add("--size", type=positive_int, default=800, help="short side in testing; training draws from 60%% of it up")
    add("--fpn-width", type=positive_int, default=256, help="channels of the feature pyramid")
    add("--head-width", type=positive_int, default=1024, help="width of a region's feature")
    add("--proposals", type=positive_int, default=1000, help="kept for each photo")
    add("--rois", type=positive_int, default=512, help="proposals of a photo that are trained on")

    add = parser.add_argument_group("phases and virtual outliers").add_argument
    add("--detector-steps", type=natural_int, help="least length of phase I (default: up to 2/3 of --steps, with II)")
    add("--prompt-steps", type=positive_int, default=2000, help="length of phase II; phase III takes the rest")
    add("--queue", type=positive_int, default=1000, help="regions kept of each class")
    add("--prompt-queue", type=positive_int, default=500, help="prompts kept of each class")
    add("--draws", type=positive_int, default=10_000, help="draws from a class's Gaussian ...")
    add("--outliers", type=positive_int, default=1, help="... and how many of lowest density are kept")
    add("--ridge", type=positive_float, default=1e-4, help="beta: added to the covariance's diagonal")
    add("--noise-weight", type=weight, default=1.0, help="alpha: scale of the learnable noise")

    add = parser.add_argument_group("prompts and losses").add_argument
    add("--sentences", type=Path, metavar="FILE", help="descriptions to start from, one a line (default: ours)")
    add("--location", choices=["implicit", "explicit"], default="implicit", help="the variants of Table S3")
    add("--temperature", type=positive_float, default=0.07, help="exp(omega), of the similarity")
    add("--align-weight", type=weight, default=0.2, help="gamma 1: weight of the ID alignment")
    add("--align-ratio", type=positive_float, default=2.0, help="gamma 1 over gamma 2, that of the OOD alignment")
    add("--location-weight", type=weight, default=0.1, help="gamma 3: weight of the coordinate loss")
    add("--decision-weight", type=weight, default=0.1, help="weight of the loss of real against virtual regions")

    add = parser.add_argument_group("AdamW, with the rate cut tenfold after 2/3 and 8/9 of the steps").add_argument
    add("--steps", type=positive_int, default=18_000, help="in all")
    add("--batch-size", type=positive_int, default=16, help="photos in a step, over all processes")
    add("--micro-batch", type=positive_int, default=2, help="photos in memory at once: 1.3 GB each at --size 800")
    add("--lr", type=positive_float, default=2e-4, help="after the warm-up")
    add("--warmup-steps", type=positive_int, default=100, help="over which the rate rises")
    add("--weight-decay", type=weight, default=0.05, help="W of Eq. 1")
    add("--max-norm", type=positive_float, default=10.0, help="the gradient is clipped to this")
    add("--save-every", type=positive_int, default=200, help="steps between log lines and checkpoints")
    cli.add_model_flags(parser)
    return parser


def detector_steps(args: argparse.Namespace) -> int:
    """By default phase III begins at the first cut of the rate, as in VOS, so phase II has the full rate."""
    if args.detector_steps is not None:
        return args.detector_steps
    return max(0, 2 * args.steps // 3 - args.prompt_steps * (args.method == "aplgos"))


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser()
    args = parser.parse_args(argv)
    if args.method == "crops":
        return args
    if args.method != "plain" and args.steps <= detector_steps(args) + args.prompt_steps * (args.method == "aplgos"):
        parser.error("--steps leaves no room for phase III: raise it, or lower --detector-steps and --prompt-steps")
    if args.method == "aplgos" and args.prompt_queue > args.prompt_steps:
        parser.error("--prompt-queue must be at most --prompt-steps, as a step adds one prompt to it")
    if args.outliers > args.draws:
        parser.error("--outliers must be at most --draws")
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

import os
import random
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

import train_apt
from apt_ood import files, processes, runs
from apt_ood.clip.backbone import load_backbone
from apt_ood.clip.layers import under
from apt_ood.data import photos
from apt_ood.data.lists import read_entries
from apt_ood.objects import crops
from apt_ood.objects.aplgos import Objective, OodDetector, Training, from_flags, new_detector
from apt_ood.objects.finding import read_run
from apt_ood.objects.region_prompts import SENTENCES, RegionPrompts
from apt_ood.objects.sets.reading import check_one_claim_each, read_set
from apt_ood.objects.sets.scenes import Scene, label_scenes, training_example
from apt_ood.processes import pick_device
from datasets import shuffled

NOT_SETTINGS = (
    "output",
    "save_every",
    "micro_batch",
    "shots",
    "train",
    "classes",
    "sentences",
    "start",
    *cli.MODEL_FLAGS,
)

Example = tuple[Tensor, dict[str, Tensor]]  # a photo, and its boxes and labels


def default_flags() -> dict[str, Any]:
    return runs.plain_flags(vars(new_parser().parse_args(["--train=.", "--output=."])), NOT_SETTINGS)


def learning_rate(args: argparse.Namespace, step: int) -> float:
    cuts = (3 * step >= 2 * args.steps) + (9 * step >= 8 * args.steps)
    return args.lr * min(1, (step + 1) / args.warmup_steps) * 0.1**cuts


def batches(args: argparse.Namespace, scenes: list[Scene], steps: range) -> Iterator[list[Example]]:
    """This process's share of each step's photos, decoded a step ahead."""

    def load(draw: int) -> Example:
        lap, at = divmod(draw, len(scenes))
        scene = scenes[shuffled(len(scenes), f"scenes {args.seed} {lap}")[at]]
        return training_example(scene, flip=random.Random(f"{args.seed} {draw}").random() < 0.5)

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as readers:
        size = args.batch_size
        started = (readers.map(load, processes.my_share(range(step * size, (step + 1) * size))) for step in steps)
        for current, _ in pairwise(chain(started, [iter(())])):
            yield list(current)


def micro_batches(examples: list[Example], size: int) -> list[list[Example]]:
    """Photos of like aspect go together, as they are padded to one shape."""
    ordered = sorted(examples, key=lambda example: example[0].shape[2] / example[0].shape[1])
    return [ordered[start : start + size] for start in range(0, len(ordered), size)]


def realign(first: int, optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> None:
    """0.1 froze other layers at the start of the trunk, whose parameters begin at `first`."""
    own, group = optimizer.param_groups[0]["params"], dict(stored["param_groups"][0])
    surplus = len(group["params"]) - len(own)
    kept = {at: each for at, each in stored["state"].items() if not first <= at < first + surplus}
    stored["state"] = {at - surplus * (at >= first): each for at, each in kept.items()}
    stored["param_groups"] = [group | {"params": list(range(len(own)))}]


def train(args: argparse.Namespace, objective: Objective, scenes: list[Scene], device: torch.device) -> None:
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    # Not VOS's SGD: timm's A1 weights are so large that it hardly moves them, and it collapses with small batches.
    optimizer = torch.optim.AdamW(parameters, args.lr, weight_decay=args.weight_decay, fused=True)
    names = [name for name, parameter in objective.named_parameters() if parameter.requires_grad]
    optimizer.register_load_state_dict_pre_hook(partial(realign, [".backbone." in name for name in names].index(True)))
    if log := runs.resume(args.output, objective=objective, optimizer=optimizer):
        print(f"Resuming after step {log[-1]['step']}.")

    steps = range(log[-1]["step"] if log else 0, args.steps)
    recent: dict[str, list[float]] = {}
    objective.train()
    with processes.progress(initial=steps.start, total=steps.stop, unit="step") as bar:
        for step, examples in zip(steps, batches(args, scenes, steps), strict=True):
            torch.manual_seed(hash((args.seed, step, processes.rank())))  # so that resuming needs no random state
            optimizer.param_groups[0]["lr"] = learning_rate(args, step)
            objective.advance(step)
            optimizer.zero_grad()
            sums: dict[str, Tensor] = {}
            for part in micro_batches(examples, args.micro_batch):
                targets = [{name: values.to(device) for name, values in target.items()} for _, target in part]
                terms = objective([photo.to(device) for photo, _ in part], targets)
                (torch.stack(list(terms.values())).sum() * len(part) / args.batch_size).backward()
                sums = {name: sums.get(name, 0) + each.detach() * len(part) for name, each in terms.items()}
            objective.end_step()
            processes.add_gradients(parameters)
            if not torch.nn.utils.clip_grad_norm_(parameters, args.max_norm).isfinite():
                raise InputError(f"the loss is not finite at step {step + 1}. Try a lower --lr, with another --output.")
            optimizer.step()

            for name, value in sums.items():
                recent.setdefault(name, []).append(value.item() / len(examples))
            if (step + 1) % args.save_every == 0 or step + 1 == args.steps:
                means = {name: sum(values) / len(values) for name, values in recent.items()}
                log.append({"step": step + 1, "phase": int(objective.phase), **means})
                runs.save_progress(args.output, log, objective=objective, optimizer=optimizer)
                recent = {}
            bar.set_postfix(phase=int(objective.phase), cls=f"{terms['cls'].item():.3f}", refresh=False)
            bar.update()
    torch.manual_seed(args.seed)
    objective.finish()


def read_data(args: argparse.Namespace) -> tuple[list[Scene], list[str]]:
    sets = [read_set(paths, "train") for paths in args.train]
    scenes = [scene for each in sets for scene in each.scenes]
    check_one_claim_each(scenes)
    listed = read_entries(args.classes) if args.classes else chain(*(each.classes for each in sets))
    classes = list(dict.fromkeys(listed))
    label_scenes(scenes, classes)
    counts = Counter(label for one in scenes for label, crowd in zip(one.labels, one.crowds, strict=True) if not crowd)
    if absent := [name for label, name in enumerate(classes) if not counts[label]]:
        raise InputError(f"--train has no box of {first_few(absent)}. List the other classes with --classes.")
    if not classes:
        raise InputError("--train has no classes. Give annotations with boxes.")
    # Each time a box is seen, it gives about one region or more.
    laps = (args.steps - 1 - args.prompt_steps * (args.method == "aplgos")) * args.batch_size / len(scenes)
    rarest, boxes = counts.most_common()[-1]
    if args.method in ("aplgos", "vos") and boxes * laps < args.queue:
        raise InputError(
            f"--queue {args.queue} may not fill in time for phase III, as the boxes of {classes[rarest]} are seen "
            f"only {int(boxes * laps)} times. Lower it to that, or raise --steps."
        )
    return scenes, classes


def fit_on_crops(args: argparse.Namespace, scenes: list[Scene], classes: list[str]) -> None:
    """Boxes become photos, and train_apt.py does the rest. Its score needs no tuned prompt, so one epoch will do."""
    is_free = not any(args.output.glob("[!.]*")) or (args.output / "photos" / files.LEDGER).exists()
    if not processes.gather(is_free)[0]:
        raise InputError(f"--output {args.output} holds other files. Choose a new or empty folder.")
    drawn = [crops.draw_boxes(scenes, label, args.shots, args.seed) for label in range(len(classes))]
    for view in crops.VIEWS:
        flags: dict[str, Any] = processes.on_first(
            partial(crops.write_crops, args.output / "photos", view, drawn, classes)
        )
        flags |= {"output": args.output / view, "seed": args.seed, **cli.model_options(args)}
        train_apt.train_run(**flags, method="coop", epochs=1)
    digests = sorted({photos.file_digest(path) for path, _ in chain(*drawn)})
    run, annotations = runs.read_run(args.output / "close"), runs.digest([(each.boxes, each.names) for each in scenes])
    own = {"method": "crops", "name": args.name, "seed": args.seed, "shots": args.shots}  # what tells runs apart
    own |= {"train": annotations[: runs.SHORT], "backbone": run.backbone, "second_encoder": run.second_encoder}
    record = {"format": crops.FORMAT, "flags": own, "train_digests": digests}
    processes.on_first(lambda: files.write_json(args.output / runs.CROPS, record))


def start_from(run: Path, detector: OodDetector, flags: dict[str, Any], classes: list[str]) -> None:
    earlier = read_run(run)
    if changed := [name for name in ("trunk", "fpn_width", "head_width") if earlier["flags"][name] != flags[name]]:
        raise InputError(f"--start {run} has another --{changed[0].replace('_', '-')}: {earlier['flags'][changed[0]]}.")
    if earlier["classes"] != classes:
        raise InputError(f"--start {run} has other classes, or another order: {first_few(earlier['classes'])}.")
    detector.boxes.load_state_dict(under("boxes.", earlier["state"]))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    processes.start()
    if args.batch_size < processes.count():
        raise InputError(f"--batch-size must be at least the number of processes, {processes.count()}.")
    files.keep_apart([args.output, args.cache], [*chain(*args.train), args.start])
    scenes, classes = read_data(args)
    if args.method == "crops":
        return fit_on_crops(args, scenes, classes)
    if any(getattr(args, name) for name in ("second_encoder", "precision", "cache")):
        raise InputError("--second-encoder, --precision and --cache are for --method crops alone. Leave them out.")
    started = processes.on_first(lambda: runs.started_settings(args.output))
    if started and args.detector_steps is None:  # a run keeps its own: 0.1 had another default
        args.detector_steps = started["flags"].get("detector_steps")
    args.detector_steps = detector_steps(args)
    model = {"backbone": args.backbone} | runs.backbone_of(args.output, args.backbone, args.activation)
    sentences = read_entries(args.sentences) if args.sentences else list(SENTENCES)
    if not sentences:
        raise InputError(f"--sentences {args.sentences} is empty. Give one description a line.")

    device = pick_device(args.device)
    clip = load_backbone(device=args.device, precision="float32", **model) if args.method == "aplgos" else None
    torch.manual_seed(args.seed)
    flags, text_width = runs.plain_flags(vars(args), NOT_SETTINGS), clip.text.width if clip else 0
    detector = new_detector(flags, len(classes), text_width, "none" if args.start else args.trunk_weights)
    if args.start:
        start_from(args.start, detector, flags, classes)
    explicit = args.location == "explicit"
    prompts = RegionPrompts(clip.text, classes, sentences, args.head_width, explicit) if clip else None
    objective = Objective(from_flags(Training, flags), detector, prompts).to(device)

    identity = {"flags": flags, "classes": classes, "sentences": sentences, "backbone_weights": clip and clip.digest}
    identity["annotations"] = runs.digest([(os.path.getsize(each.path), each.boxes, each.labels) for each in scenes])
    identity["photos"] = runs.digest(digests := [photos.file_digest(scene.path) for scene in scenes])
    identity["start"] = args.start and photos.file_digest(str(args.start / runs.DETECTOR))
    defaults = default_flags()
    is_file = args.trunk_weights not in ("hub", "none")  # which counts by what it holds
    identity["trunk_weights"] = photos.file_digest(args.trunk_weights) if is_file else args.trunk_weights
    if is_file:
        del defaults["trunk_weights"]
    origin = {"train": runs.digest({**identity, "flags": None})[: runs.SHORT]}
    origin["code"] = runs.code_digest(Path(__file__), "objects/**/*.py")
    identity |= {"code": origin["code"], "activation": clip and clip.activation, "backbone": clip.name if clip else ""}
    lists = {"train_photos.txt": [os.path.abspath(scene.path) for scene in scenes]}
    with runs.claim(args.output, identity, defaults, lists) as is_open:
        if not is_open:
            return
        print(f"{args.output}: {len(classes)} classes, {len(scenes)} photos, on {device}")
        train(args, objective, scenes, device)
        if args.method != "plain" and objective.phase < 3:
            rarest = classes[int(objective.region_queues.seen.argmin())]
            raise InputError(
                f"phase III never began, as the queue of {rarest} filled too slowly. "
                "Lower --queue or raise --steps, with another --output."
            )
        state = {name: tensor.cpu() for name, tensor in detector.state_dict().items()}
        contents = {"flags": flags, "origin": origin, "classes": classes, "text_width": text_width, "state": state}
        runs.finish(args.output / runs.DETECTOR, contents | {"train_digests": digests})
    print(f"Wrote {args.output / runs.DETECTOR}.")


if __name__ == "__main__":
    cli.run(main)
