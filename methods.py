"""Each --method and --aux-loss of train_apt.py, whole: its losses, prompt, views, optimiser and defaults."""

import math
from argparse import Namespace
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import losses
import prompt_learner
from apt_ood.clip.backbone import Backbone
from apt_ood.errors import InputError
from apt_ood.scoring.prompt import GlobalAndLocal, PositiveAndNegative, Prompt
from prompt_learner import PromptLearner

Terms = dict[str, Tensor]  # of Eq. 9, by the names under which they are logged


@dataclass
class IdBatch:
    prompt: Prompt
    zero_shot: Tensor  # [classes, width]
    features: Tensor  # [photos * crops, 1 + regions, width], the global feature first
    labels: Tensor  # [photos]
    generator: torch.Generator


@dataclass
class AuxBatch:
    logits: Tensor  # [photos, classes]
    region_logits: Tensor  # [photos, regions, classes]
    id_logits: Tensor
    generator: torch.Generator


def paper_defaults(args: Namespace) -> dict[str, Any]:
    sizes = {"epochs": 25, "batch_size": 32, "aux_batch_size": 64}
    rates = {"lr": 0.002, "weight_decay": 5e-4, "warmup_epochs": 1}
    return sizes | rates | {"n_ctx": 16, "ctx_init": "", "ood_weight": 0.25, "diversity_weight": 0.2}


def sgd(args: Namespace, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, args.lr, momentum=args.momentum, weight_decay=args.weight_decay)


def cosine(rate: float, epoch: int, epochs: int) -> float:
    return rate * (1 + math.cos(math.pi * epoch / epochs)) / 2


def warm_up_and_cosine(args: Namespace, epoch: int) -> float:
    """As in Dassl, the cosine's period is all the epochs, not those after the warm-up."""
    if epoch < args.warmup_epochs:
        return args.warmup_lr
    return cosine(args.lr, epoch - args.warmup_epochs, args.epochs)


@dataclass
class Turn:
    """One pass over the photos in each epoch, with an optimiser of its own."""

    loss: Callable[[Namespace, IdBatch], tuple[Terms, Tensor]]  # L_ID, and the logits of the views that are ID
    optimizer: Callable[[Namespace, Iterable[Tensor]], torch.optim.Optimizer] = sgd
    learning_rate: Callable[[Namespace, int], float] = warm_up_and_cosine
    epochs: Callable[[Namespace], int] = lambda args: args.epochs  # after which it rests


@dataclass
class Method(Turn):
    """It is its own first turn, to which Eq. 9 adds the auxiliary loss."""

    further_turns: tuple[Turn, ...] = ()
    prompt: type[PromptLearner] = PromptLearner
    # What that class takes beyond PromptLearner's arguments.
    prompt_options: Callable[[Namespace, Backbone], dict[str, Any]] = lambda args, backbone: {}
    # Views of a photo in a step; 0: its centre view, with no regions.
    crops: Callable[[Namespace], int] = lambda args: 1
    regions: bool = True  # False saves time and cache if the loss needs the global feature alone
    patches: bool = False  # whether the prompt maps the regions itself
    partial_batch: bool = False  # whether a last one is kept; a set smaller than one batch always is
    defaults: Callable[[Namespace], dict[str, Any]] = lambda args: {}  # where they are not paper_defaults()

    @property
    def turns(self) -> tuple[Turn, ...]:
        return self, *self.further_turns


@dataclass
class AuxLoss:
    loss: Callable[[Namespace, AuxBatch], Tensor]
    regions: bool = True


def coop(args: Namespace, batch: IdBatch) -> tuple[Terms, Tensor]:
    logits = batch.prompt.logits(batch.features[:, 0])
    return {"id": losses.coop(logits, batch.labels)}, logits


def with_background(loss: Callable[..., Tensor], args: Namespace, batch: IdBatch) -> tuple[Terms, Tensor]:
    logits, region_logits = batch.prompt.logits(batch.features[:, 0]), batch.prompt.region_logits(batch.features[:, 1:])
    return {"id": loss(logits, region_logits, batch.labels, args.top_k, args.ood_weight)}, logits


def idlike(args: Namespace, batch: IdBatch) -> tuple[Terms, Tensor]:
    prompt, crops = batch.prompt, batch.features.view(len(batch.labels), args.crops, -1)
    inliers, outliers = losses.split_crops(crops, batch.zero_shot[batch.labels], args.kept_crops)
    logits, labels = prompt.logits(inliers), batch.labels.repeat_interleave(args.kept_crops)
    outlier = losses.idlike_outlier(prompt.logits(outliers), prompt.scale * prompt.ood_cosines(outliers))
    return {
        "id": losses.coop(torch.cat([logits, prompt.scale * prompt.ood_cosines(inliers)], dim=1), labels),
        "outlier": args.ood_weight * outlier,
        "diversity": args.diversity_weight * losses.idlike_diversity(prompt.ood_rows),
    }, logits


def idlike_defaults(args: Namespace) -> dict[str, Any]:
    kept = args.kept_crops or max(1, args.crops // 8)
    if 2 * kept > args.crops:
        raise InputError("--kept-crops must be at most half of --crops.")
    sizes = {"epochs": 3, "batch_size": 1, "kept_crops": kept, "aux_batch_size": 2 * kept * (args.batch_size or 1)}
    return sizes | {"lr": 0.005, "weight_decay": 0.01, "ood_weight": 0.3}


def gallop(args: Namespace, batch: IdBatch) -> tuple[Terms, Tensor]:
    prompt = batch.prompt
    assert isinstance(prompt, GlobalAndLocal)
    whole = prompt.scale * torch.einsum("pw,crw->pcr", batch.features[:, 0], prompt.global_rows)
    local = prompt.scale * prompt.top_region_cosines(batch.features[:, 1:])  # both [photos, classes, prompts]
    return {
        "id": losses.gallop_global(whole, batch.labels, batch.generator),
        "local": losses.gallop_local(local, batch.labels),
    }, whole.mean(dim=2)


def gallop_defaults(args: Namespace) -> dict[str, Any]:
    start = {} if args.n_ctx else {"n_ctx": 4, "ctx_init": "a photo of a"}
    return start | {"epochs": 50, "batch_size": 128, "weight_decay": 0.01, "warmup_epochs": 0}


def lsn_positive(args: Namespace, batch: IdBatch) -> tuple[Terms, Tensor]:
    logits = batch.prompt.logits(batch.features[:, 0])
    return {"id": losses.lsn_positive(logits, batch.labels)}, logits


def lsn_negative(own: int, args: Namespace, batch: IdBatch) -> tuple[Terms, Tensor]:
    prompt, whole = batch.prompt, batch.features[:, 0]
    assert isinstance(prompt, PositiveAndNegative)
    return {
        "negative": losses.lsn_negative(whole @ prompt.negatives[own].T, batch.labels),
        "diversity": args.diversity_weight * losses.lsn_diversity(prompt.negatives, own),
    }, prompt.logits(whole)


def first_half(args: Namespace) -> int:
    return math.ceil(args.epochs / 2)


METHODS = {
    "sct": Method(partial(with_background, losses.sct)),
    "locoop": Method(partial(with_background, losses.locoop)),
    "coop": Method(coop, regions=False),
    "idlike": Method(
        idlike,
        prompt=prompt_learner.WithOodPrompts,
        prompt_options=lambda args, backbone: {"ood_prompts": args.ood_prompts},
        crops=lambda args: args.crops,
        regions=False,
        optimizer=lambda args, parameters: torch.optim.AdamW(parameters, args.lr, weight_decay=args.weight_decay),
        learning_rate=lambda args, epoch: args.lr,
        defaults=idlike_defaults,
    ),
    "gallop": Method(
        gallop,
        prompt=prompt_learner.WithLocalPrompts,
        prompt_options=lambda args, backbone: {"projection": backbone.image.network.projection},
        patches=True,
        defaults=gallop_defaults,
    ),
    "lsn": Method(
        lsn_positive,
        epochs=first_half,
        learning_rate=lambda args, epoch: cosine(args.lr, epoch, first_half(args)),
        further_turns=tuple(
            Turn(
                partial(lsn_negative, own),
                optimizer=lambda args, parameters: torch.optim.Adam(parameters),
                learning_rate=lambda args, epoch: cosine(args.negative_lr, epoch, args.epochs),
            )
            for own in range(prompt_learner.WithNegatives.SETS)
        ),
        prompt=prompt_learner.WithNegatives,
        crops=lambda args: 0,
        regions=False,
        partial_batch=True,
        defaults=lambda args: {
            "epochs": 100,
            "batch_size": 8,
            "aux_batch_size": 16,
            "lr": 0.001,
            "diversity_weight": 1.0,
        },
    ),
}


def energy_exposure(args: Namespace, batch: AuxBatch) -> Tensor:
    return args.energy_weight * losses.energy_exposure(batch.id_logits, batch.logits, args.id_margin, args.aux_margin)


AUX_LOSSES = {
    "apt": AuxLoss(
        lambda args, aux: losses.apt(aux.logits, aux.region_logits, args.epsilon, args.alpha, args.beta, aux.generator)
    ),
    "foreground": AuxLoss(
        lambda args, aux: losses.direct_foreground(aux.logits, aux.region_logits, args.epsilon, args.alpha, args.beta)
    ),
    "oe": AuxLoss(lambda args, aux: args.oe_weight * losses.outlier_exposure(aux.logits), regions=False),
    "energy": AuxLoss(energy_exposure, regions=False),
}


def step_losses(args: Namespace, batch: IdBatch, aux: Tensor, turn: int = 0) -> tuple[Terms, Tensor]:
    """Eq. 9 and the batch's accuracy. `aux` is [auxiliary photos, 1 + regions, width]."""
    terms, logits = METHODS[args.method].turns[turn].loss(args, batch)
    if len(aux):
        prompt = batch.prompt
        aux_batch = AuxBatch(prompt.logits(aux[:, 0]), prompt.region_logits(aux[:, 1:]), logits, batch.generator)
        terms["aux"] = AUX_LOSSES[args.aux_loss].loss(args, aux_batch)
    return terms, (logits.argmax(dim=1).view(len(batch.labels), -1) == batch.labels[:, None]).float().mean()
