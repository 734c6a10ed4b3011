"""OOD scores, as pure tensor functions of raw cosines. Higher means more in-distribution.

They end in float64: with 1,000 classes all MCM scores are close to 0.001, and rounding would turn them into ties.
"""

from collections.abc import Callable

from torch import Tensor


def mcm(cosines: Tensor, temperature: float) -> Tensor:
    """The first term of Eq. 4. [photos, classes] -> [photos]."""
    return (cosines.double() / temperature).softmax(dim=-1).amax(dim=-1)


def glmcm(cosines: Tensor, region_cosines: Tensor, temperature: float) -> Tensor:
    """Eq. 4. `region_cosines` is [photos, regions, classes]."""
    return mcm(cosines, temperature) + (region_cosines / temperature).softmax(dim=-1).amax(dim=(1, 2))


def idlike(cosines: Tensor, ood_cosines: Tensor, scale: float) -> Tensor:
    """IDLike's score: the ID prompts' share of one softmax over them and the OOD prompts."""
    return ((scale * cosines.double()).logsumexp(dim=-1) - (scale * ood_cosines.double()).logsumexp(dim=-1)).sigmoid()


# What every prompt is scored with: (cosines, region cosines, temperature) -> [photos].
SCORES: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "mcm": lambda cosines, _, temperature: mcm(cosines, temperature),
    "glmcm": glmcm,
}
