"""OpenOOD's lists: each line is a path from its images folder, a space, and a class number or -1."""

import os
from collections.abc import Iterable
from pathlib import Path

IMAGE_FOLDERS = ("images_largescale", "images_classic")


def images_folder(file: Path, path: str) -> Path | None:
    """The one that has this photo. Lists lie two folders below their parent, unless they were moved."""
    candidates = (parent / name for parent in file.absolute().parents[:3] for name in IMAGE_FOLDERS)
    return next((folder for folder in candidates if os.path.isfile(folder / path)), None)


def folders_of(numbered: Iterable[tuple[str, str]]) -> set[tuple[str, str]]:
    return {(number, os.path.basename(os.path.dirname(path))) for path, number in numbered}


def folders_mix_classes(numbered: Iterable[tuple[str, str]]) -> bool:
    """As with ImageNet's val photos. Otherwise a photo's folder is its class, and the number is not needed."""
    pairs = folders_of(numbered)
    return len({folder for _, folder in pairs}) < len(pairs)


def classes_of_numbers(file: Path, numbered: list[tuple[str, str]]) -> dict[str, str]:
    """Number -> its folder in the training list beside this one; else ImageNet's wnid; else the number itself."""
    numbers = {number for _, number in numbered}
    if len(lists := list(file.parent.glob("train_*.txt"))) == 1:
        with open(lists[0], encoding="utf-8-sig", errors="replace") as lines:
            names = dict(folders_of(line.strip().rpartition(" ")[::2] for line in lines if line.strip()))
        if numbers <= names.keys() and len(set(names.values())) == len(names):
            return names
    highest = max(map(int, numbers))  # ImageNet-200's lists count their own classes
    if "ILSVRC2012" in numbered[0][0] and highest < 1000 and (highest >= 200 or file.stem.endswith("_imagenet")):
        from timm.data import ImageNetInfo  # slow to import

        return {str(number): wnid for number, wnid in enumerate(ImageNetInfo().label_names())}
    return {number: number for number in numbers}
