"""OOD scores, as pure tensor functions of raw cosines. Higher means more in-distribution.

They end in float64: with 1,000 classes all MCM scores are close to 0.001, and rounding would turn them into ties.
"""

from collections.abc import Callable

from torch import Tensor

LOGIT_SCALE = 100  # CLIP's


def mcm(cosines: Tensor, temperature: float) -> Tensor:
    """The first term of Eq. 4. [photos, classes] -> [photos]."""
    return (cosines.double() / temperature).softmax(dim=-1).amax(dim=-1)


def glmcm(cosines: Tensor, region_cosines: Tensor, temperature: float) -> Tensor:
    """Eq. 4. `region_cosines` is [photos, regions, classes]."""
    return mcm(cosines, temperature) + (region_cosines / temperature).softmax(dim=-1).amax(dim=(1, 2))


def max_logit(cosines: Tensor) -> Tensor:
    return LOGIT_SCALE * cosines.double().amax(dim=-1)


def energy(cosines: Tensor, temperature: float) -> Tensor:
    """Minus the energy of the logits."""
    return temperature * (LOGIT_SCALE * cosines.double() / temperature).logsumexp(dim=-1)


def lsn(cosines: Tensor, negative_cosines: Tensor) -> Tensor:
    """As in LSN's code: MCM, plus that of the distances to each set of negative prompts [sets, photos, classes]."""
    return mcm(cosines, 1) + mcm(1 - negative_cosines, 5).mean(dim=0)


def idlike(cosines: Tensor, ood_cosines: Tensor, scale: float) -> Tensor:
    """IDLike's score: the ID prompts' share of one softmax over them and the OOD prompts."""
    return ((scale * cosines.double()).logsumexp(dim=-1) - (scale * ood_cosines.double()).logsumexp(dim=-1)).sigmoid()


# What every prompt is scored with: (cosines, region cosines, temperature) -> [photos].
SCORES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "mcm": lambda cosines, _, temperature: mcm(cosines, temperature),
    "glmcm": glmcm,
    "maxlogit": lambda cosines, *_: max_logit(cosines),
    "energy": lambda cosines, _, temperature: energy(cosines, temperature),
}
