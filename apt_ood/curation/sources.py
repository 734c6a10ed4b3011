"""A pool of outliers as people hold it: class folders, one tar a class, ImageNet-21K-P, or plain photos."""

import hashlib
import os
import tarfile
import urllib.request
from collections.abc import Container, Sequence
from pathlib import Path

from tqdm import tqdm

from apt_ood import files
from apt_ood.data import folders
from apt_ood.data.folders import Classes
from apt_ood.data.lists import UNLABELLED, is_photo, read_entries
from apt_ood.errors import InputError, warn

# Wang et al., "Partial and Asymmetric Contrastive Learning for OOD Detection in Long-Tailed Recognition" (PASCL).
LISTS_URL = (
    "https://raw.githubusercontent.com/amazon-science/long-tailed-ood-detection/"
    "e578f44f743a958187ac30180bc168a0d99f207a/datasets"
)
WNID_LISTS = {
    "imagenet-extra": (
        "imagenet_extra_1k_wnid_list.txt",
        "970c0d6f85666a1d016d71bdf1f7d8c8bf77a6c0ee61d6536acb2a794993b443",
    ),
    "imagenet-1k-ood": (
        "imagenet_ood_test_1k_wnid_list.txt",
        "048569927d2667ae3e19e191891aaf5cd615c90b1a85d91bc5ea762acee28a7a",
    ),
}
FOLDERS_OF_21K_P = ("imagenet21k_train", "imagenet21k_val", "imagenet21k_small_classes")


def read_class_list(name_or_file: str) -> list[str]:
    if name_or_file not in WNID_LISTS:
        return list(dict.fromkeys(read_entries(Path(name_or_file))))
    name, sha256 = WNID_LISTS[name_or_file]
    url = f"{LISTS_URL}/{name}"
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            data = response.read()
    except OSError as error:
        raise InputError(f"could not download {url} ({error}). Give a copy of it to --classes.") from None
    if hashlib.sha256(data).hexdigest() != sha256:
        raise InputError(f"{url} came with the wrong SHA-256. Give a sound copy of it to --classes.")
    return data.decode().split()


def locate_classes(source: Path) -> dict[str, list[Path]]:
    """Class -> its folders, or else its tar. Nothing inside them is listed: ImageNet-21k has 14 million files."""
    source = source / "imagenet21k_resized" if (source / "imagenet21k_resized").is_dir() else source
    roots = [source / name for name in FOLDERS_OF_21K_P if (source / name).is_dir()] or [source]
    entries = [entry for root in roots for entry in sorted(root.iterdir()) if not folders.is_hidden(entry.name)]
    places: dict[str, list[Path]] = {}
    for folder in filter(Path.is_dir, entries):
        places.setdefault(folder.name, []).append(folder)
    return {entry.stem: [entry] for entry in entries if entry.suffix == ".tar"} | places


def unpack(archive: Path, folder: Path, limit: int | None) -> list[str]:
    """Copy out a tar's first photos by name. Only a member's last name is used, so none can land elsewhere."""
    try:
        with tarfile.open(archive, "r:") as tar:
            members = [member for member in tar if member.isfile() and is_photo(member.name)]
            members = [member for member in members if not any(map(folders.is_hidden, Path(member.name).parts))]
            chosen = sorted(members, key=lambda member: member.name)[:limit]
            paths = [folder / Path(member.name).name for member in chosen]
            if len(set(paths)) < len(paths):
                raise InputError(f"{archive} holds several photos of one name. Unpack it yourself.")
            for member, path in zip(chosen, paths, strict=True):
                files.write_bytes(path, tar.extractfile(member).read())  # type: ignore[union-attr]
    except tarfile.TarError as error:
        raise InputError(f"{archive} is damaged ({error}). Download it again.") from None
    return [str(path) for path in paths]


def missing_classes(source: Path, wanted: Sequence[str], present: Container[str], allowed: bool) -> list[str]:
    if (missing := [label for label in wanted if label not in present]) and not allowed:
        lack = f"{source} lacks {len(missing)} of the classes: {' '.join(missing)}."
        raise InputError(f"{lack} Add them, or pass --allow-missing.")
    return missing


def read_pool(
    source: Path, wanted: Sequence[str] | None, per_class: int | None, unpack_to: Path, allow_missing: bool
) -> Classes:
    """Class -> its first `per_class` photos in plain string order, which is how PASCL picks ImageNet-1k-OOD."""
    if source.is_dir():
        places, listed = locate_classes(source), {UNLABELLED: folders.scan(source)[0]}
    else:
        places, listed = {}, folders.photos_by_class(source)
    if missing := missing_classes(source, wanted or (), {*places, *listed}, allow_missing):
        warn(f"{source} lacks {' '.join(missing)}.")

    pool = {}
    for label in tqdm(sorted(wanted or {*places, *listed}), desc="listing", unit="class", leave=False, disable=None):
        paths = listed.get(label, [])
        for place in places.get(label, []):
            paths = paths + (folders.walk(place) if place.is_dir() else unpack(place, unpack_to / label, per_class))
        if paths:
            pool[label] = sorted(paths, key=os.path.basename)[: per_class if label else None]
    if not pool:
        raise InputError(f"--source {source} holds no photos. Give class folders, one tar a class, or plain photos.")
    return pool
