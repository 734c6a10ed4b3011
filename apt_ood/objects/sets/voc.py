"""PASCAL VOC's XML files."""

import os
import re
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

from apt_ood.data import folders
from apt_ood.data.lists import comparable, is_photo, read_entries
from apt_ood.errors import InputError, first_few
from apt_ood.objects.sets.scenes import BoxSet, Scene, class_name, indices_by_name, locate

VOC_CLASSES = (  # in VOS's order and words
    *("person", "bird", "cat", "cow", "dog", "horse", "sheep", "airplane", "bicycle", "boat", "bus", "car"),
    *("motorcycle", "train", "bottle", "chair", "dining table", "potted plant", "couch", "tv"),
)
SPLITS = {"train": ("trainval", "train"), "test": ("test", "val")}


def photos_by_stem(folder: Path) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in folders.scan(folder)[0] if folder.is_dir() else ():
        found.setdefault(Path(path).stem, []).append(path)
    return found


def photo_of(file: Path, written: str, folder: Path, stems: dict[str, list[str]]) -> str:
    """A photo of the file's own name comes first: <filename> goes stale when the two are renamed."""
    named = locate(written, [folder])
    twins = stems.get(file.stem) or stems.get(Path(file.stem).stem if is_photo(file.stem) else "")
    if not twins and not os.path.isfile(named):
        twins = stems.get(written)
    if twins and twins[1:] and named not in twins:
        raise InputError(f"{file} may be for any of {first_few(twins)}. Name one in its <filename>.")
    return twins[0] if twins and named not in twins else named if written else str(folder / f"{file.stem}.jpg")


def read_file(file: Path, folder: Path, stems: dict[str, list[str]]) -> Scene:
    try:
        root = ElementTree.parse(file).getroot()
        scene = Scene(photo_of(file, (root.findtext("filename") or "").strip(), folder, stems), str(file))
        scene.size = float(root.findtext("size/width") or 0), float(root.findtext("size/height") or 0)
        for item in root.findall("object"):
            edges = (item.findtext(f"bndbox/{edge}", "") for edge in ("xmin", "ymin", "xmax", "ymax"))
            left, top, right, bottom = map(float, edges)
            shift = right > left and bottom > top  # VOC counts from 1; an empty box must stay empty
            scene.add(class_name(item.findtext("name")), [left - shift, top - shift, right, bottom])
    except (ElementTree.ParseError, ValueError, LookupError) as error:  # LookupError: an unknown encoding
        raise InputError(f"{file} is not a sound VOC annotation ({error}). Mend or remove it.") from None
    return scene


def xml_files(folder: Path) -> list[Path]:
    files = sorted(folder.rglob("*.[xX][mM][lL]"))
    return [file for file in files if not any(map(folders.is_hidden, file.relative_to(folder).parts))]


def listed_files(split: Path, annotations: Path) -> list[Path]:
    """A name may hold spaces. In the list of one class, each is followed by 1, 0 or -1."""
    lines = [line.replace("\\", "/") for line in read_entries(split)]
    readings = [lines, [os.path.splitext(line)[0] if is_photo(line) else line for line in lines]]
    if all(flagged := [re.fullmatch(r"(.*?)\s+(-1|0|1)", line) for line in lines]):
        readings.append([match[1] for match in flagged if match])
    missing = [[name for name in names if not (annotations / f"{name}.xml").is_file()] for names in readings]
    if all(missing):
        raise InputError(f"{split} lists {first_few(min(missing, key=len))}, with no XML file in {annotations}.")
    return [annotations / f"{name}.xml" for name in readings[missing.index([])]]


def read_voc(source: Path, folder: Path | None, role: str) -> BoxSet:
    """`source` is a year's folder, one of its ImageSets/Main lists, or a folder of XML files."""

    def first_folder(*names: str) -> Path:
        return next((root / name for name in names if (root / name).is_dir()), root)

    root = source.absolute().parents[2] if source.is_file() and len(source.absolute().parents) > 2 else source
    annotations, pictures = first_folder("Annotations", "annotations"), folder or first_folder("JPEGImages", "images")
    lists = (source / f"ImageSets/Main/{name}.txt" for name in SPLITS[role])
    if split := source if source.is_file() else next(filter(Path.is_file, lists), None):
        files = listed_files(split, annotations)
    else:
        files = xml_files(annotations)
    if split and split != source:
        print(f"Reading the {len(files):,} photos of {split}.")

    scenes, stems = [], cache(photos_by_stem)
    for file in files:  # the photos may mirror the annotations' subfolders
        own = mirror if (mirror := pictures / file.parent.relative_to(annotations)).is_dir() else pictures
        scenes.append(read_file(file, own, stems(own)))
    names = {comparable(name): name for scene in reversed(scenes) for name in scene.names}
    is_voc = len(names.keys() & indices_by_name(VOC_CLASSES).keys()) > len(VOC_CLASSES) / 2
    return BoxSet(scenes, list(VOC_CLASSES) if is_voc else [names[key] for key in sorted(names)])
