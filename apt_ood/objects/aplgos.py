"""APLGOS, VOS and the plain detector: the terms of each training phase, and the score of a box.

APLGOS is reconstructed from its supplement. docs/aplgos.md separates what that fixes from what we chose.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apt_ood import processes
from apt_ood.objects.box_detector import BoxDetector, Regions, Shape
from apt_ood.objects.region_prompts import RegionPrompts
from apt_ood.objects.virtual_outliers import ClassQueues, draw_tails, fit_gaussians

NOISE_STD = 0.01  # of the learnable noise at the start; a prompt embedding has length 1
FINAL_DRAWS = 256  # of the virtual prompts that a finished detector scores with
T = TypeVar("T")


@dataclass
class Training:
    """The flags of train_aplgos.py for the phases, the virtual outliers and the weights of Eq. 1."""

    detector_steps: int
    prompt_steps: int
    queue: int
    prompt_queue: int
    draws: int
    ridge: float
    noise_weight: float
    align_weight: float
    align_ratio: float
    location_weight: float
    decision_weight: float


def from_flags(kind: Callable[..., T], flags: Mapping[str, Any]) -> T:
    return kind(**{name: flags[name] for name in kind.__annotations__})


class OodDetector(nn.Module):
    """All that scoring needs. CLIP and the queues belong to training alone."""

    class_prompts: Tensor
    virtual_prompts: Tensor

    def __init__(self, method: str, boxes: BoxDetector, text_width: int, temperature: float, outliers: int) -> None:
        super().__init__()
        self.method, self.boxes, self.temperature, self.outliers = method, boxes, temperature, outliers
        self.n_classes, self.width = n_classes, width = boxes.n_classes, boxes.head_width
        if self.method == "vos":
            self.energy_weights = nn.Parameter(torch.rand(n_classes))
            self.decision = nn.Linear(1, 2)
            # AdamW moves it too little to change its sign, so it starts as a higher energy meaning ID.
            self.decision.weight.data, self.decision.bias.data = torch.tensor([[-0.5], [0.5]]), torch.zeros(2)
        elif self.method == "aplgos":
            self.project = nn.Linear(width, text_width)
            self.decision_bias = nn.Parameter(torch.zeros(()))
            self.register_buffer("class_prompts", torch.zeros(n_classes, text_width))
            self.register_buffer("virtual_prompts", torch.zeros(n_classes * outliers, text_width))

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if f"{prefix}virtual_prompts" in state:  # one draw in training and in 0.1, and many once finished
            self.virtual_prompts.resize_(state[f"{prefix}virtual_prompts"].shape)
        super()._load_from_state_dict(state, prefix, *rest)

    def similarity(self, features: Tensor, prompts: Tensor) -> Tensor:
        """S of Algorithm 1: [regions, prompts]."""
        return F.normalize(self.project(features), dim=-1) @ F.normalize(prompts, dim=-1).T / self.temperature

    def alignment_margin(self, features: Tensor, virtual_prompts: Tensor) -> Tensor:
        """Log odds of the class prompts against the virtual ones, which together are one background class."""
        known, unknown = (
            self.similarity(features, prompts).logsumexp(dim=1) for prompts in (self.class_prompts, virtual_prompts)
        )
        return known - unknown + math.log(len(virtual_prompts) / (self.n_classes * self.outliers))  # a mean over draws

    def decide(self, features: Tensor, virtual_prompts: Tensor) -> Tensor:
        """The decision module: log odds that each region is ID.

        The weights are fixed. Virtual regions have about the energy of real ones, so a learned one can change sign.
        """
        energy = self.boxes.class_logits(features).logsumexp(dim=1)
        return energy + self.alignment_margin(features, virtual_prompts) + self.decision_bias

    def score(self, features: Tensor) -> Tensor:
        """Higher means more in-distribution. VOS scores with the plain energy too, not with what it learned."""
        if self.method == "aplgos":
            return self.decide(features, self.virtual_prompts)
        return self.boxes.class_logits(features).logsumexp(dim=1)


def new_detector(flags: Mapping[str, Any], n_classes: int, text_width: int, trunk_weights: str = "none") -> OodDetector:
    boxes = BoxDetector(from_flags(Shape, flags), n_classes, trunk_weights)
    return OodDetector(flags["method"], boxes, text_width, flags["temperature"], flags["outliers"])


class Objective(nn.Module):
    """Eq. 1 of the supplement by phase (Tables S1 and S4), with the state that training keeps."""

    phase: Tensor

    def __init__(self, settings: Training, detector: OodDetector, prompts: RegionPrompts | None) -> None:
        super().__init__()
        self.settings, self.detector, self.prompts = settings, detector, prompts
        self.register_buffer("phase", torch.tensor(1))
        self.region_queues = ClassQueues(
            detector.n_classes, settings.queue, detector.width + 4
        )  # Q_I, each with its box
        if prompts:
            self.prompt_queues = ClassQueues(detector.n_classes, settings.prompt_queue, prompts.encoder.width)  # Q_T
            self.noise = nn.Parameter(NOISE_STD * torch.randn(settings.prompt_queue, prompts.encoder.width))

    def advance(self, step: int) -> None:
        """Phase I lasts until the region queues are full; phase II, which VOS has not, for a number of steps."""
        may_end = self.detector.method != "plain" and step >= self.settings.detector_steps
        if self.phase == 1 and may_end and self.region_queues.are_full():
            self.phase.fill_(2 if self.prompts else 3)
        elif self.phase == 2 and self.prompt_queues.seen[0] >= self.settings.prompt_steps:
            self.phase.fill_(3)
        self.waiting: list[tuple[Tensor, Tensor]] = []
        if self.phase == 3:
            self.virtual = self.virtual_regions()
        if self.phase == 3 and self.prompts and not self.detector.class_prompts.any():
            # Its first step centres the decision on what phase II has learned.
            self.detector.class_prompts.copy_(self.prompt_queues.vectors.mean(dim=1))
            energy = self.detector.boxes.class_logits(self.virtual).logsumexp(dim=1).mean()
            self.detector.decision_bias.data -= processes.from_first(energy.detach())

    def forward(self, photos: list[Tensor], targets: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """One micro-batch of the step that advance() began."""
        terms, regions = self.detector.boxes.losses(photos, list(targets))
        self.waiting.append((torch.cat([regions.features.detach(), regions.boxes], dim=1), regions.labels))
        if self.phase == 2:
            terms |= self.align_known(regions)
        elif self.phase == 3:
            terms |= self.align_unknown(regions) if self.prompts else self.vos(regions)
        return terms

    def end_step(self) -> None:
        """Queue what the step made, alike in every process."""
        rows, labels = map(torch.cat, zip(*self.waiting, strict=True))
        lengths = processes.gather(len(labels))
        self.region_queues.push(processes.gather_rows(rows, lengths), processes.gather_rows(labels, lengths))
        if self.phase == 2:  # a copy, as from_first() writes in place
            prompts = processes.from_first(self.newest_prompts.clone())
            self.prompt_queues.push(prompts, torch.arange(len(prompts), device=prompts.device))

    def align_known(self, regions: Regions) -> dict[str, Tensor]:
        """Phase II: one prompt for a queued region of each class; the batch's regions learn to pick their class's."""
        assert self.prompts
        queued = self.region_queues.vectors
        classes = torch.arange(len(queued), device=queued.device)
        drawn = queued[classes, torch.randint_like(classes, queued.shape[1])]
        prompts, location = self.prompts(drawn[:, :-4], drawn[:, -4:])
        self.newest_prompts = prompts.detach()
        logits = self.detector.similarity(regions.features, prompts)
        alignment = mean(F.cross_entropy(logits, regions.labels, reduction="none"))
        return {"align_id": self.settings.align_weight * alignment, "loc_id": self.settings.location_weight * location}

    def virtual_regions(self) -> Tensor:
        gaussians = fit_gaussians(self.region_queues.vectors[:, :, :-4], self.settings.ridge)
        return draw_tails(*gaussians, self.settings.draws, self.detector.outliers).flatten(0, 1)

    def virtual_prompts(self, times: int = 1) -> Tensor:
        noise = self.settings.noise_weight * self.noise
        means, covariance = fit_gaussians(self.prompt_queues.vectors, self.settings.ridge, noise)
        return draw_tails(means.repeat(times, 1), covariance, self.settings.draws, self.detector.outliers).flatten(0, 1)

    @torch.no_grad()
    def finish(self) -> None:
        """The stored score takes the mean over many draws, so that it hangs on no single one."""
        if self.prompts:
            self.detector.virtual_prompts = self.virtual_prompts(FINAL_DRAWS)

    def align_unknown(self, regions: Regions) -> dict[str, Tensor]:
        """Phase III: virtual regions learn to pick the virtual prompts, and the decision module to tell them apart."""
        settings, detector, virtual, prompts = self.settings, self.detector, self.virtual, self.virtual_prompts()
        alignment = mean(F.softplus(detector.alignment_margin(virtual, prompts)))  # cross-entropy for the background
        decision = mean(F.softplus(-detector.decide(regions.features, prompts)))
        decision = decision + mean(F.softplus(detector.decide(virtual, prompts)))
        return {
            "align_ood": settings.align_weight / settings.align_ratio * alignment,
            "decision": settings.decision_weight * decision / 2,
        }

    def vos(self, regions: Regions) -> dict[str, Tensor]:
        logits = self.detector.boxes.class_logits(torch.cat([regions.features, self.virtual]))
        energy = (logits + self.detector.energy_weights.clamp(min=1e-12).log()).logsumexp(dim=1, keepdim=True)
        is_real = torch.arange(len(energy), device=energy.device) < len(regions.features)
        return {
            "decision": self.settings.decision_weight * F.cross_entropy(self.detector.decision(energy), is_real.long())
        }


def mean(values: Tensor) -> Tensor:
    """0 for a batch with no foreground."""
    return values.sum() / max(len(values), 1)
