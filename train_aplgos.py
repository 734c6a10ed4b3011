"""Train an OOD object detector: APLGOS, VOS or plain Faster R-CNN. The sizes and steps are VOS's for PASCAL VOC.

    python train_aplgos.py --train VOC2007/ImageSets/Main/trainval.txt --train VOC2012 --output output/aplgos
    python train_aplgos.py --train train.json images --method vos --output output/vos

The same command resumes a run that was stopped, and skips one that finished.
"""

import argparse
from collections.abc import Sequence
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
    add("--classes", type=Path, metavar="FILE", help="one name a line (default: the JSON's, or VOC's twenty)")
    add("--output", type=Path, required=True, metavar="RUN", help="the run's folder")
    add("--method", choices=["aplgos", "vos", "plain"], default="aplgos", help="plain scores with the energy")
    add("--name", help="its row in tables, shared with its other seeds (default: made of its flags)")
    add("--seed", type=natural_int, default=1, help="of everything random")

    add = parser.add_argument_group("detector").add_argument
    add("--trunk", default="resnet50.a1_in1k", help="a timm model, such as regnetx_040.pycls_in1k")
    add("--trunk-weights", default="hub", metavar="FILE", help="its ImageNet weights: hub, none or a file")
    add("--size", type=positive_int, default=800, help="short side in testing; training draws from 60%% of it up")
    add("--fpn-width", type=positive_int, default=256, help="channels of the feature pyramid")
    add("--head-width", type=positive_int, default=1024, help="width of a region's feature")
    add("--proposals", type=positive_int, default=1000, help="kept for each photo")
    add("--rois", type=positive_int, default=512, help="proposals of a photo that are trained on")

    add = parser.add_argument_group("phases and virtual outliers").add_argument
    add("--detector-steps", type=natural_int, default=12_000, help="least length of phase I")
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
    add("--lr", type=positive_float, default=2e-4, help="after the warm-up")
    add("--warmup-steps", type=positive_int, default=100, help="over which the rate rises")
    add("--weight-decay", type=weight, default=0.05, help="W of Eq. 1")
    add("--max-norm", type=positive_float, default=10.0, help="the gradient is clipped to this")
    add("--save-every", type=positive_int, default=200, help="steps between log lines and checkpoints")
    add("--backbone", help="the CLIP whose text encoder is used: a name or a file (default: ViT-B/16)")
    add("--activation", choices=cli.ACTIVATIONS, help=cli.ACTIVATION_HELP)
    add("--device", help="cpu, cuda or cuda:N (default: cuda where present)")
    return parser


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = new_parser()
    args = parser.parse_args(argv)
    before_phase_3 = {"plain": 0, "vos": args.detector_steps, "aplgos": args.detector_steps + args.prompt_steps}
    if args.steps <= before_phase_3[args.method]:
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

from apt_ood import files, processes, runs
from apt_ood.clip.backbone import load_backbone
from apt_ood.data import photos
from apt_ood.data.lists import read_entries
from apt_ood.objects.annotations import Scene, label_scenes, read_scenes, training_example
from apt_ood.objects.aplgos import Objective, Training, from_flags, new_detector
from apt_ood.objects.region_prompts import SENTENCES, RegionPrompts
from apt_ood.processes import pick_device
from datasets import shuffled

NOT_SETTINGS = ("output", "device", "save_every", "train", "classes", "sentences", "backbone", "activation")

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


def train(args: argparse.Namespace, objective: Objective, scenes: list[Scene], device: torch.device) -> None:
    parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    # Not VOS's SGD: timm's A1 weights are so large that it hardly moves them, and it collapses with small batches.
    optimizer = torch.optim.AdamW(parameters, args.lr, weight_decay=args.weight_decay, fused=True)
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
            targets = [{name: values.to(device) for name, values in target.items()} for _, target in examples]
            terms = objective([photo.to(device) for photo, _ in examples], targets)
            optimizer.zero_grad()
            (torch.stack(list(terms.values())).sum() * len(examples) / args.batch_size).backward()
            processes.add_gradients(parameters)
            if not torch.nn.utils.clip_grad_norm_(parameters, args.max_norm).isfinite():
                raise InputError(f"the loss is not finite at step {step + 1}. Try a lower --lr, with another --output.")
            optimizer.step()

            for name, value in terms.items():
                recent.setdefault(name, []).append(value.item())
            if (step + 1) % args.save_every == 0 or step + 1 == args.steps:
                means = {name: sum(values) / len(values) for name, values in recent.items()}
                log.append({"step": step + 1, "phase": int(objective.phase), **means})
                runs.save_progress(args.output, log, objective=objective, optimizer=optimizer)
                recent = {}
            bar.set_postfix(phase=int(objective.phase), cls=f"{terms['cls'].item():.3f}", refresh=False)
            bar.update()


def read_data(args: argparse.Namespace) -> tuple[list[Scene], list[str]]:
    sets = [read_scenes(paths) for paths in args.train]
    scenes = [scene for members, _ in sets for scene in members]
    listed = read_entries(args.classes) if args.classes else chain(*(names for _, names in sets))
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
    if args.method != "plain" and boxes * laps < args.queue:
        raise InputError(
            f"--queue {args.queue} may not fill in time for phase III, as the boxes of {classes[rarest]} are seen "
            f"only {int(boxes * laps)} times. Lower it to that, or raise --steps."
        )
    return scenes, classes


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    processes.start()
    if args.batch_size < processes.count():
        raise InputError(f"--batch-size must be at least the number of processes, {processes.count()}.")
    files.keep_apart([args.output], chain(*args.train))
    stored_backbone = runs.backbone_of(args.output, args.backbone, args.activation)
    scenes, classes = read_data(args)
    sentences = read_entries(args.sentences) if args.sentences else list(SENTENCES)
    if not sentences:
        raise InputError(f"--sentences {args.sentences} is empty. Give one description a line.")

    device = pick_device(args.device)
    clip = load_backbone(args.backbone, args.device, "float32", **stored_backbone) if args.method == "aplgos" else None
    torch.manual_seed(args.seed)
    flags, text_width = runs.plain_flags(vars(args), NOT_SETTINGS), clip.text.width if clip else 0
    detector = new_detector(flags, len(classes), text_width, args.trunk_weights)
    explicit = args.location == "explicit"
    prompts = RegionPrompts(clip.text, classes, sentences, args.head_width, explicit) if clip else None
    objective = Objective(from_flags(Training, flags), detector, prompts).to(device)

    identity = {"flags": flags, "classes": classes, "sentences": sentences, "backbone_weights": clip and clip.digest}
    identity["annotations"] = runs.digest([(os.path.getsize(each.path), each.boxes, each.labels) for each in scenes])
    identity["photos"] = runs.digest([photos.file_digest(scene.path) for scene in scenes])
    defaults = default_flags()
    is_file = args.trunk_weights not in ("hub", "none")  # which counts by what it holds
    identity["trunk_weights"] = photos.file_digest(args.trunk_weights) if is_file else args.trunk_weights
    if is_file:
        del defaults["trunk_weights"]
    origin = {"train": runs.digest({**identity, "flags": None})[: runs.SHORT]}
    origin["code"] = runs.code_digest(Path(__file__), "objects/*.py")
    identity |= {"code": origin["code"], "activation": clip and clip.activation}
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
        runs.finish(args.output / runs.DETECTOR, contents)
    print(f"Wrote {args.output / runs.DETECTOR}.")


if __name__ == "__main__":
    cli.run(main)
