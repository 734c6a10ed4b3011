"""Class centres under one shared covariance, with each training photo's distances as if it had been left out."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

NEAREST = 1e-3  # distances are about 1, and rounding decides those below this


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return a.square().sum(dim=1, keepdim=True) - 2 * a @ b.T + b.square().sum(dim=1)


def class_means(x: Tensor, labels: Tensor) -> Tensor:
    counts = labels.bincount()
    return x.new_zeros(len(counts), x.shape[1]).index_add(0, labels, x) / counts[:, None]


def whiten(x: Tensor, axes: Tensor, gain: float) -> Tensor:
    return gain * (x - x @ axes.T @ axes)


@dataclass
class Gaussians:
    origin: Tensor  # [width]
    axes: Tensor  # [at most photos, width]: the directions in which classes vary, the longer the more they do
    gain: float
    centres: Tensor  # [centres, width], whitened
    inflation: Tensor  # [centres]: the mean of a few photos is itself uncertain, so distances to it count for less

    def __call__(self, x: Tensor) -> Tensor:
        """Log squared Mahalanobis distances [photos, centres]."""
        distances = squared_distances(whiten(x - self.origin, self.axes, self.gain), self.centres)
        return (distances / self.inflation).clamp(min=NEAREST).log()


def fit_gaussians(
    x: Tensor, labels: Tensor, rows: Tensor, extra: Tensor, ridge: float, power: float
) -> tuple[Gaussians, Tensor]:
    """A centre for each class, then for each `extra` photo. Also the results for x[rows], each left out of the fit.

    `ridge` counts in mean non-zero eigenvalues of all photos' scatter. The inflation is (1 + 1 / photos) ** power.
    """
    origin = x.double().mean(dim=0)
    x, rank = x - origin, min(len(x) - 1, x.shape[1])
    centres = torch.cat([class_means(x, labels), extra - origin])
    counts = F.pad(labels.bincount(), (0, len(extra)), value=1).double()
    residuals, inflation = x - centres[labels], (1 + 1 / counts) ** power
    ridge *= max(float(x.square().sum()), 1e-6) / rank
    scale = len(x) / rank  # keeps distances near 1, however many photos there are

    # The same axes either way, but an SVD is the faster with few photos, and the scatter's eigenvectors with many.
    if len(x) < x.shape[1]:
        _, spreads, axes = torch.linalg.svd(residuals, full_matrices=False)
    else:
        variances, axes = torch.linalg.eigh(residuals.T @ residuals)
        spreads, axes = variances.clamp(min=0).sqrt(), axes.T
    axes, gain = axes * (1 - (1 + spreads**2 / ridge).rsqrt()).sqrt()[:, None], (scale / ridge) ** 0.5
    x, residuals, centres = (whiten(each, axes, gain) for each in (x[rows], residuals[rows], centres))

    # Without a photo, the scatter loses `growth` times its residual's square (Sherman-Morrison), and its mean moves.
    growth = (counts / (counts - 1))[labels[rows], None]
    along = (residuals * x).sum(dim=1, keepdim=True) - residuals @ centres.T
    distances = squared_distances(x, centres) + along**2 / (scale / growth - residuals.square().sum(1, keepdim=True))
    own = F.one_hot(labels[rows], len(centres)).bool()
    distances = torch.where(own, distances * growth ** (2 - power), distances / inflation)
    model = Gaussians(origin.float(), axes.float(), gain, centres.float(), inflation.float())
    return model, distances.clamp(min=NEAREST).log().float()
