"""COCO's JSON files: annotations, and a detector's results."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from apt_ood import files
from apt_ood.errors import InputError
from apt_ood.objects.sets.scenes import BoxSet, Scene, class_name, locate

MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


def as_id(value: Any) -> str:
    """7, 7.0, "7" and "007" are one id."""
    text = str(value).strip().removesuffix(".0")
    return str(int(text)) if text.isdecimal() else text


def corners(item: dict[str, Any]) -> list[float]:
    left, top, width, height = map(float, item["bbox"])
    return [left, top, left + width, top + height]


def gives_corners(items: Sequence[dict[str, Any]], sizes: dict[str, Any]) -> bool:
    """Whether each bbox reads as two corners, and as a width and height many leave the photo or belie their area."""
    telling = 0
    for item in items:
        (left, top, right, bottom), (width, height) = map(float, item["bbox"]), sizes[as_id(item["image_id"])]
        if right < left or bottom < top:
            return False
        is_outside = width and height and max(left + right - width, top + bottom - height) > 2
        area = float(item.get("area") or math.nan)
        telling += is_outside or (abs(area - (right - left) * (bottom - top)) < 1 < abs(area - right * bottom))
    return telling > max(1, len(items) / 4)


def read_coco(file: Path, folder: Path | None) -> BoxSet:
    contents, parent = files.read_json(file), file.parent
    split = file.stem.rpartition("_")[2]  # of annotations/instances_val2017.json
    places = [folder] if folder else [parent, parent / "images", parent / ".." / split, parent / "../images"]
    try:
        categories, items = contents.get("categories", []), contents.get("annotations", [])
        names = {as_id(each["id"]): class_name(each["name"]) for each in categories}
        for kind, entries in [("category", categories), ("image", contents["images"])]:
            if repeated := [key for key, count in Counter(as_id(each["id"]) for each in entries).items() if count > 1]:
                raise InputError(f"{file} repeats the {kind} id {repeated[0]}. Give each {kind} its own.")
        scenes = {}
        for image in contents["images"]:
            key, size = as_id(image["id"]), (float(image.get("width") or 0), float(image.get("height") or 0))
            scenes[key] = Scene(locate(image["file_name"], places), str(file), size, key)
        for item in items:
            for kind, listed in [("category", names.keys()), ("image", scenes.keys())]:
                if as_id(item[f"{kind}_id"]) not in listed:
                    raise InputError(f"{file} has boxes of the {kind} {item[f'{kind}_id']}, which it does not list.")
            is_crowd = as_id(item.get("iscrowd")).lower() in ("1", "true")
            scenes[as_id(item["image_id"])].add(names[as_id(item["category_id"])], corners(item), is_crowd)
        if gives_corners(items, {key: scene.size for key, scene in scenes.items()}):
            raise InputError(f"{file} gives boxes as two corners. COCO's bbox is left, top, width and height.")
    except MALFORMED as error:
        raise InputError(f"{file} is not COCO JSON with images, annotations and categories ({error!r}).") from None
    # Roboflow lists the parent of all classes as a category, and never uses it.
    used = {as_id(item["category_id"]) for item in items}
    parents = {str(each.get("supercategory")) for each in categories if as_id(each["id"]) in used}
    keys = sorted(names, key=lambda key: (len(key) * key.isdecimal(), key))
    classes = [names[key] for key in keys if key in used or names[key] not in parents]
    return BoxSet(list(scenes.values()), classes, names)


def read_results(file: Path, scenes: Sequence[Scene]) -> list[dict[str, np.ndarray]]:
    """Each scene's box, category and probability. Without COCO's ids, an image_id is a photo's name or its stem."""
    by_id: dict[str, set[int]] = defaultdict(set)
    for at, scene in enumerate(scenes):
        for key in [scene.id] if scene.id else [Path(scene.path).name, as_id(Path(scene.path).stem)]:
            by_id[key].add(at)
    rows: list[list[tuple[list[float], str, float]]] = [[] for _ in scenes]
    try:
        contents = files.read_json(file)
        for item in contents if isinstance(contents, list) else contents["annotations"]:
            if len(owners := by_id.get(key := as_id(item["image_id"]), set())) != 1:
                raise InputError(
                    f"{file} has boxes for the image {key}, which is {'several' if owners else 'none'} of the photos. "
                    "Give them as the COCO JSON with those ids."
                )
            box, probability = corners(item), float(item["score"])
            if not all(map(math.isfinite, [*box, probability])):
                raise ValueError("a number is not finite")
            if box[2] > box[0] and box[3] > box[1]:
                rows[min(owners)].append((box, as_id(item["category_id"]), probability))
    except MALFORMED as error:
        raise InputError(f"{file} is not COCO results: image_id, category_id, bbox and score ({error!r}).") from None
    return [
        {
            "box": np.reshape([row[0] for row in own], (-1, 4)),
            "category": np.array([row[1] for row in own], dtype=str),
            "probability": np.array([row[2] for row in own]),
        }
        for own in rows
    ]
