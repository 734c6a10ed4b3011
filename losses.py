"""The training losses, as pure tensor functions. Equation numbers are the APT paper's.

Logits are CLIP's scale (100) times the cosine: `logits` is [photos, classes] and `region_logits` is
[photos, regions, classes]. No shape depends on the data, so nothing here waits for the GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _NegativeEntropy(torch.autograd.Function):
    """h = sum(p log p), whose derivative is p log p - p h. Autograd's own takes twice the time and memory."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        log_p = logits.log_softmax(dim=-1)
        p = log_p.exp()
        p_log_p = log_p.mul_(p)
        h = p_log_p.sum(dim=-1)
        ctx.save_for_backward(p_log_p.addcmul_(p, -h[..., None]))
        return h

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient[..., None] * ctx.saved_tensors[0]


def negative_entropy(logits: Tensor) -> Tensor:
    """The paper's l_OOD, over the last dimension: lowest when no class is preferred."""
    return _NegativeEntropy.apply(logits)


def mean_negative_entropy(logits: Tensor) -> Tensor:
    """Mean of l_OOD over regions; 0 if there are none."""
    values = negative_entropy(logits)
    return values.sum() / max(values.numel(), 1)


# Losses on ID photos


def ranked_background(region_logits: Tensor, labels: Tensor, top_k: int) -> Tensor:
    """R(x) of Eq. 2, as a mask [photos, regions]: the regions whose true class is outside their top K."""
    true_logits = region_logits.take_along_dim(labels[:, None, None], dim=-1)
    return (region_logits > true_logits).sum(dim=-1) >= top_k


def coop(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy on Eq. 1."""
    return F.cross_entropy(logits, labels)


def locoop(logits: Tensor, region_logits: Tensor, labels: Tensor, top_k: int, ood_weight: float) -> Tensor:
    """Eq. 2."""
    background = ranked_background(region_logits, labels, top_k)
    regulariser = (negative_entropy(region_logits) * background).sum() / background.sum().clamp(min=1)
    return coop(logits, labels) + ood_weight * regulariser


def sct(logits: Tensor, region_logits: Tensor, labels: Tensor, top_k: int, ood_weight: float) -> Tensor:
    """Eq. 3. As in SCT's code, the gradient flows through p(y|x) too."""
    cross_entropy = F.cross_entropy(logits, labels, reduction="none")
    confidence = (-cross_entropy).exp()  # p(y|x)
    background = ranked_background(region_logits, labels, top_k)
    weighted = negative_entropy(region_logits) * background * confidence[:, None]
    return (cross_entropy * (1 - confidence)).mean() + ood_weight * weighted.sum() / background.sum().clamp(min=1)


def split_crops(crops: Tensor, class_features: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """IDLike: of each photo's crops [photos, crops, width], those most and least like its class [photos, width]."""
    order = (crops @ class_features[:, :, None]).argsort(dim=1, descending=True, stable=True)
    ranked = crops.take_along_dim(order, dim=1)
    return ranked[:, :kept].flatten(0, 1), ranked[:, -kept:].flatten(0, 1)


def idlike_outlier(logits: Tensor, ood_logits: Tensor) -> Tensor:
    """IDLike: log of the probability that outlier crops give the classes, against the OOD prompts."""
    probabilities = torch.cat([logits, ood_logits], dim=-1).softmax(dim=-1)
    return (probabilities[:, : logits.shape[1]].sum(dim=-1) + 1e-16).log().mean()


def idlike_diversity(ood_features: Tensor) -> Tensor:
    """IDLike: mean of max(0, cosine) over the pairs of OOD prompts [prompts, width]."""
    pairs = len(ood_features) * (len(ood_features) - 1) // 2
    return (ood_features @ ood_features.T).triu(diagonal=1).relu().sum() / max(pairs, 1)


def gallop_global(logits: Tensor, labels: Tensor, generator: torch.Generator) -> Tensor:
    """GalLoP's prompt dropout: each photo meets one of the global prompts. `logits` is [photos, classes, prompts]."""
    drawn = torch.randint(logits.shape[2], (len(logits), 1, 1), generator=generator, device=logits.device)
    return F.cross_entropy(logits.take_along_dim(drawn, dim=2)[:, :, 0], labels)


def gallop_local(logits: Tensor, labels: Tensor) -> Tensor:
    """GalLoP: the mean cross-entropy of the local prompts, on their best regions' [photos, classes, prompts]."""
    return F.cross_entropy(logits, labels[:, None].expand(-1, logits.shape[2]))


def lsn_positive(logits: Tensor, labels: Tensor) -> Tensor:
    """LSN's code hands probabilities to the cross-entropy, so the softmax is taken twice."""
    return F.cross_entropy(logits.softmax(dim=-1), labels)


def lsn_negative(cosines: Tensor, labels: Tensor) -> Tensor:
    """LSN: a photo should be farthest from its own class's negative prompt."""
    return lsn_positive(20 * (1 - cosines), labels)


def lsn_diversity(negatives: Tensor, own: int) -> Tensor:
    """LSN: the mean cosine of one of the sets [sets, classes, width] to the others, within each class."""
    others = torch.cat([negatives[:own], negatives[own + 1 :]]).detach()
    return (negatives[own] * others).sum(dim=-1).mean()


# Losses on auxiliary photos. Eq. 9 adds one of them to any of the losses above.


@torch.no_grad()
def alk(logits: Tensor, region_logits: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Eq. 6: indices [photos, ...] of the foreground and the background regions.

    The foreground is the share `epsilon` of each photo's regions with the lowest KL(global || region).
    """
    # KL less the global entropy, which is the same for all regions of a photo.
    divergence = -(region_logits.log_softmax(dim=-1) @ logits.softmax(dim=-1)[:, :, None])[:, :, 0]
    order = divergence.argsort(dim=1, stable=True)
    n_foreground = round(epsilon * order.shape[1])
    return order[:, :n_foreground], order[:, n_foreground:]


def alk_logits(logits: Tensor, region_logits: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The logits [regions, classes] of a whole batch's foreground, and of its background."""
    photos, regions, _ = region_logits.shape
    first_rows = regions * torch.arange(photos, device=logits.device)[:, None]
    foreground, background = ((indices + first_rows).flatten() for indices in alk(logits, region_logits, epsilon))
    reordered = region_logits.flatten(0, 1).index_select(0, torch.cat([foreground, background]))
    foreground_logits, background_logits = reordered.split([len(foreground), len(background)])
    return foreground_logits, background_logits


def pair_reg(foreground: Tensor, background: Tensor, generator: torch.Generator) -> Tensor:
    """Eq. 7 under l_OOD: each foreground region's logits plus those of a random background region of the batch."""
    pool = background if len(background) else foreground  # at epsilon = 1 the paper pairs all regions
    partners = torch.randint(len(pool), (len(foreground),), generator=generator, device=pool.device)
    return mean_negative_entropy(foreground + F.embedding(partners, pool))


def apt(
    logits: Tensor, region_logits: Tensor, epsilon: float, alpha: float, beta: float, generator: torch.Generator
) -> Tensor:
    """Eq. 8."""
    foreground, background = alk_logits(logits, region_logits, epsilon)
    return alpha * mean_negative_entropy(background) + beta * pair_reg(foreground, background, generator)


def direct_foreground(logits: Tensor, region_logits: Tensor, epsilon: float, alpha: float, beta: float) -> Tensor:
    """Fig. 4a: Eq. 8 with the foreground regularised as it is, unpaired."""
    foreground, background = alk_logits(logits, region_logits, epsilon)
    return alpha * mean_negative_entropy(background) + beta * mean_negative_entropy(foreground)


def outlier_exposure(logits: Tensor) -> Tensor:
    """OE (Table 5): cross-entropy from the uniform distribution."""
    return (logits.logsumexp(dim=-1) - logits.mean(dim=-1)).mean()


def energy_exposure(id_logits: Tensor, aux_logits: Tensor, id_margin: float, aux_margin: float) -> Tensor:
    """EnergyOE (Table 5): squared hinges that keep ID energies below one margin and auxiliary ones above another."""
    id_energy, aux_energy = -id_logits.logsumexp(dim=-1), -aux_logits.logsumexp(dim=-1)
    return (id_energy - id_margin).relu().square().mean() + (aux_margin - aux_energy).relu().square().mean()
