"""YOLO's data.yaml and label files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from apt_ood.data import folders, photos
from apt_ood.data.lists import read_entries, read_lines
from apt_ood.errors import InputError
from apt_ood.objects.sets.scenes import BoxSet, Scene, class_name, locate

SPLITS = {"train": "train", "test": "val"}


def find_configuration(source: Path) -> Path | None:
    """The file itself, or the data.yaml of a set's folder or of one of its splits."""
    if source.is_file():
        return source if source.suffix.lower() in (".yaml", ".yml") else None
    return next(filter(Path.is_file, (each / "data.yaml" for each in [source, *source.absolute().parents[:2]])), None)


def split_photos(file: Path, config: dict[str, Any], key: str) -> Iterator[str]:
    if not (entries := config.get(key)):
        raise InputError(f"{file} has no {key} split. Give the folder of the photos as a second value.")
    roots = [file.parent / config.get("path", "").replace("\\", "/"), file.parent]
    for entry in entries if isinstance(entries, list) else [entries]:
        parts = entry.replace("\\", "/").split("/")  # Roboflow's start with a .. too many, others' on another machine
        endings = ["/".join(parts[start:]) for start in range(max(1, len(parts) - 1))]
        places = (root / ending for ending in sorted(endings, key=lambda each: each.startswith("..")) for root in roots)
        if not (place := next(filter(Path.exists, places), None)):
            raise InputError(f"{file}: its {key} split {entry} is not there. Give that folder as a second value.")
        yield from (
            folders.walk(place) if place.is_dir() else (locate(each, [place.parent]) for each in read_entries(place))
        )


def label_file(photo: Path) -> Path:
    """Under labels in place of the last images, or else beside the photo."""
    parts = list(photo.absolute().with_suffix(".txt").parts)
    if places := [at for at, part in enumerate(parts) if part.lower() == "images"]:
        parts[places[-1]] = "labels"
    return Path(*parts) if Path(*parts).is_file() else photo.with_suffix(".txt")


def read_labels(path: str, names: dict[int, str]) -> Scene:
    """A line is a class, then a centre and a size or the points of an outline, as shares of the photo."""
    if not (file := label_file(Path(path))).is_file() or not Path(path).is_file():
        return Scene(path, str(file))  # YOLO's background photos have no file
    scene, (width, height) = Scene(path, str(file)), photos.upright_size(path)
    for number, line in read_lines(file):
        try:
            label, *values = map(float, line.split())
            if len(values) == 4:
                x, y, w, h = values
                box = [x - w / 2, y - h / 2, x + w / 2, y + h / 2]
            else:
                xs, ys = zip(*zip(values[::2], values[1::2], strict=True), strict=True)
                box = [min(xs), min(ys), max(xs), max(ys)]
            if len(values) < 4 or max(values) > 1.5:
                raise ValueError
        except ValueError:
            raise InputError(f"{file}, line {number} is not a class and x, y, width and height from 0 to 1.") from None
        if label not in names:
            raise InputError(f"{file}, line {number}: the class {label:g} has no name in the set's YAML file. Add it.")
        scene.add(names[int(label)], [share * side for share, side in zip(box, [width, height] * 2, strict=True)])
    return scene


def read_yolo(file: Path, source: Path, folder: Path | None, role: str) -> BoxSet:
    try:
        config = yaml.load(file.read_bytes(), yaml.BaseLoader)  # all text, so that a class may be called no or 007
        listed = config["names"].items() if isinstance(config["names"], dict) else enumerate([*config["names"]])
        names = dict(sorted((int(number), class_name(name)) for number, name in listed))
        if isinstance(config["names"], str):
            raise TypeError("names is not a list")
        if folder or not (source == file or source.resolve() == file.parent.resolve()):
            paths = folders.find_photos(folder or source)
        else:
            paths = list(split_photos(file, config, SPLITS[role]))
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{file} is not YOLO's data.yaml, with names and splits ({' '.join(str(error).split()):.200})."
        ) from None
    return BoxSet([read_labels(path, names) for path in paths], list(names.values()))
