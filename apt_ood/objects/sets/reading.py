"""A flag's values -> scenes with checked boxes."""

import os
from collections.abc import Sequence
from pathlib import Path

from apt_ood.data import folders, photos
from apt_ood.errors import InputError, first_few, warn
from apt_ood.objects.sets import voc, yolo
from apt_ood.objects.sets.coco import read_coco
from apt_ood.objects.sets.scenes import BoxSet, Scene

OVERSHOOT = 0.1  # of a photo's side, by which a box may leave it
FEW_BOXES, FEW_SHARE = 2, 0.05  # so many may be degenerate


def read_set(paths: Sequence[Path], role: str, annotated: bool = True) -> BoxSet:
    """Annotations, and optionally their photos' folder. `role`, train or test, picks a split where there are several.

    If they need not be `annotated`, one folder or list is just photos.
    """
    if len(paths) > 2:
        raise InputError(f"{paths[2]} is one too many: a set is annotations and photos. Repeat the flag for more.")
    source, folder = paths[0], paths[1] if len(paths) == 2 else None
    if missing := [path for path in paths if not path.exists()]:
        raise InputError(f"{missing[0]} does not exist.")
    configuration = yolo.find_configuration(source)
    if source.suffix.lower() == ".json":
        found = read_coco(source, folder)
    elif not (annotated or folder or source == configuration):
        found = BoxSet([Scene(path) for path in folders.find_photos(source)])
    elif configuration and not (source.is_dir() and voc.xml_files(source)):
        found = yolo.read_yolo(configuration, source, folder, role)
    else:
        found = voc.read_voc(source, folder, role)
    if not found.scenes:
        raise InputError(
            f"{source} holds no annotations. Give COCO JSON, YOLO's data.yaml, or a VOC folder or split list. "
            "For a further set, repeat the flag."
        )
    check_scenes(source, found.scenes)
    return found


def read_photos(source: Path) -> list[Scene]:
    """To be judged, so nothing is checked: a photo, a folder, a list, or COCO JSON for its ids."""
    if source.suffix.lower() == ".json":
        return read_coco(source, None).scenes
    return [Scene(path) for path in (folders.find_photos(source) if folders.is_set(source) else [str(source)])]


def has_annotations(source: Path) -> bool:
    """Whether a folder or list is more than photos."""
    if source.is_dir():
        return bool(yolo.find_configuration(source) or voc.xml_files(source))
    return source.absolute().parent.parent.name == "ImageSets"


def check_one_claim_each(scenes: Sequence[Scene]) -> None:
    claims: dict[str, Scene] = {}
    for scene in scenes:
        first = claims.setdefault(os.path.abspath(scene.path), scene)
        if (first.source, first.id) != (scene.source, scene.id):
            raise InputError(f"{scene.path} is claimed twice, by {first.source} and by {scene.source}. Keep one.")


def check_scenes(source: Path, scenes: Sequence[Scene]) -> None:
    for scene in scenes:
        if not os.path.isfile(scene.path):
            raise InputError(f"{scene.source}: the photo {scene.path} is missing. Give its folder as a second value.")
    check_one_claim_each(scenes)
    photos.check_photos(scene.path for scene in scenes)
    boxes = [box for scene in scenes for box in scene.boxes]
    if boxes and max(map(max, boxes)) <= 2:
        raise InputError(f"{source} gives boxes from 0 to 1. Give them in pixels, or as YOLO labels.")
    for scene in (scene for scene in scenes if scene.boxes):
        width, height = photos.upright_size(scene.path)
        if scene.size and all(scene.size) and scene.size != (width, height):
            raise InputError(f"{scene.source} does not fit {scene.path}, {width} x {height} upright. Mend it.")
        for left, top, right, bottom in scene.boxes:
            beyond = max(-left / width, -top / height, right / width - 1, bottom / height - 1)
            if beyond > OVERSHOOT or left >= width or top >= height or min(right, bottom) <= 0:
                raise InputError(
                    f"{scene.source}: the box from ({left:g}, {top:g}) to ({right:g}, {bottom:g}) lies outside "
                    f"{scene.path}, {width} x {height}. Clip it; in COCO JSON, give a width and height, not corners."
                )
    if dropped := sum(scene.degenerate for scene in scenes):
        where = first_few([f"{Path(scene.path).name} in {scene.source}" for scene in scenes if scene.degenerate], 3)
        if dropped > min(len(boxes), max(FEW_BOXES, FEW_SHARE * len(boxes))):
            raise InputError(f"{dropped} of {dropped + len(boxes)} boxes are empty or inverted: {where}. Mend them.")
        warn(f"left out {dropped} of {dropped + len(boxes)} boxes as empty or inverted: {where}.")
