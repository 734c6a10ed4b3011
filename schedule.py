"""Which photos, views and learning rate each training step takes.

All are functions of the flags and the step's number, so a resumed run needs no random state.
"""

import math
import random
from argparse import Namespace
from collections.abc import Sequence
from functools import lru_cache

from features import Request


def learning_rate(args: Namespace, epoch: int) -> float:
    """Dassl's constant warm-up and cosine, whose period is all the epochs, not those after the warm-up."""
    if args.method == "idlike":
        return args.lr
    if epoch < args.warmup_epochs:
        return args.warmup_lr
    return args.lr * (1 + math.cos(math.pi * (epoch - args.warmup_epochs) / args.epochs)) / 2


@lru_cache(maxsize=8)
def shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


class Schedule:
    def __init__(self, args: Namespace, id_paths: Sequence[str], aux_paths: Sequence[str]) -> None:
        self.args, self.id_paths, self.aux_paths = args, id_paths, aux_paths
        self.steps_per_epoch = max(1, len(id_paths) // args.batch_size)  # as in Dassl, a last partial batch is dropped

    def view(self, draw: int) -> int:
        return draw % self.args.views if self.args.views else draw

    def id_indices(self, step: int) -> list[int]:
        epoch, batch = divmod(step, self.steps_per_epoch)
        size = self.args.batch_size
        return shuffled(len(self.id_paths), f"id {self.args.seed} {epoch}")[batch * size : (batch + 1) * size]

    def id_requests(self, step: int) -> list[Request]:
        crops = self.args.crops if self.args.method == "idlike" else 1
        first = step // self.steps_per_epoch * crops
        views = [self.view(draw) for draw in range(first, first + crops)]
        return [(self.id_paths[index], view) for index in self.id_indices(step) for view in views]

    def aux_requests(self, step: int) -> list[Request]:
        """The pool is gone through again and again, in a new order and with the next view, regardless of epochs."""
        size, count = self.args.aux_batch_size if self.aux_paths else 0, len(self.aux_paths)
        draws = (divmod(draw, count) for draw in range(step * size, (step + 1) * size))
        return [
            (self.aux_paths[shuffled(count, f"aux {self.args.seed} {lap}")[at]], self.view(lap)) for lap, at in draws
        ]
