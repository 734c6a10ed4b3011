"""Stage 2: tune the prompt. APT is on when --aux is given. The defaults are the paper's.

    python train_apt.py --train data/train --aux aux.txt --shots 16 --output output/apt
    python train_apt.py --train data/train --method locoop --seed 2 --cache output/cache --output output/locoop

The same command resumes a run that was stopped, and skips one that finished.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import cli
from cli import InputError, fraction, natural_int, positive_float, positive_int, weight


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument_group("data").add_argument
    add("--train", type=Path, required=True, metavar="DIR", help="a folder of class folders, or a list of photos")
    add("--output", type=Path, required=True, metavar="RUN", help="the run's folder")
    add("--aux", type=Path, metavar="DIR_OR_LIST", help="auxiliary outliers: photos of none of the classes")
    add("--classnames", type=Path, metavar="FILE", help="lines of a class folder and its name")
    add("--shots", type=positive_int, help="photos drawn from each class (default: all)")
    add("--seed", type=natural_int, default=1, help="of the draw, the initial context, the batches and the pairs")
    add("--views", type=positive_int, help="crops of a photo to cycle through, for --cache (default: always new)")
    add("--exclude-words", type=Path, metavar="FILE", help="words or wnids to leave out of the negative-word score")

    add = parser.add_argument_group("prompt").add_argument
    add("--n-ctx", type=positive_int, default=16, help="context tokens")
    add("--ctx-init", default="", metavar="WORDS", help="start the context from these words, and take their length")
    add("--class-specific", action="store_true", help="one context for each class")
    add("--class-position", choices=["end", "middle", "front"], default="end", help="of the class name in the context")
    add("--class-chunk", type=positive_int, help="classes in memory at once (default: 350; 1000 on CUDA)")

    add = parser.add_argument_group("loss on ID photos").add_argument
    add("--method", choices=["sct", "locoop", "coop", "idlike"], default="sct", help="L_ID of Eq. 9")
    add("--top-k", type=positive_int, help="background has the true class outside its top K (default: 20%% of classes)")
    add("--ood-weight", type=weight, help="lambda of Eq. 2 and 3 (default: 0.25; 0.3 for IDLike's outlier term)")
    add("--crops", type=positive_int, default=256, help="IDLike: crops of a photo in a step")
    add("--kept-crops", type=positive_int, help="IDLike: crops kept as ID, and as outliers (default: an eighth)")
    add("--ood-prompts", type=positive_int, default=100, help="IDLike: learned OOD prompts")
    add("--diversity-weight", type=weight, default=0.2, help="IDLike: weight of the term that spreads them out")

    add = parser.add_argument_group("loss on auxiliary photos").add_argument
    add("--aux-loss", choices=["apt", "foreground", "oe", "energy"], default="apt", help="Eq. 8, or a baseline")
    add("--epsilon", type=fraction, default=0.4, help="share of regions that are foreground, Eq. 6")
    add("--alpha", type=weight, default=0.6, help="weight of the background term, Eq. 8")
    add("--beta", type=weight, default=0.2, help="weight of the pair term, Eq. 8")
    add("--oe-weight", type=weight, default=0.5, help="OE: weight")
    add("--energy-weight", type=weight, default=0.1, help="EnergyOE: weight")
    add("--id-margin", type=float, default=-31.0, help="EnergyOE: ID energies are pushed below this")
    add("--aux-margin", type=float, default=-27.0, help="EnergyOE: auxiliary energies are pushed above this")

    add = parser.add_argument_group("SGD with a cosine schedule; for IDLike, AdamW at a constant rate").add_argument
    add("--epochs", type=positive_int, help="(default: 25; IDLike 3)")
    add("--batch-size", type=positive_int, help="ID photos in a step (default: 32; IDLike 1)")
    add("--aux-batch-size", type=positive_int, help="auxiliary photos in a step (default: 64; IDLike 2 a kept ID crop)")
    add("--lr", type=positive_float, help="(default: 0.002; IDLike 0.005)")
    add("--weight-decay", type=weight, help="(default: 0.0005; IDLike 0.01)")
    add("--momentum", type=fraction, default=0.9, help="of SGD")
    add("--warmup-epochs", type=natural_int, default=1, help="epochs at --warmup-lr")
    add("--warmup-lr", type=weight, default=1e-5, help="rate during the warm-up")
    cli.add_model_flags(parser)
    args = parser.parse_args(argv)

    defaults = {"epochs": 25, "batch_size": 32, "lr": 0.002, "weight_decay": 5e-4, "ood_weight": 0.25}
    defaults["aux_batch_size"] = 64
    if args.method == "idlike":
        args.kept_crops = args.kept_crops or max(1, args.crops // 8)
        if 2 * args.kept_crops > args.crops:
            parser.error("--kept-crops must be at most half of --crops")
        defaults = {"epochs": 3, "batch_size": 1, "lr": 0.005, "weight_decay": 0.01, "ood_weight": 0.3}
        defaults["aux_batch_size"] = 2 * args.kept_crops * (args.batch_size or 1)
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})
    return args


if __name__ == "__main__":
    cli.before_imports(parse_args)

import math
import time
from collections import defaultdict
from itertools import islice

import torch
from torch import Tensor
from tqdm import tqdm

import losses
import negative_words
import processes
import runs
from backbone import load_backbone
from features import FeatureSource, progress_is_off
from prompt_learner import PromptLearner
from schedule import Schedule, learning_rate
from training_data import TrainingData, read_training_data
from vocabulary import general_words, read_words

MACHINE_FLAGS = ("output", "backbone", "device", "precision", "cache", "cache_gb", "class_chunk")
PATH_FLAGS = ("train", "aux", "classnames", "exclude_words")


def step_losses(
    args: argparse.Namespace,
    prompt: PromptLearner,
    scale: float,
    id_features: Tensor,  # [photos, 1 + regions, width]; for IDLike [photos * crops, 1, width]
    labels: Tensor,  # [photos]
    aux_features: Tensor,  # [auxiliary photos, 1 + regions, width]
    generator: torch.Generator,
) -> tuple[dict[str, Tensor], Tensor]:
    """The terms of Eq. 9 by name, to be added and logged, and the batch's accuracy."""
    text = prompt()  # [classes + OOD prompts, width]
    n_classes = prompt.n_classes
    classifier = scale * text[:n_classes].T
    terms = {}

    if args.method == "idlike":
        crops = id_features.view(len(labels), args.crops, -1)
        inliers, outliers = losses.split_crops(crops, prompt.zero_shot[labels], args.kept_crops)
        labels = labels.repeat_interleave(args.kept_crops)
        terms["id"] = losses.coop(scale * inliers @ text.T, labels)
        terms["outlier"] = args.ood_weight * losses.idlike_outlier(scale * outliers @ text.T, n_classes)
        terms["diversity"] = args.diversity_weight * losses.idlike_diversity(text[n_classes:])
        logits = inliers @ classifier
    elif args.method == "coop":
        logits = id_features[:, 0] @ classifier
        terms["id"] = losses.coop(logits, labels)
    else:
        logits, region_logits = id_features[:, 0] @ classifier, id_features[:, 1:] @ classifier
        id_loss = losses.sct if args.method == "sct" else losses.locoop
        terms["id"] = id_loss(logits, region_logits, labels, args.top_k, args.ood_weight)

    if len(aux_features):
        aux_logits = aux_features[:, 0] @ classifier
        aux_regions = aux_features[:, 1:] @ classifier
        if args.aux_loss == "apt":
            terms["aux"] = losses.apt(aux_logits, aux_regions, args.epsilon, args.alpha, args.beta, generator)
        elif args.aux_loss == "foreground":
            terms["aux"] = losses.direct_foreground(aux_logits, aux_regions, args.epsilon, args.alpha, args.beta)
        elif args.aux_loss == "oe":
            terms["aux"] = args.oe_weight * losses.outlier_exposure(aux_logits)
        elif args.aux_loss == "energy":
            terms["aux"] = args.energy_weight * losses.energy_exposure(
                logits, aux_logits, args.id_margin, args.aux_margin
            )

    return terms, (logits.argmax(dim=1) == labels).float().mean()


def new_optimizer(args: argparse.Namespace, prompt: PromptLearner) -> torch.optim.Optimizer:
    if args.method == "idlike":
        return torch.optim.AdamW(prompt.parameters(), args.lr, weight_decay=args.weight_decay)
    return torch.optim.SGD(prompt.parameters(), args.lr, momentum=args.momentum, weight_decay=args.weight_decay)


def train(args: argparse.Namespace, prompt: PromptLearner, source: FeatureSource, data: TrainingData) -> None:
    device, optimizer = source.backbone.device, new_optimizer(args, prompt)
    if log := runs.resume(args.output, prompt=prompt, optimizer=optimizer):
        print(f"Resuming after epoch {len(log)}.")

    schedule = Schedule(args, data.paths, data.aux_paths)
    per_epoch = schedule.steps_per_epoch
    steps = range(len(log) * per_epoch, args.epochs * per_epoch)
    id_batches = source.shared_stream(map(schedule.id_requests, steps), args.method in ("sct", "locoop"))
    aux_batches = source.shared_stream(map(schedule.aux_requests, steps), args.aux_loss in ("apt", "foreground"))
    batches = zip(steps, id_batches, aux_batches, strict=True)
    generator, scale = torch.Generator(device), source.backbone.logit_scale
    skipped: set[str] = set()

    with tqdm(initial=steps.start, total=steps.stop, unit="step", disable=progress_is_off()) as bar:
        for epoch in range(len(log), args.epochs):
            optimizer.param_groups[0]["lr"] = rate = learning_rate(args, epoch)
            sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
            started, unreadable = time.perf_counter(), 0
            for step, id_batch, aux_batch in islice(batches, per_epoch):
                labels = data.targets[schedule.id_indices(step)].to(device, non_blocking=True)
                generator.manual_seed(hash((args.seed, step)))
                features = id_batch.complete()
                terms, accuracy = step_losses(args, prompt, scale, features, labels, aux_batch.features, generator)
                loss = torch.stack(list(terms.values())).sum()
                optimizer.zero_grad()
                loss.backward()
                processes.share_gradients(prompt)
                optimizer.step()

                for name, value in {"loss": loss, **terms, "accuracy": 100 * accuracy}.items():
                    sums[name] += value.detach()
                unreadable += len(aux_batch.errors)
                for path in aux_batch.errors.keys() - skipped:
                    cli.warn(f"auxiliary photo skipped: {aux_batch.errors[path]}.")
                    skipped.add(path)
                bar.update()

            means = {name: value.item() / per_epoch for name, value in sums.items()}  # the epoch's one wait for the GPU
            if not (math.isfinite(means["loss"]) and all(vectors.isfinite().all() for vectors in prompt.parameters())):
                raise InputError(
                    f"the loss is not finite in epoch {epoch + 1}. "
                    "Try a lower --lr or --precision float32, with another --output."
                )
            seconds = round(time.perf_counter() - started, 2)
            log.append({"epoch": epoch + 1, "lr": rate, **means, "aux_skipped": unreadable, "seconds": seconds})
            runs.save_progress(args.output, log, prompt=prompt, optimizer=optimizer)
            bar.set_postfix(epoch=epoch + 1, loss=f"{means['loss']:.3f}", accuracy=f"{means['accuracy']:.0f}")
    next(batches, None)  # lets the streams finish writing to the cache
    if skipped:
        cli.warn(f"{len(skipped)} of {len(data.aux_paths)} auxiliary photos could not be read, and were skipped.")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    processes.start()
    data = read_training_data(args.train, args.aux, args.classnames, args.shots, args.seed)
    n_classes = len(data.classes)
    excluded_words = read_words(args.exclude_words) if args.exclude_words else set()
    args.top_k = args.top_k or max(1, round(0.2 * n_classes))
    if args.top_k >= n_classes:
        raise InputError(
            f"--top-k {args.top_k} must be below the number of classes, {n_classes}, or nothing is background."
        )

    backbone = load_backbone(args.backbone, args.device, args.precision)
    options = {name: getattr(args, name) for name in ("n_ctx", "ctx_init", "class_specific", "class_position")}
    options["ood_prompts"] = args.ood_prompts if args.method == "idlike" else 0
    prompt = PromptLearner(backbone.text, data.names, **options, class_chunk=args.class_chunk, seed=args.seed)

    # A run is the same if these are: where it is stored and what it runs on may change.
    flags = {name: value for name, value in vars(args).items() if name not in MACHINE_FLAGS}
    flags |= {name: str(flags[name].resolve()) for name in PATH_FLAGS if flags[name]}
    settings = {
        "flags": flags,
        "backbone_weights": backbone.digest,
        "excluded_words": sorted(excluded_words),
        **data.identity(),
    }
    if processes.on_first(lambda: runs.claim(args.output, settings, data.photo_lists())):
        print(f"{args.output} has already finished with these flags.")
        return

    sizes = f"{n_classes} classes, {len(data.paths)} ID and {len(data.aux_paths)} auxiliary photos"
    print(f"{args.output}: {sizes}, on {backbone.device}")
    source = FeatureSource(backbone, args.cache, args.cache_gb)
    train(args, prompt, source, data)

    shots = source.global_features(data.paths).split(data.targets.bincount().tolist())
    with torch.no_grad():
        run = runs.Run(
            backbone=backbone.name,
            backbone_digest=backbone.digest,
            labels=list(data.classes),
            class_names=data.names,
            prompt_options=options,
            prompt_state={name: vectors.cpu() for name, vectors in prompt.state_dict().items()},
            text_features=prompt().cpu(),
            flags=flags,
            train_digests=data.digests,
            negative_words=negative_words.fit(backbone, general_words(excluded_words), prompt.zero_shot, shots),
        )
    processes.on_first(lambda: runs.finish(args.output / runs.PROMPT, vars(run)))
    print(f"Wrote {args.output / runs.PROMPT}; {sum(processes.gather(source.encoded))} views were encoded.")


if __name__ == "__main__":
    cli.run(main)
