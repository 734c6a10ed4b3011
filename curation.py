"""The rules by which build_aux.py drops photos from a pool. Each gives path -> (reason, detail)."""

import os
import statistics
from collections.abc import Sequence

from class_names import WNID, comparable, synonyms
from cli import first_few, warn
from datasets import Classes
from likeness import Look

Drops = dict[str, tuple[str, str]]

MIN_PHOTOS_FOR_A_CLASS_VERDICT = 5
FOLDERS_THAT_NAME_NO_CLASS = ("", "images", "train", "val", "test")
COPY_CORRELATION = 0.85


def without(pool: Classes, drops: Drops) -> Classes:
    return {label: kept for label, paths in pool.items() if (kept := [path for path in paths if path not in drops])}


def aliases(label: str) -> set[str]:
    return {comparable(name) for name in (label, *synonyms(label))}


def class_labels(tests: Sequence[Classes]) -> list[str]:
    return sorted({label for classes in tests for label in classes if label not in FOLDERS_THAT_NAME_NO_CLASS})


def by_exclusion(pool: Classes, lines: Sequence[str]) -> Drops:
    wanted, used, drops = {comparable(line): line for line in lines}, set(), {}
    for label, paths in pool.items() if lines else ():
        names = aliases(label)
        for path in paths:
            own = {comparable(name) for name in (os.path.basename(path), path, os.path.abspath(path))}
            if hits := wanted.keys() & (names | own):
                drops[path] = "excluded", wanted[min(hits)]
                used |= hits
    if unused := [line for name, line in wanted.items() if name not in used]:
        warn(f"--exclude has lines that match nothing in the pool: {first_few(unused)}.")
    return drops


def by_name(pool: Classes, tests: Sequence[Classes], id_names: Sequence[str]) -> Drops:
    """Classes that have the wnid, the name or a WordNet synonym of an ID or OOD class.

    Two wnids are one class only if they are equal: the thresher shark is no threshing machine.
    """
    named = dict(zip(filter(None, tests[0]), id_names, strict=True)) if tests else {}
    words = {label: aliases(label) | aliases(named.get(label, label)) for label in {*named, *class_labels(tests)}}
    for_names = {word: label for label in sorted(words) for word in words[label]}
    for_wnids = {
        word: label for label in sorted(words) for word in ({label} if WNID.fullmatch(label) else words[label])
    }
    drops: Drops = {}
    for label, paths in pool.items():
        tested = for_wnids if WNID.fullmatch(label) else for_names
        if hits := aliases(label) & tested.keys():
            drops |= dict.fromkeys(paths, ("same class", tested[min(hits)]))
    return drops


def look_alike_limit(n_classes: int) -> float:
    """The more classes are tested, the more probability any photo gives them."""
    return 0.01 + n_classes / 10_000


def by_looks(pool: Classes, looks: dict[str, Look | str], limits: Sequence[float], max_cosine: float) -> Drops:
    drops: Drops = {}
    for label, paths in pool.items():
        alike = []
        for path in paths:
            if isinstance(look := looks[path], str):
                drops[path] = "unreadable", look
            elif look.cosine > max_cosine or look.correlation > COPY_CORRELATION:
                drops[path] = "near-duplicate", f"{look.nearest_photo} (pixel correlation {look.correlation:.2f})"
            elif over := [share for share, limit in zip(look.shares, limits, strict=True) if share[1] > limit]:
                name, probability = over[0]
                drops[path] = "look-alike", f"{name} (probability {probability:.2f})"
                alike.append(name)
        if (
            label not in FOLDERS_THAT_NAME_NO_CLASS
            and len(paths) >= MIN_PHOTOS_FOR_A_CLASS_VERDICT
            and 2 * len(alike) > len(paths)
        ):
            verdict = "look-alike class", f"{len(alike)} of its {len(paths)} photos; mostly {statistics.mode(alike)}"
            drops |= {path: verdict for path in paths if path not in drops}
    return drops


def nearest_classes(pool: Classes, looks: dict[str, Look | str], count: int) -> Drops:
    """The `count` classes whose photos have the highest mean cosine to their nearest OOD test photo."""
    cosines = {
        label: [look.ood_cosine for path in paths if isinstance(look := looks[path], Look)]
        for label, paths in pool.items()
        if label
    }
    nearness = {label: statistics.fmean(values) for label, values in cosines.items()}
    chosen = sorted(nearness, key=lambda label: -nearness[label])[: max(count, 0)]
    return {path: ("near an OOD set", f"mean cosine {nearness[label]:.3f}") for label in chosen for path in pool[label]}
