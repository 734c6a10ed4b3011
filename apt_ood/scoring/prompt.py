"""A prompt after the text encoder. It alone knows which rows stand for which class, in training and in scoring."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from apt_ood.clip.products import FrozenLinear
from apt_ood.data.features import Batch
from apt_ood.scoring import scores

OwnScores = dict[str, Callable[[Tensor, Tensor], Tensor]]  # of global features and their cosines -> [photos]


@dataclass(eq=False)
class Prompt:
    """A class has the mean cosine of its rows."""

    rows: Tensor  # unit text features: each class's in turn, then any that stand for no class
    n_classes: int
    rows_per_class: int
    scale: float
    patch_map: Tensor | None = None  # [patch width, width], in place of CLIP's projection of the regions

    def __post_init__(self) -> None:
        own, self.ood_rows = self.rows.tensor_split([self.n_classes * self.rows_per_class])
        self.by_class = own.unflatten(0, (self.n_classes, self.rows_per_class))

    @cached_property
    def classes(self) -> Tensor:
        return self.by_class.mean(dim=1)

    @cached_property
    def _scaled(self) -> Tensor:
        return self.scale * self.classes.T

    @cached_property
    def _frozen(self) -> FrozenLinear:
        return FrozenLinear(self.classes, None, torch.float32)

    def features(self, batch: Batch) -> Tensor:
        """What the methods below take: unit [photos, 1 + regions, width], the global feature first."""
        if self.patch_map is None or batch.patches is None:
            return batch.features
        return torch.cat([batch.features[:, :1], F.normalize(batch.patches @ self.patch_map, dim=-1)], dim=1)

    def logits(self, whole: Tensor) -> Tensor:
        """For training. [..., width] -> [..., classes]."""
        return whole @ self._scaled

    def region_logits(self, regions: Tensor) -> Tensor:
        return self.logits(regions)

    def cosines(self, features: Tensor) -> Tensor:
        """For scoring, [photos, 1 + regions, classes]: faster, but with no gradient for the prompt."""
        return self._frozen(features)

    def class_cosines(self, features: Tensor, cosines: Tensor) -> Tensor:
        """What decides the class, given the global feature's cosines [photos, classes]."""
        return cosines

    def ood_cosines(self, whole: Tensor) -> Tensor:
        return whole @ self.ood_rows.T

    def own_scores(self) -> OwnScores:
        if not len(self.ood_rows):
            return {}
        return {"idlike": lambda whole, cosines: scores.idlike(cosines, self.ood_cosines(whole), self.scale)}


class GlobalAndLocal(Prompt):
    """GalLoP: a class's last rows are for the regions, and the others for the global feature."""

    TOP_REGIONS = (5, 10, 15, 20)  # that each local row looks at

    def __post_init__(self) -> None:
        super().__post_init__()
        self.global_rows, self.local_rows = self.by_class.tensor_split([-len(self.TOP_REGIONS)], dim=1)
        self.classes = self.global_rows.mean(dim=1)

    def region_logits(self, regions: Tensor) -> Tensor:
        return regions @ (self.scale * self.local_rows.mean(dim=1).T)

    def cosines(self, features: Tensor) -> Tensor:
        return torch.cat([self.logits(features[:, :1]), self.region_logits(features[:, 1:])], dim=1) / self.scale

    def top_region_cosines(self, regions: Tensor) -> Tensor:
        """[photos, classes, local rows]: each row's mean cosine to its best regions."""
        means = [
            (regions @ rows.T).topk(min(count, regions.shape[1]), dim=1, sorted=False).values.mean(dim=1)
            for rows, count in zip(self.local_rows.unbind(dim=1), self.TOP_REGIONS, strict=True)
        ]
        return torch.stack(means, dim=-1)

    def class_cosines(self, features: Tensor, cosines: Tensor) -> Tensor:
        return (cosines + self.top_region_cosines(features[:, 1:]).mean(dim=-1)) / 2


class PositiveAndNegative(Prompt):
    """LSN: a class's first row says what it is, and the others what it is not."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.classes, self.negatives = (
            self.by_class[:, 0],
            self.by_class[:, 1:].transpose(0, 1),
        )  # [sets, classes, width]

    def own_scores(self) -> OwnScores:
        return {"lsn": lambda whole, cosines: scores.lsn(cosines, whole @ self.negatives.mT)}


KINDS = {kind.__name__: kind for kind in (Prompt, GlobalAndLocal, PositiveAndNegative)}  # as runs store them
