"""PASCAL VOC XML and COCO JSON -> photos with checked boxes."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
from torch import Tensor

from apt_ood import files
from apt_ood.data import folders, photos
from apt_ood.data.lists import comparable, read_lines
from apt_ood.errors import InputError

VOC_CLASSES = (  # in VOS's order and words
    *("person", "bird", "cat", "cow", "dog", "horse", "sheep", "airplane", "bicycle", "boat", "bus", "car"),
    *("motorcycle", "train", "bottle", "chair", "dining table", "potted plant", "couch", "tv"),
)
VOC_WORDS = {
    **{"aeroplane": "airplane", "motorbike": "motorcycle", "diningtable": "dining table"},
    **{"pottedplant": "potted plant", "sofa": "couch", "tvmonitor": "tv"},
}


@dataclass
class Scene:
    path: str
    source: str = ""  # the annotation file, for errors
    size: tuple[float, float] | None = None  # width and height, as annotated
    names: list[str] = field(default_factory=list)
    boxes: list[list[float]] = field(default_factory=list)  # left, top, right, bottom, in pixels from 0
    crowds: list[bool] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)  # set by label_scenes()

    def add(self, name: str, box: list[float], crowd: bool = False) -> None:
        if not (all(map(math.isfinite, box)) and box[2] > box[0] and box[3] > box[1]):
            raise InputError(f"{self.source}: a {name} in {Path(self.path).name} has an empty or inverted box.")
        self.names.append(name)
        self.boxes.append(box)
        self.crowds.append(crowd)


def read_voc_file(file: Path, folder: Path) -> Scene:
    try:
        root = ElementTree.parse(file).getroot()
        named = folder / (root.findtext("filename") or "").strip()
        scene = Scene(str(named if named.is_file() else folder / f"{file.stem}.jpg"), str(file))
        scene.size = float(root.findtext("size/width") or 0), float(root.findtext("size/height") or 0)
        for item in root.findall("object"):
            edges = (item.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax"))
            left, top, right, bottom = map(float, edges)
            shift = right > left and bottom > top  # VOC counts from 1; an empty box must stay empty
            scene.add(item.findtext("name", "").strip(), [left - shift, top - shift, right, bottom])
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(f"{file} is not a sound VOC annotation ({error}). Mend or remove it.") from None
    return scene


def read_voc(source: Path, folder: Path | None) -> list[Scene]:
    """`source` is a year's folder, one of its ImageSets/Main lists, or a folder of XML files."""
    root = source.absolute().parents[2] if source.is_file() and len(source.absolute().parents) > 2 else source
    annotations = root / "Annotations" if (root / "Annotations").is_dir() else root
    if source.is_file():
        xml_files = [annotations / f"{line.split()[0]}.xml" for _, line in read_lines(source)]
    else:
        xml_files = [file for file in sorted(annotations.glob("*.[xX][mM][lL]")) if not folders.is_hidden(file.name)]
    folder = folder or (root / "JPEGImages" if (root / "JPEGImages").is_dir() else root)
    return [read_voc_file(file, folder) for file in xml_files]


def read_coco(file: Path, folder: Path | None) -> tuple[list[Scene], list[str]]:
    contents = files.read_json(file)
    try:
        names = {category["id"]: category["name"] for category in contents.get("categories", [])}
        items = defaultdict(list)
        for item in contents.get("annotations", []):
            items[item["image_id"]].append(item)
        scenes = []
        for image in contents["images"]:
            size = image.get("width", 0), image.get("height", 0)
            scenes.append(scene := Scene(os.path.join(folder or file.parent, image["file_name"]), str(file), size))
            for item in items.pop(image["id"], []):
                if item["category_id"] not in names:
                    raise InputError(f"{file} uses the category {item['category_id']} without listing it. List it.")
                left, top, width, height = map(float, item["bbox"])
                box = [left, top, left + width, top + height]
                scene.add(names[item["category_id"]], box, bool(item.get("iscrowd")))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{file} is not COCO JSON with images, annotations and categories ({error!r}).") from None
    if items:
        raise InputError(f"{file} has boxes for the image {next(iter(items))!r}, which it does not list. Mend it.")
    return scenes, [names[key] for key in sorted(names)]


def read_scenes(paths: Sequence[Path], annotated: bool = True) -> tuple[list[Scene], list[str]]:
    """The scenes and the classes of one flag's values: annotations, and optionally the folder of their photos."""
    if len(paths) > 2:
        raise InputError(f"{paths[2]} is one too many: a set is annotations and photos. Repeat the flag for more.")
    source, folder = paths[0], paths[1] if len(paths) == 2 else None
    if not source.exists():
        raise InputError(f"{source} does not exist.")
    if source.suffix.lower() == ".json":
        scenes, classes = read_coco(source, folder)
    elif annotated:
        scenes, classes = read_voc(source, folder), list(VOC_CLASSES)
    elif folder:
        raise InputError(f"{source} and {folder} are two sets. Repeat the flag for each.")
    else:
        scenes, classes = [Scene(path) for path in folders.find_photos(source)], []
    if not scenes:
        raise InputError(f"{source} holds no annotations. Give COCO JSON, or a VOC folder or split list.")
    check_scenes(scenes)
    return scenes, classes


def check_scenes(scenes: Sequence[Scene]) -> None:
    for scene in scenes:
        if not os.path.isfile(scene.path):
            raise InputError(f"{scene.source}: the photo {scene.path} is missing. Give its folder as a second value.")
    photos.check_photos(scene.path for scene in scenes)
    for scene in scenes:
        if scene.boxes:
            width, height = photos.upright_size(scene.path)
            if scene.size and all(scene.size) and scene.size != (width, height):
                raise InputError(f"{scene.source} does not fit {scene.path}, {width} x {height} upright. Mend it.")
            if any(box[0] >= width or box[1] >= height or min(box[2:]) <= 0 for box in scene.boxes):
                raise InputError(f"{scene.source}: a box lies outside {scene.path}. Mend it.")


def label_scenes(scenes: Sequence[Scene], classes: Sequence[str]) -> None:
    """Match the boxes' classes by name."""
    indices = {comparable(name): index for index, name in enumerate(classes)}
    for pair in VOC_WORDS.items():
        for word, other in (pair, pair[::-1]):
            if other in indices:
                indices.setdefault(word, indices[other])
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
