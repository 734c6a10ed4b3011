"""Class folders -> the words that CLIP reads: from a class-name file, from WordNet for a wnid, else the folder's."""

import csv
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from apt_ood.errors import InputError, first_few

WNID = re.compile(r"n\d{8}")
TEMPLATE = "a photo of a {}."  # the zero-shot prompt


def fill(template: str, name: str) -> str:
    return template.replace("{}", name.replace("_", " "))


def read_lines(file: Path, errors: str = "strict") -> list[tuple[int, str]]:
    """The numbered lines of a UTF-8 text file that are not blank."""
    try:
        text = file.read_text(encoding="utf-8-sig", errors=errors)
    except UnicodeDecodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    return [(number, line.strip()) for number, line in enumerate(text.split("\n"), start=1) if line.strip()]


def first_two_columns(file: Path, number: int, line: str) -> tuple[str, str]:
    """Of a line with tabs, which a spreadsheet may have quoted."""
    try:
        cells = [cell.strip() for cell in next(csv.reader([line], delimiter="\t", strict=True)) if cell]
    except csv.Error:
        raise InputError(
            f"{file}, line {number}: a quotation mark is out of place. Keep entries on one line."
        ) from None
    first, second, *_ = *cells, "", ""
    return first, second


def comparable(name: str) -> str:
    """The form in which names are matched: "T-Shirt", "t_shirt" and "t shirt" are one class."""
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFC", name)).casefold().split())


@cache
def wordnet_lemmas() -> dict[str, list[str]]:
    """wnid -> synonyms, for every class of ImageNet-1k and -21k."""
    from timm.data import ImageNetInfo  # slow to import, and most folders are not wnids

    subsets = (ImageNetInfo(subset) for subset in ("imagenet-22k", "imagenet-1k"))
    return {wnid: info.label_name_to_description(wnid).split(", ") for info in subsets for wnid in info.label_names()}


def synonyms(label: str) -> list[str]:
    return wordnet_lemmas().get(label, [label]) if WNID.fullmatch(label) else [label]


def read_class_names(file: Path, labels: Sequence[str] = ()) -> dict[str, str]:
    """Folder -> name, from lines of a folder, a tab or space, and the name. Any other line names itself."""
    spaced = sorted((label for label in labels if " " in label), key=len, reverse=True)
    known = set(labels)
    names: dict[str, str] = {}
    for number, line in read_lines(file):
        line = unicodedata.normalize("NFC", line)
        label, name = first_two_columns(file, number, line)
        if "\t" not in line:
            first = next((each for each in spaced if f"{label} ".startswith(f"{each} ")), label.partition(" ")[0])
            if first in known or first.isdigit() or WNID.fullmatch(first):  # "golden retriever" is one name
                label, name = first, label.removeprefix(first)
        name = " ".join(name.split()) or synonyms(label)[0]
        if names.setdefault(label, name) != name and (label in known or not known):
            raise InputError(f"{file}, line {number}: {label} is already named {names[label]!r}. Keep one name.")
    return names


def find_class_name_file(source: Path) -> Path | None:
    """A classnames.txt in the folder or up to two above it, as in CoOp's imagenet/images/train."""
    folder = Path(os.path.abspath(source))
    candidates = (parent / "classnames.txt" for parent in (folder, *folder.parents[:2]))
    return next((file for file in candidates if file.is_file()), None)


def name_classes(labels: Sequence[str], source: Path, file: Path | None = None) -> list[str]:
    """Each class's name. The file must name them all, unless it was found and is plainly for others."""
    chosen = file or find_class_name_file(source)
    listed = read_class_names(chosen, labels) if chosen else {}
    missing = [label for label in labels if label not in listed]
    if missing and (file or len(missing) < len(labels) or len(listed) == len(labels)):
        raise InputError(f"{chosen} has no line for {first_few(missing)}. A line is a class folder, then its name.")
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
