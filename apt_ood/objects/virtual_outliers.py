"""Per-class queues, their Gaussians, and virtual outliers from the Gaussians' tails (VOS; APLGOS Eq. 4 to 8)."""

import torch
import torch.nn.functional as F
from scipy.stats import chi2
from torch import Tensor, nn


class ClassQueues(nn.Module):
    """The last `length` vectors of each class."""

    vectors: Tensor
    seen: Tensor

    def __init__(self, classes: int, length: int, width: int) -> None:
        super().__init__()
        self.register_buffer("vectors", torch.zeros(classes, length, width))
        self.register_buffer("seen", torch.zeros(classes, dtype=torch.long))

    @torch.no_grad()
    def push(self, vectors: Tensor, labels: Tensor) -> None:
        length = self.vectors.shape[1]
        for label in labels.unique().tolist():
            new = vectors[labels == label][-length:]
            self.vectors[label, (self.seen[label] + torch.arange(len(new), device=new.device)) % length] = new
            self.seen[label] += len(new)

    def are_full(self) -> bool:
        return bool(self.seen.min() >= self.vectors.shape[1])


def fit_gaussians(vectors: Tensor, ridge: float, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Class means and one shared covariance, of [classes, length, width] plus noise [length, width]."""
    means = vectors.mean(dim=1)
    deviations = vectors - means[:, None]
    deviations = (deviations if noise is None else deviations + noise).flatten(0, 1).double()
    identity = torch.eye(vectors.shape[-1], device=vectors.device, dtype=torch.float64)
    return means, deviations.T @ deviations / len(deviations) + ridge * identity  # float64, or Cholesky can fail


def draw_tails(means: Tensor, covariance: Tensor, draws: int, keep: int) -> Tensor:
    """[classes, keep, width]: for each class, the `keep` of lowest density among `draws` draws, without making those.

    Density falls with the whitened radius, whose square is chi-squared and independent of the direction. The largest
    of n uniform numbers is V ** (1 / n), and the next is that times the largest of n - 1.
    """
    classes, width = means.shape
    remaining = torch.arange(draws, draws - keep, -1)
    log_quantiles = (torch.rand(classes, keep, dtype=torch.float64).log() / remaining).cumsum(dim=1)
    radii = torch.from_numpy(chi2.isf(-log_quantiles.expm1().numpy(), width)).sqrt().to(means.device)
    directions = F.normalize(torch.randn(classes, keep, width, dtype=torch.float64, device=means.device), dim=-1)
    return means[:, None] + ((radii[:, :, None] * directions) @ torch.linalg.cholesky(covariance).T).to(means.dtype)
