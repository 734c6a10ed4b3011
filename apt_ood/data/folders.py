"""Folders and lists -> photo paths and their classes. Nothing here opens a photo or writes a file."""

import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from apt_ood.data.lists import SUFFIXES, UNLABELLED, is_photo, read_list
from apt_ood.errors import InputError, first_few

Classes = dict[str, list[str]]  # class, or UNLABELLED -> photos


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "__pycache__")


def scan(folder: str | Path) -> tuple[list[str], list[str]]:
    """The photos and the subfolders directly in a folder, sorted."""
    photos, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not is_hidden(entry.name):
                if entry.is_dir():
                    folders.append(entry.path)
                elif is_photo(entry.name):
                    photos.append(entry.path)
                elif entry.is_symlink() and not os.path.exists(entry.path):
                    raise InputError(f"{entry.path} is a link to something that is not there. Mend or remove it.")
    return sorted(photos), sorted(folders)


def walk(folder: str | Path, above: tuple[str, ...] = ()) -> list[str]:
    """All photos below a folder. Links are followed, except back up to a folder on the way here."""
    real = os.path.realpath(folder)
    if real in above:
        return []
    photos, folders = scan(folder)
    return photos + [photo for child in folders for photo in walk(child, (*above, real))]


def list_lines(classes: Classes) -> list[str]:
    """The lines that read_list() takes back, from any folder."""
    return [f"{os.path.abspath(path)}\t{label}".rstrip("\t") for label, paths in classes.items() for path in paths]


def photos_by_class(source: Path) -> Classes:
    """Class -> photos, for a folder, a list or one photo. Photos outside any class folder are under UNLABELLED."""
    groups: Classes = {}
    if source.is_dir():
        loose, folders = scan(source)
        groups = {UNLABELLED: loose} if loose else {}
        groups |= {os.path.basename(folder): walk(folder, (os.path.realpath(source),)) for folder in folders}
    elif not source.exists():
        raise InputError(f"{source} does not exist. Give a folder of photos, or a list of them.")
    elif is_photo(source.name):
        groups = {UNLABELLED: [str(source)]}
    else:
        for path, label in read_list(source).items():
            groups.setdefault(label, []).append(path)
    if not any(groups.values()):
        raise InputError(f"{source} holds no photos. Their names must end in one of {' '.join(SUFFIXES)}.")
    merged: Classes = {}
    for label, paths in groups.items():
        merged.setdefault(unicodedata.normalize("NFC", label.strip()), []).extend(paths)  # macOS stores accents apart
    return dict(sorted(merged.items()))


def all_photos(classes: Classes) -> list[str]:
    return [path for paths in classes.values() for path in paths]


def find_photos(source: Path) -> list[str]:
    return all_photos(photos_by_class(source))


def labelled_photos(source: Path) -> Classes:
    """Class -> photos, where every photo has a class, every class a photo, and there are two classes or more."""
    classes = photos_by_class(source)
    if UNLABELLED in classes:
        loose = first_few(classes[UNLABELLED], 3)
        raise InputError(f"{source} has photos outside any class folder, or with no class: {loose}. Give each one.")
    if empty := [label for label, paths in classes.items() if not paths]:
        raise InputError(f"{source} has class folders with no photo: {first_few(empty)}. Fill or remove them.")
    if len(classes) < 2:
        raise InputError(f"{source} has only one class, {next(iter(classes))}. At least two are needed.")
    return classes


def set_names(sources: Sequence[Path]) -> list[str]:
    """Each set's folder or list name, with as many parent folders as tell it from the others and from "id"."""
    absolute = [Path(os.path.abspath(source)) for source in sources]
    if len(set(absolute)) < len(absolute):
        raise InputError("--ood names the same set twice. Give each once.")
    parts = [path.parts if path.is_dir() else (*path.parent.parts, path.stem) for path in absolute]
    names = []
    for own, path in zip(parts, absolute, strict=True):
        endings = (own[-depth:] for depth in range(1, len(own) + 1))
        unique = (end for end in endings if end != ("id",) and sum(other[-len(end) :] == end for other in parts) == 1)
        names.append("/".join(next(unique, (str(path),))))
    return names


def named_sets(sources: Sequence[Path]) -> dict[str, list[str]]:
    return dict(zip(set_names(sources), map(find_photos, sources), strict=True))


def is_set(path: Path) -> bool:
    """Among photos named one by one, a file is a photo whatever its ending, unless it is a list's."""
    return not path.is_file() or path.suffix.lower() in (".txt", ".csv", ".tsv")
