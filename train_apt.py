"""Stage 2: tune the prompt, with the paper's defaults, and fit our own scores. APT is on when --aux is given.

    python train_apt.py --train data/train --aux aux.txt --shots 16 --output output/apt
    python train_apt.py --train data/train --method locoop --seed 2 --cache output/cache --output output/locoop

The same command resumes a run that was stopped, and skips one that finished.
"""

import argparse
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from apt_ood import cli
from apt_ood.cli import fraction, natural_int, positive_float, positive_int, weight
from apt_ood.errors import InputError, warn


def new_parser() -> argparse.ArgumentParser:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument_group("data").add_argument
    add("--train", type=Path, required=True, metavar="DIR", help="a folder of class folders, or a list of photos")
    add("--output", type=Path, required=True, metavar="RUN", help="the run's folder")
    add("--name", help="its row in tables, shared with its other seeds (default: made of its flags)")
    add("--aux", type=Path, metavar="DIR_OR_LIST", help="auxiliary outliers: photos of none of the classes")
    add("--classnames", type=Path, metavar="FILE", help="lines of a class folder and its name")
    add("--shots", type=positive_int, help="photos drawn from each class (default: all)")
    add("--seed", type=natural_int, default=1, help="of the draw, the initial context, the batches and the pairs")
    add("--views", type=positive_int, help="crops of a photo to cycle through, for --cache (default: always new)")
    add("--prompt-only", action="store_true", help="for sweeps: fit neither the open-set detector nor the words")
    add("--exclude-words", type=Path, metavar="FILE", help="words or wnids to leave out of the general words")

    add = parser.add_argument_group("prompt").add_argument
    add("--n-ctx", type=positive_int, help="context tokens, drawn at random (default: 16; GalLoP: 'a photo of a')")
    add("--ctx-init", metavar="WORDS", help="start the context from these words, and take their length")
    add("--class-specific", action="store_true", help="one context for each class")
    add("--class-position", choices=["end", "middle", "front"], default="end", help="of the class name in the context")
    add("--class-chunk", type=positive_int, help="classes in memory at once (default: 1000; 350 in float32)")

    add = parser.add_argument_group("loss on ID photos").add_argument
    add("--method", default="sct", help="L_ID of Eq. 9: sct, locoop, coop, idlike, gallop, lsn, or yours in methods.py")
    add("--top-k", type=positive_int, help="background has the true class outside its top K (default: 20%% of classes)")
    add("--ood-weight", type=weight, help="lambda of Eq. 2 and 3 (default: 0.25; 0.3 for IDLike's outlier term)")
    add("--crops", type=positive_int, default=256, help="IDLike: crops of a photo in a step")
    add("--kept-crops", type=positive_int, help="IDLike: crops kept as ID, and as outliers (default: an eighth)")
    add("--ood-prompts", type=positive_int, default=100, help="IDLike: learned OOD prompts")
    add("--diversity-weight", type=weight, help="of the term that spreads prompts out (IDLike 0.2; LSN 1)")

    add = parser.add_argument_group("loss on auxiliary photos").add_argument
    add("--aux-loss", default="apt", help="apt (Eq. 8), foreground, oe, energy, or yours in methods.py")
    add("--epsilon", type=fraction, default=0.4, help="share of regions that are foreground, Eq. 6")
    add("--alpha", type=weight, default=0.6, help="weight of the background term, Eq. 8")
    add("--beta", type=weight, default=0.2, help="weight of the pair term, Eq. 8")
    add("--oe-weight", type=weight, default=0.5, help="OE: weight")
    add("--energy-weight", type=weight, default=0.1, help="EnergyOE: weight")
    add("--id-margin", type=float, default=-31.0, help="EnergyOE: ID energies are pushed below this")
    add("--aux-margin", type=float, default=-27.0, help="EnergyOE: auxiliary energies are pushed above this")

    add = parser.add_argument_group(
        "optimiser (the paper's defaults; docs/method.md has the other methods')"
    ).add_argument
    add("--epochs", type=positive_int, help="(default: 25)")
    add("--batch-size", type=positive_int, help="ID photos in a step (default: 32)")
    add("--aux-batch-size", type=positive_int, help="auxiliary photos in a step (default: 64)")
    add("--lr", type=positive_float, help="(default: 0.002)")
    add("--negative-lr", type=positive_float, default=0.002, help="LSN: of its negative prompts")
    add("--weight-decay", type=weight, help="(default: 0.0005)")
    add("--momentum", type=fraction, default=0.9, help="of SGD")
    add("--warmup-epochs", type=natural_int, help="epochs at --warmup-lr (default: 1)")
    add("--warmup-lr", type=weight, default=1e-5, help="rate during the warm-up")
    cli.add_model_flags(parser)
    return parser


if __name__ == "__main__":
    cli.before_imports(new_parser().parse_args)

import torch
from torch import Tensor

from apt_ood import files, processes, runs
from apt_ood.data.class_names import announce
from apt_ood.data.features import Batch, FeatureSource, open_features
from apt_ood.scoring.fitting import fit_detectors
from apt_ood.scoring.open_set import encode_names
from apt_ood.scoring.vocabulary import read_words
from datasets import Schedule, read_training_data
from methods import AUX_LOSSES, METHODS, IdBatch, paper_defaults, step_losses
from prompt_learner import PromptLearner

MACHINE_FLAGS = ("output", "class_chunk", *cli.MODEL_FLAGS)  # a run stays the same wherever it lies and runs
PATH_FLAGS = ("train", "aux", "classnames", "exclude_words")  # compared by what they hold
PROMPT_FLAGS = ("n_ctx", "ctx_init", "class_specific", "class_position")
# The code that a run's digest covers.
SCRIPTS = [Path(__file__).with_stem(name) for name in ("train_apt", "methods", "losses", "prompt_learner", "datasets")]
LIBRARY = ("clip/*.py", "data/photos.py", "scoring/prompt.py", "scoring/negative_words.py", "scoring/open_set.py")


def parse_flags(typed: Sequence[str] = ()) -> dict[str, Any]:
    """Every flag by name, given those that a user typed besides --train and --output."""
    return vars(new_parser().parse_args(["--train=.", "--output=.", *typed]))


def settings(**flags: Any) -> argparse.Namespace:
    """These flags, and the defaults of the parser and the method for the rest."""
    args = argparse.Namespace(**parse_flags() | flags)
    if unknown := flags.keys() - parse_flags().keys():
        raise TypeError(f"train_apt.py has no flag {unknown}")
    for flag, name, known in [("--method", args.method, [*METHODS]), ("--aux-loss", args.aux_loss, [*AUX_LOSSES])]:
        if name not in known:
            raise InputError(f"{flag} {name} is not one of those in methods.py: {', '.join(known)}.")
    defaults = paper_defaults(args) | METHODS[args.method].defaults(args)
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})
    return args


def turns_of(args: argparse.Namespace) -> list[list[int]]:
    """For each epoch, its passes over the photos, as indices into the method's turns."""
    turns = METHODS[args.method].turns
    return [[at for at, turn in enumerate(turns) if epoch < turn.epochs(args)] for epoch in range(args.epochs)]


def tune(
    args: argparse.Namespace, learner: PromptLearner, source: FeatureSource, schedule: Schedule, targets: Tensor
) -> None:
    method, device, scale = METHODS[args.method], source.backbone.device, source.backbone.logit_scale
    optimizers = [turn.optimizer(args, learner.parameters()) for turn in method.turns]
    generator = torch.Generator(device)
    state: dict[str, runs.Stateful] = {f"optimizer{at or ''}": each for at, each in enumerate(optimizers)}
    if log := runs.resume(args.output, prompt=learner, **state):
        print(f"Resuming after epoch {len(log)}.")

    turns, per_pass = turns_of(args), schedule.steps_per_pass
    passes = list(chain(*turns))
    steps = range(sum(map(len, turns[: len(log)])) * per_pass, len(passes) * per_pass)
    if schedule.crops:
        id_batches = source.shared_stream(map(schedule.id_requests, steps), method.regions)
    else:  # they never change, so they are encoded once even without a cache
        centres = source.descriptors(schedule.id_paths, describe=False)["clip"][:, None]
        id_batches = (Batch(centres[schedule.id_indices(step)], [], {}) for step in steps)
    aux_requests = ([] if passes[step // per_pass] else schedule.aux_requests(step) for step in steps)
    aux_batches = source.shared_stream(aux_requests, AUX_LOSSES[args.aux_loss].regions)
    batches = zip(steps, id_batches, aux_batches, strict=True)
    skipped: set[str] = set()

    with processes.progress(initial=steps.start, total=steps.stop, unit="step") as bar:
        for epoch in range(len(log), args.epochs):
            rates = {turn: method.turns[turn].learning_rate(args, epoch) for turn in turns[epoch]}
            logged: dict[str, list[Tensor]] = defaultdict(list)
            started, unreadable = time.perf_counter(), 0
            for step, id_batch, aux_batch in islice(batches, len(rates) * per_pass):
                optimizer = optimizers[turn := passes[step // per_pass]]
                optimizer.param_groups[0]["lr"] = rates[turn]
                learner.set_turn(turn)
                generator.manual_seed(hash((args.seed, step)))
                prompt, labels = learner.encode(scale), targets[schedule.id_indices(step)].to(device, non_blocking=True)
                batch = IdBatch(prompt, learner.zero_shot, prompt.features(id_batch.complete()), labels, generator)
                terms, accuracy = step_losses(args, batch, prompt.features(aux_batch), turn)
                loss = torch.stack(list(terms.values())).sum()
                optimizer.zero_grad()
                loss.backward()
                processes.take_first_gradients(learner)
                optimizer.step()

                for name, value in {"loss": loss, **terms, "accuracy": 100 * accuracy}.items():
                    logged[name].append(value.detach())
                unreadable += len(aux_batch.errors)
                for path in aux_batch.errors.keys() - skipped:
                    warn(f"auxiliary photo skipped: {aux_batch.errors[path]}.")
                    skipped.add(path)
                bar.update()

            means = {name: torch.stack(each).mean().item() for name, each in logged.items()}  # waits for the GPU
            if not (math.isfinite(means["loss"]) and all(each.isfinite().all() for each in learner.parameters())):
                remedy = "Try a lower --lr or --precision float32, with another --output."
                raise InputError(f"the loss is not finite in epoch {epoch + 1}. {remedy}")
            seconds, rate = round(time.perf_counter() - started, 2), rates[turns[epoch][0]]
            log.append({"epoch": epoch + 1, "lr": rate, **means, "aux_skipped": unreadable, "seconds": seconds})
            runs.save_progress(args.output, log, prompt=learner, **state)
            bar.set_postfix(epoch=epoch + 1, loss=f"{means['loss']:.3f}", accuracy=f"{means['accuracy']:.0f}")
    next(batches, None)  # lets the streams finish writing to the cache
    if skipped:
        warn(f"{len(skipped)} of {len(schedule.aux_paths)} auxiliary photos could not be read, and were skipped.")


def train_run(**flags: Any) -> None:
    """The whole stage, with the flags as named arguments: train_run(train=Path(...), output=Path(...), shots=4)."""
    args = settings(**flags)
    method = METHODS[args.method]
    files.keep_apart([args.output, args.cache], [getattr(args, name) for name in PATH_FLAGS])
    stored_backbone = runs.backbone_of(args.output, args.backbone, args.activation)
    data = read_training_data(args.train, args.aux, args.classnames, args.shots, args.seed)
    excluded_words = read_words(args.exclude_words) if args.exclude_words else set()
    n_classes = len(data.classes)
    args.top_k = args.top_k or max(1, round(0.2 * n_classes))
    if args.top_k >= n_classes:
        raise InputError(f"--top-k {args.top_k} must be below the {n_classes} classes, or nothing is background.")
    sizes = args.batch_size, args.aux_batch_size, method.crops(args)
    schedule = Schedule(data.paths, data.aux_paths, *sizes, args.views, args.seed, method.partial_batch)

    source = open_features(**cli.model_options(args) | stored_backbone, patches=method.patches)
    backbone = source.backbone
    options = {name: getattr(args, name) for name in PROMPT_FLAGS} | method.prompt_options(args, backbone)
    learner = method.prompt(backbone.text, data.names, **options, class_chunk=args.class_chunk, seed=args.seed)

    flags, code = runs.plain_flags(vars(args), MACHINE_FLAGS), runs.code_digest(*SCRIPTS, *LIBRARY)
    identity: dict[str, Any] = {"flags": flags, "code": code, "precision": backbone.precision.name}
    identity |= {"backbone": backbone.name, "backbone_weights": backbone.digest, "activation": backbone.activation}
    identity["excluded_words"] = sorted(excluded_words)
    identity |= data.identity(schedule.aux_drawn(passes=sum(map(len, turns_of(args)))))
    identity["second_encoder"] = not args.prompt_only and source.second_name != "none"
    defaults = runs.plain_flags(vars(settings(method=args.method)), MACHINE_FLAGS + PATH_FLAGS)
    with runs.claim(args.output, identity, defaults, data.photo_lists()) as is_open:
        if not is_open:
            return
        counts = f"{n_classes} classes, {len(data.paths)} ID and {len(data.aux_paths)} auxiliary photos"
        print(f"{args.output}: {counts}, on {backbone.device} in {backbone.precision.name}")
        announce(data.names)
        names: dict[str, Any] = {} if args.prompt_only else encode_names(source, data.names)  # downloads, so not last
        tune(args, learner, source, schedule, data.targets)

        prompt = learner.requires_grad_(False).encode(backbone.logit_scale)
        fitted = names and fit_detectors(source, data.paths, data.targets, names, data.aux_paths, excluded_words)
        run = runs.Run(
            backbone=backbone.name,
            backbone_digest=backbone.digest,
            activation=backbone.activation,
            precision=backbone.precision.name,
            labels=list(data.classes),
            class_names=data.names,
            prompt_state={name: vectors.cpu() for name, vectors in learner.state_dict().items()},
            text_features=prompt.rows.cpu(),
            rows_per_class=prompt.rows_per_class,
            prompt_kind=type(prompt).__name__,
            patch_map=None if prompt.patch_map is None else prompt.patch_map.cpu(),
            flags=flags,
            origin=data.origin | {"code": code},
            train_digests=data.digests,
            **fitted,
        )
        runs.finish(args.output / runs.PROMPT, vars(run))
    print(f"Wrote {args.output / runs.PROMPT}; {sum(processes.gather(source.encoded))} views were encoded.")


def main(argv: Sequence[str] | None = None) -> None:
    processes.start()
    train_run(**vars(new_parser().parse_args(argv)))


if __name__ == "__main__":
    cli.run(main)
