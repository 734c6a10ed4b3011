"""The rules by which build_aux.py drops photos from a pool. Each gives path -> (reason, detail)."""

import os
import re
import statistics
from collections.abc import Sequence

from apt_ood.curation import likeness
from apt_ood.curation.likeness import Look
from apt_ood.data.class_names import WNID, synonyms
from apt_ood.data.features import FeatureSource
from apt_ood.data.folders import Classes, all_photos
from apt_ood.data.lists import comparable
from apt_ood.errors import first_few, warn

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
    wanted = {comparable(entry): line for line in lines for entry in (line, *re.split("[,;\t]", line)) if entry}
    used, drops = set(), {}
    for label, paths in pool.items() if lines else ():
        names = aliases(label)
        for path in paths:
            own = {comparable(name) for name in (os.path.basename(path), path, os.path.abspath(path))}
            if hits := wanted.keys() & (names | own):
                drops[path] = "excluded", wanted[min(hits)]
                used |= {wanted[hit] for hit in hits}
    if unused := [line for line in lines if line not in used]:
        warn(f"--exclude has lines that match nothing in the pool: {first_few(unused)}.")
    return drops


def by_name(pool: Classes, tests: Sequence[Classes], id_names: Sequence[str]) -> Drops:
    """Classes that have the wnid, the name or a WordNet synonym of an ID or OOD class.

    Two wnids are one class only if they are equal: the thresher shark is no threshing machine.
    """
    named = dict(zip(filter(None, tests[0]), id_names, strict=True)) if tests else {}
    words = {label: aliases(label) | aliases(named.get(label, label)) for label in {*named, *class_labels(tests)}}
    for_names = {word: label for label in sorted(words) for word in words[label]}
    for_wnids = {word: each for each in sorted(words) for word in ({each} if WNID.fullmatch(each) else words[each])}
    drops: Drops = {}
    for label, paths in pool.items():
        tested = for_wnids if WNID.fullmatch(label) else for_names
        if hits := aliases(label) & tested.keys():
            drops |= dict.fromkeys(paths, ("same class", tested[min(hits)]))
    return drops


def look_at_pool(
    source: FeatureSource, pool: Classes, tests: list[Classes], n_ood: int, id_names: list[str], limit: float | None
) -> tuple[dict[str, Look | str], list[float]]:
    """Each photo's look, and the probabilities of the ID and of the OOD classes above which it is a look-alike."""
    others = [synonyms(label)[0] for label in class_labels(tests[1:]) if label not in tests[0]]
    ood_names = [name for name in dict.fromkeys(others) if name not in id_names and not WNID.fullmatch(name)]
    groups = [names for names in (id_names, ood_names) if names and limit != 1]
    # The more classes are tested, the more probability any photo gives them.
    limits = [0.01 + len(names) / 10_000 if limit is None else limit for names in groups]
    names, pool_names = id_names + ood_names, [synonyms(label)[0] for label in class_labels([pool])] if groups else []
    taken = {alias for label in class_labels(tests) + names for alias in aliases(label)}
    words = likeness.word_bank(source.backbone, names, taken, pool_names) if groups else None
    return likeness.look_at(source, all_photos(pool), list(map(all_photos, tests)), n_ood, groups, words), limits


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
        if label not in FOLDERS_THAT_NAME_NO_CLASS and 2 * len(alike) > len(paths) >= MIN_PHOTOS_FOR_A_CLASS_VERDICT:
            verdict = "look-alike class", f"{len(alike)} of its {len(paths)} photos; mostly {statistics.mode(alike)}"
            drops |= {path: verdict for path in paths if path not in drops}
    return drops


def nearest_classes(pool: Classes, looks: dict[str, Look | str], count: int) -> Drops:
    """The `count` classes whose photos have the highest mean cosine to their nearest OOD test photo."""
    seen = {label: [look for path in pool[label] if isinstance(look := looks[path], Look)] for label in pool if label}
    nearness = {label: statistics.fmean(look.ood_cosine for look in own) for label, own in seen.items()}
    chosen = sorted(nearness, key=lambda label: -nearness[label])[: max(count, 0)]
    return {path: ("near an OOD set", f"mean cosine {nearness[label]:.3f}") for label in chosen for path in pool[label]}
