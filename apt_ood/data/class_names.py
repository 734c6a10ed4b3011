"""Class folders -> the words that CLIP reads: from a class-name file, from WordNet for a wnid, else the folder's."""

import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from functools import cache
from pathlib import Path

from apt_ood.data.folders import scan
from apt_ood.data.lists import cells_of, comparable, read_lines
from apt_ood.errors import InputError, first_few, printable

WNID = re.compile(r"n\d{8}")
NAME_HEADS = re.compile(r"(class|label|category|folder|directory)? ?(id|index|number|code|name)?|wnid|description")
SPLIT = re.compile(r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval|calibration)( ?(set|data|images|\d+))?")
MOST_SPLITS = 20
TEMPLATE = "a photo of a {}."  # the zero-shot prompt


def fill(template: str, name: str) -> str:
    return template.replace("{}", name.replace("_", " "))


@cache
def wordnet_lemmas() -> dict[str, list[str]]:
    """wnid -> synonyms, for every class of ImageNet-1k and -21k."""
    from timm.data import ImageNetInfo  # slow to import, and most folders are not wnids

    subsets = (ImageNetInfo(subset) for subset in ("imagenet-22k", "imagenet-1k"))
    return {wnid: info.label_name_to_description(wnid).split(", ") for info in subsets for wnid in info.label_names()}


def synonyms(label: str) -> list[str]:
    return wordnet_lemmas().get(label, [label]) if WNID.fullmatch(label) else [label]


def split_name_line(file: Path, number: int, line: str, labels: Set[str]) -> list[str]:
    """A tab, comma, semicolon or space parts a folder from its name, and both may hold the last three."""

    def is_label(text: str) -> bool:
        return text in labels or text.isdigit() or bool(WNID.fullmatch(text))

    if "\t" in line or line in labels:
        return cells_of(file, number, line, "\t")
    for delimiter in ";,":
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
        if len(cells) > 1 and (is_label(cells[0]) or all(NAME_HEADS.fullmatch(comparable(cell)) for cell in cells)):
            return cells
    (line,) = cells_of(file, number, line, "\t")
    cuts = (match for match in reversed(list(re.finditer(r"\s*[:=]\s*| +- +|\s+", line))))
    cut = next((match for match in cuts if is_label(line[: match.start()])), None)  # "golden retriever" is one name
    return [line[: cut.start()], line[cut.end() :]] if cut and line not in labels else [line]


def read_class_names(file: Path, labels: Sequence[str] = ()) -> dict[str, str]:
    """Folder -> name, from lines of a folder and its name. Any other line names itself."""
    known, column = set(labels), 1
    names: dict[str, str] = {}
    for number, line in read_lines(file):
        cells = split_name_line(file, number, unicodedata.normalize("NFC", line), known)
        label, heads = cells[0], [comparable(cell) for cell in cells]
        if not names and label not in known and len(cells) > 1 and all(map(NAME_HEADS.fullmatch, heads[:2])):
            column = next((index for index, head in enumerate(heads) if index and "name" in head), 1)
            continue
        name = " ".join("".join(cells[column : column + 1]).split())
        if not name and len(cells) > 1 and label.isdigit():
            raise InputError(f"{file}, line {number}: {label} has an empty name. Fill it in.")
        name = name or synonyms(label)[0]
        if names.setdefault(label, name) != name and (label in known or not known):
            raise InputError(f"{file}, line {number}: {label} is already named {names[label]!r}. Keep one name.")
    return names


def find_class_name_file(source: Path) -> Path | None:
    """A classnames.txt in the folder or up to two above it, as in CoOp's imagenet/images/train."""
    folder = Path(os.path.abspath(source))
    candidates = (parent / "classnames.txt" for parent in (folder, *folder.parents[:2]))
    return next((file for file in candidates if file.is_file()), None)


def check_folders_are_classes(labels: Sequence[str], source: Path) -> None:
    """Slips that would train without an error. A class-name file vouches for folders that only look like them."""
    remedy = "If they really are classes of their own, name each with --classnames."
    spellings = Counter(map(comparable, labels))
    if twins := [label for label in labels if spellings[comparable(label)] > 1]:
        raise InputError(f"{source} spells one class in several ways: {first_few(twins)}. Join them. {remedy}")
    if not source.is_dir() or len(labels) > MOST_SPLITS:
        return
    inside = {folder: {comparable(Path(each).name) for each in scan(folder)[1]} for folder in scan(source)[1]}
    counts = Counter(name for names in inside.values() for name in names if not SPLIT.fullmatch(name))
    shared = {name for name, count in counts.items() if count > 1}  # splits repeat their classes
    splits = [folder for folder in inside if SPLIT.fullmatch(comparable(Path(folder).name))]
    by_structure = len(shared) > 1 and len(labels) <= max(5, len(shared))  # more are classes, each by day and by night
    if by_structure or len(splits) > 1 or any(len(inside[folder]) > 1 for folder in splits):
        example = max(inside, key=lambda folder: ("train" in Path(folder).name.lower(), len(inside[folder])))
        raise InputError(
            f"{source} looks like a data set's root: {first_few(labels)} would be the classes. "
            f"Give the folder of class folders, such as {example}. {remedy}"
        )


def name_classes(labels: Sequence[str], source: Path, file: Path | None = None) -> list[str]:
    """Each class's name. The file must name them all, unless it was found above the folder and is for others."""
    chosen = file or find_class_name_file(source)
    listed = read_class_names(chosen, labels) if chosen else {}
    if missing := [label for label in labels if label not in listed]:
        check_folders_are_classes(labels, source)
        is_needed = file or (source / "classnames.txt").is_file() or all(map(str.isdigit, labels))
        if chosen and (is_needed or len(missing) < len(labels) or len(listed) == len(labels)):
            raise InputError(f"{chosen} has no line for {first_few(missing)}. A line is a folder, then its name.")
    names = [listed.get(label) or synonyms(label)[0] for label in labels]
    if unnamed := [name for name in names if WNID.fullmatch(name)]:
        raise InputError(f"{source}: {first_few(unnamed)} are not ImageNet's wnids. Name them with --classnames.")
    return names


def display_names(labels: Sequence[str], names: Sequence[str]) -> list[str]:
    """Names as reported. ImageNet has two classes called "crane", so a repeated name is followed by its folder."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({label})" for label, name in zip(labels, names, strict=True)]


def match_classes(folders: Sequence[str], labels: Sequence[str], names: Sequence[str]) -> dict[str, int]:
    """Test folder -> class index: by the training folder's name, else by a name that only one class has."""
    exact = {label: index for index, label in enumerate(labels)}
    loose: dict[str, set[int]] = {}
    for index, pair in enumerate(zip(labels, names, strict=True)):
        for word in pair:
            loose.setdefault(comparable(word), set()).add(index)
    found = {folder: {exact[folder]} if folder in exact else loose.get(comparable(folder), set()) for folder in folders}
    return {folder: min(indices) for folder, indices in found.items() if len(indices) == 1}


def class_indices(classes: Mapping[str, list[str]], labels: list[str], names: list[str], flag: str) -> list[int] | None:
    """Each photo's index among a prompt's classes, by its folder; None if the photos are not in class folders."""
    filled = [folder for folder, paths in classes.items() if paths]
    matches = match_classes(filled, labels, names)
    if len(filled) == 1 and not matches:
        return None
    if unknown := [folder or "photos outside any folder" for folder in filled if folder not in matches]:
        raise InputError(f"{flag} has classes that the prompt has not: {first_few(unknown)}. Move them out.")
    return [matches[folder] for folder in filled for _ in classes[folder]]


def announce(names: Sequence[str]) -> None:
    print(printable(f"CLIP reads the classes as: {first_few([fill('{}', name) for name in names], 30)}"))
