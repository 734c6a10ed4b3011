"""The photos of one training run: drawn, named, checked, and identified by their content."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import datasets
import photos
from class_names import match_classes, name_classes
from cli import InputError, first_few, warn


@dataclass
class TrainingData:
    classes: datasets.Classes
    names: list[str]
    paths: list[str]
    targets: Tensor  # [photos], indices into `classes`
    digests: list[str]
    aux_paths: list[str]
    aux_sizes: list[int]

    def identity(self) -> dict[str, Any]:
        """What must be unchanged for a run to be resumed or skipped. A pool is too large to read, so sizes stand in."""
        return {
            "class_names": dict(zip(self.classes, self.names, strict=True)),
            "training_photos": hashlib.sha256(repr((self.digests, self.targets.tolist())).encode()).hexdigest(),
            "auxiliary_photos": hashlib.sha256(repr(self.aux_sizes).encode()).hexdigest(),
        }

    def photo_lists(self) -> dict[str, list[str]]:
        """Lists that --train and --aux take back."""
        return {
            "train_photos.txt": datasets.list_lines(self.classes),
            "aux_photos.txt": [os.path.abspath(path) for path in self.aux_paths],
        }


def read_training_data(
    train: Path, aux: Path | None, classnames: Path | None, shots: int | None, seed: int
) -> TrainingData:
    classes = datasets.draw_shots(datasets.labelled_photos(train), shots, seed)
    labels = list(classes)
    names = name_classes(labels, train, classnames)
    paths = datasets.all_photos(classes)
    targets = torch.tensor([index for index, label in enumerate(labels) for _ in classes[label]])
    photos.check_photos(paths)
    digests = [photos.file_digest(path) for path in paths]

    aux_classes = datasets.photos_by_class(aux) if aux else {}
    aux_paths = datasets.all_photos(aux_classes)
    aux_sizes = [os.path.getsize(path) if os.path.exists(path) else 0 for path in aux_paths]
    if aux and not any(map(photos.is_readable, aux_paths)):
        raise InputError(f"--aux {aux} has no readable photo ({first_few(aux_paths, 2)}). Use JPEG or PNG.")

    id_sizes, id_digests = {os.path.getsize(path) for path in paths}, set(digests)
    same_size = (path for path, size in zip(aux_paths, aux_sizes, strict=True) if size in id_sizes)
    overlap = [path for path in same_size if photos.file_digest(path) in id_digests]
    overlap += [f"class {label}" for label in match_classes(list(aux_classes), labels, names)]
    if overlap:
        warn(f"the auxiliary and ID photos overlap: {first_few(overlap)}. build_aux.py removes such photos.")
    return TrainingData(classes, names, paths, targets, digests, aux_paths, aux_sizes)
