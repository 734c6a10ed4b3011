"""A prompt after the text encoder. It alone knows which rows stand for which class, in training and in scoring."""

from functools import cached_property

import torch
from torch import Tensor

from apt_ood.clip.products import FrozenLinear


class Prompt:
    def __init__(self, rows: Tensor, n_classes: int, rows_per_class: int, scale: float) -> None:
        """`rows` are unit text features: each class's in turn, then any that stand for no class."""
        self.rows, self.rows_per_class, self.scale = rows, rows_per_class, scale
        own, self.ood_rows = rows.tensor_split([n_classes * rows_per_class])
        self.classes = own.unflatten(0, (n_classes, rows_per_class)).mean(dim=1)  # so a class has their mean cosine

    @cached_property
    def _scaled(self) -> Tensor:
        return self.scale * self.classes.T

    @cached_property
    def _frozen(self) -> FrozenLinear:
        return FrozenLinear(self.classes, None, torch.float32)

    def logits(self, features: Tensor) -> Tensor:
        """For training. [..., width] -> [..., classes]."""
        return features @ self._scaled

    def cosines(self, features: Tensor) -> Tensor:
        """For scoring: faster, but with no gradient for the prompt."""
        return self._frozen(features)

    def ood_cosines(self, features: Tensor) -> Tensor:
        return features @ self.ood_rows.T
