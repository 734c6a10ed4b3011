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
from apt_ood.errors import InputError
from apt_ood.scoring.prompt import Prompt
from prompt_learner import PromptLearner

Terms = dict[str, Tensor]  # of Eq. 9, by the names under which they are logged


@dataclass
class IdBatch:
    prompt: Prompt
    zero_shot: Tensor  # [classes, width]
    features: Tensor  # [photos * crops, 1 + regions, width], the global feature first
    labels: Tensor  # [photos]


@dataclass
class AuxBatch:
    logits: Tensor  # [photos, classes]
    region_logits: Tensor  # [photos, regions, classes]
    id_logits: Tensor
    generator: torch.Generator


def paper_defaults(args: Namespace) -> dict[str, Any]:
    sizes = {"epochs": 25, "batch_size": 32, "aux_batch_size": 64}
    return sizes | {"lr": 0.002, "weight_decay": 5e-4, "ood_weight": 0.25}


def sgd(args: Namespace, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, args.lr, momentum=args.momentum, weight_decay=args.weight_decay)


def warm_up_and_cosine(args: Namespace, epoch: int) -> float:
    """As in Dassl, the cosine's period is all the epochs, not those after the warm-up."""
    if epoch < args.warmup_epochs:
        return args.warmup_lr
    return args.lr * (1 + math.cos(math.pi * (epoch - args.warmup_epochs) / args.epochs)) / 2


@dataclass
class Method:
    loss: Callable[[Namespace, IdBatch], tuple[Terms, Tensor]]  # L_ID, and the logits of the views that are ID
    prompt: type[PromptLearner] = PromptLearner
    prompt_flags: tuple[str, ...] = ()  # what that class takes beyond PromptLearner's arguments
    crops: Callable[[Namespace], int] = lambda args: 1  # views of a photo in a step
    regions: bool = True  # False saves time and cache if the loss needs the global feature alone
    optimizer: Callable[[Namespace, Iterable[Tensor]], torch.optim.Optimizer] = sgd
    learning_rate: Callable[[Namespace, int], float] = warm_up_and_cosine
    defaults: Callable[[Namespace], dict[str, Any]] = paper_defaults  # of the flags that are left out


@dataclass
class AuxLoss:
    loss: Callable[[Namespace, AuxBatch], Tensor]
    regions: bool = True


def coop(args: Namespace, batch: IdBatch) -> tuple[Terms, Tensor]:
    logits = batch.prompt.logits(batch.features[:, 0])
    return {"id": losses.coop(logits, batch.labels)}, logits


def with_background(loss: Callable[..., Tensor], args: Namespace, batch: IdBatch) -> tuple[Terms, Tensor]:
    logits, region_logits = batch.prompt.logits(batch.features[:, 0]), batch.prompt.logits(batch.features[:, 1:])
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


METHODS = {
    "sct": Method(partial(with_background, losses.sct)),
    "locoop": Method(partial(with_background, losses.locoop)),
    "coop": Method(coop, regions=False),
    "idlike": Method(
        idlike,
        prompt=prompt_learner.WithOodPrompts,
        prompt_flags=("ood_prompts",),
        crops=lambda args: args.crops,
        regions=False,
        optimizer=lambda args, parameters: torch.optim.AdamW(parameters, args.lr, weight_decay=args.weight_decay),
        learning_rate=lambda args, epoch: args.lr,
        defaults=idlike_defaults,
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


def step_losses(args: Namespace, batch: IdBatch, aux: Tensor, generator: torch.Generator) -> tuple[Terms, Tensor]:
    """Eq. 9 and the batch's accuracy. `aux` is [auxiliary photos, 1 + regions, width]."""
    terms, logits = METHODS[args.method].loss(args, batch)
    if len(aux):
        aux_batch = AuxBatch(batch.prompt.logits(aux[:, 0]), batch.prompt.logits(aux[:, 1:]), logits, generator)
        terms["aux"] = AUX_LOSSES[args.aux_loss].loss(args, aux_batch)
    return terms, (logits.argmax(dim=1).view(len(batch.labels), -1) == batch.labels[:, None]).float().mean()
