"""What a run trains on: the few-shot draw, the auxiliary photos, and the photos and views of each step."""

import math
import os
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from apt_ood import runs
from apt_ood.data import folders, photos
from apt_ood.data.class_names import match_classes, name_classes
from apt_ood.data.features import Request
from apt_ood.data.folders import Classes
from apt_ood.errors import InputError, first_few, warn


def draw_shots(classes: Classes, shots: int | None, seed: int) -> Classes:
    """`shots` photos of each class, or all. A class's draw does not depend on the other classes."""
    if shots is None:
        return classes
    if short := [f"{label} ({len(paths)})" for label, paths in classes.items() if len(paths) < shots]:
        raise InputError(f"--shots {shots} is more than the photos of {first_few(short)}. Lower it, or leave it out.")
    return {label: sorted(random.Random(f"{seed} {label}").sample(paths, shots)) for label, paths in classes.items()}


@dataclass
class TrainingData:
    classes: Classes
    names: list[str]
    paths: list[str]
    targets: Tensor  # [photos], indices into `classes`
    digests: list[str]
    aux_paths: list[str]
    aux_sizes: list[int]
    origin: dict[str, str | None]  # of --train and --aux whole, so the same for every seed

    def identity(self, aux_drawn: Iterable[str]) -> dict[str, Any]:
        """What must be unchanged for a run to be resumed or skipped. Of a pool, only what is drawn is read."""
        return {
            "class_names": dict(zip(self.classes, self.names, strict=True)),
            "training_photos": runs.digest((self.digests, self.targets.tolist())),
            "auxiliary_photos": runs.digest(self.aux_sizes),
            "auxiliary_photos_drawn": runs.digest(list(map(photos.file_digest, aux_drawn))),
        }

    def photo_lists(self) -> dict[str, list[str]]:
        """Lists that --train and --aux take back."""
        return {
            "train_photos.txt": folders.list_lines(self.classes),
            "aux_photos.txt": [os.path.abspath(path) for path in self.aux_paths],
        }


def sample_digest(paths: Sequence[str], counts: object) -> str:
    """Tells sets apart by their counts and by up to 2,000 of their photos, evenly spaced."""
    return runs.digest((counts, list(map(photos.file_digest, paths[:: 1 + len(paths) // 2000]))))[: runs.SHORT]


def read_training_data(
    train: Path, aux: Path | None, classnames: Path | None, shots: int | None, seed: int
) -> TrainingData:
    available = folders.labelled_photos(train)
    labels = list(available)
    names, classes = name_classes(labels, train, classnames), draw_shots(available, shots, seed)
    paths = folders.all_photos(classes)
    targets = torch.tensor([index for index, label in enumerate(labels) for _ in classes[label]])
    photos.check_photos(paths)
    digests = list(map(photos.file_digest, paths))

    aux_classes = folders.photos_by_class(aux) if aux else {}
    aux_paths = folders.all_photos(aux_classes)
    aux_sizes = [os.path.getsize(path) if os.path.exists(path) else 0 for path in aux_paths]
    if aux and all(map(photos.problem_of, aux_paths)):
        raise InputError(f"--aux {aux} has no readable photo ({first_few(aux_paths, 2)}). Use JPEG or PNG.")

    id_sizes, id_digests = {os.path.getsize(path) for path in paths}, set(digests)
    same_size = (path for path, size in zip(aux_paths, aux_sizes, strict=True) if size in id_sizes)
    overlap = [path for path in same_size if photos.file_digest(path) in id_digests]
    overlap += [f"class {label}" for label in match_classes(list(aux_classes), labels, names)]
    if overlap:
        warn(f"the auxiliary and ID photos overlap: {first_few(overlap)}. build_aux.py removes such photos.")
    origin = {
        "train": sample_digest(folders.all_photos(available), list(map(len, available.values()))),
        "aux": sample_digest(aux_paths, aux_sizes) if aux else None,
    }
    return TrainingData(classes, names, paths, targets, digests, aux_paths, aux_sizes, origin)


@lru_cache(maxsize=8)
def shuffled(count: int, seed: str) -> list[int]:
    return random.Random(seed).sample(range(count), count)


@dataclass
class Schedule:
    """Each step's photos and views follow from its number, so a resumed run needs no random state."""

    id_paths: Sequence[str]
    aux_paths: Sequence[str]
    batch_size: int
    aux_batch_size: int
    crops: int  # views of an ID photo in a step
    views: int | None  # to cycle through
    seed: int
    partial_batch: bool = False  # Dassl drops a last one

    @property
    def steps_per_pass(self) -> int:
        return max(1, (math.ceil if self.partial_batch else math.floor)(len(self.id_paths) / self.batch_size))

    def view(self, draw: int) -> int:
        return draw % self.views if self.views else draw

    def id_indices(self, step: int) -> list[int]:
        lap, batch = divmod(step, self.steps_per_pass)
        order = shuffled(len(self.id_paths), f"id {self.seed} {lap}")
        return order[batch * self.batch_size : (batch + 1) * self.batch_size]

    def id_requests(self, step: int) -> list[Request]:
        first = step // self.steps_per_pass * self.crops
        views = [self.view(draw) for draw in range(first, first + self.crops)]
        return [(self.id_paths[index], view) for index in self.id_indices(step) for view in views]

    def aux_draw(self, draw: int) -> Request:
        """The pool is gone through again and again, in a new order and with the next view, regardless of epochs."""
        lap, at = divmod(draw, len(self.aux_paths))
        return self.aux_paths[shuffled(len(self.aux_paths), f"aux {self.seed} {lap}")[at]], self.view(lap)

    def aux_requests(self, step: int) -> list[Request]:
        size = self.aux_batch_size if self.aux_paths else 0
        return list(map(self.aux_draw, range(step * size, (step + 1) * size)))

    def aux_drawn(self, passes: int) -> list[str]:
        draws = passes * self.steps_per_pass * self.aux_batch_size
        return [self.aux_draw(draw)[0] for draw in range(min(draws, len(self.aux_paths)))]
