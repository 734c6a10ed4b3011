"""A photo with its boxes, whatever format they came in."""

import math
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from apt_ood.data import photos
from apt_ood.data.lists import comparable
from apt_ood.errors import InputError

VOC_WORDS = {  # VOC's own, and VOS's
    **{"aeroplane": "airplane", "motorbike": "motorcycle", "diningtable": "dining table"},
    **{"pottedplant": "potted plant", "sofa": "couch", "tvmonitor": "tv"},
}


@dataclass
class Scene:
    path: str
    source: str = ""  # the annotation file, for errors
    size: tuple[float, float] | None = None  # width and height, as annotated
    id: str = ""  # COCO's
    names: list[str] = field(default_factory=list)
    boxes: list[list[float]] = field(default_factory=list)  # left, top, right, bottom, in pixels from 0
    crowds: list[bool] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # set by label_scenes()
    degenerate: int = 0  # boxes that were left out

    def add(self, name: str, box: list[float], crowd: bool = False) -> None:
        if all(map(math.isfinite, box)) and box[2] > box[0] and box[3] > box[1]:
            self.names.append(name)
            self.boxes.append(box)
            self.crowds.append(crowd)
        else:
            self.degenerate += 1


@dataclass
class BoxSet:
    scenes: list[Scene]
    classes: list[str] = field(default_factory=list)
    categories: dict[str, str] = field(default_factory=dict)  # COCO's, by id


def class_name(written: object) -> str:
    if written is None or not (name := " ".join(str(written).split())):
        raise ValueError("a class has no name")
    return name


def locate(written: str, folders: Sequence[Path]) -> str:
    """A path as a tool wrote it, perhaps on Windows and on another machine: its longest ending that is there."""
    if os.path.isfile(as_written := os.path.join(folders[0], written)):
        return as_written
    parts = written.strip().replace("\\", "/").split("/")
    endings = ("/".join(parts[start:]) for start in range(len(parts)))
    spellings = (unicodedata.normalize(form, ending) for ending in endings for form in ("NFC", "NFD"))
    return next(filter(os.path.isfile, (os.path.join(one, each) for each in spellings for one in folders)), as_written)


def indices_by_name(classes: Sequence[str]) -> dict[str, int]:
    """By comparable() name, and by VOC's other word for it."""
    indices = {comparable(name): index for index, name in enumerate(classes)}
    for pair in VOC_WORDS.items():
        for word, other in (pair, pair[::-1]):
            if other in indices:
                indices.setdefault(word, indices[other])
    return indices


def label_scenes(scenes: Sequence[Scene], classes: Sequence[str]) -> None:
    indices = indices_by_name(classes)
    for scene in scenes:
        if unknown := [name for name in scene.names if comparable(name) not in indices]:
            raise InputError(f"{scene.source}: {unknown[0]!r} is not a class. Mend it, or train with --classes.")
        scene.labels = [indices[comparable(name)] for name in scene.names]


def load_photo(path: str) -> Tensor:
    """[3, height, width] in [0, 1]."""
    return torch.from_numpy(np.array(photos.read(path))).permute(2, 0, 1) / 255


def training_example(scene: Scene, flip: bool) -> tuple[Tensor, dict[str, Tensor]]:
    photo, single = load_photo(scene.path), ~torch.tensor(scene.crowds, dtype=torch.bool)
    boxes = torch.tensor(scene.boxes).view(-1, 4)[single]
    if flip:
        photo, width = photo.flip(2), photo.shape[2]
        boxes = torch.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], dim=1)
    return photo, {"boxes": boxes, "labels": 1 + torch.tensor(scene.labels, dtype=torch.long)[single]}
