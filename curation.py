"""The rules by which build_aux.py drops photos from a pool. Each gives path -> (reason, detail)."""

import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from class_names import WNID, comparable, synonyms
from cli import first_few, warn
from features import FeatureSource
from vocabulary import nouns, word_features

Classes = dict[str, list[str]]  # class, or "" for none -> photos
Drops = dict[str, tuple[str, str]]

MIN_PHOTOS_FOR_A_CLASS_VERDICT = 5
FOLDERS_THAT_NAME_NO_CLASS = ("", "images", "train", "val", "test")


def without(pool: Classes, drops: Drops) -> Classes:
    return {label: kept for label, paths in pool.items() if (kept := [path for path in paths if path not in drops])}


def aliases(label: str) -> set[str]:
    return {comparable(name) for name in (label, *synonyms(label))}


def tested_labels(tests: Sequence[Classes]) -> list[str]:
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
    """Classes that have the wnid, the name or a WordNet synonym of an ID or OOD class."""
    tested = {alias: label for label in (*id_names, *tested_labels(tests)) for alias in aliases(label)}
    drops: Drops = {}
    for label, paths in pool.items():
        if hits := aliases(label) & tested.keys():
            drops |= dict.fromkeys(paths, ("same class", tested[min(hits)]))
    return drops


@dataclass
class Look:
    """What CLIP makes of one photo of the pool."""

    nearest_photo: str  # among all test photos
    cosine: float
    ood_cosine: float  # to the nearest photo of an --ood set
    likeliest_class: str = ""  # among the tested classes
    probability: float = 0.0  # of all tested classes together, against everyday nouns


def look_at(
    source: FeatureSource,
    pool: Classes,
    tests: Sequence[Classes],
    n_ood_sets: int,
    id_names: list[str],
    with_words: bool,
) -> dict[str, Look | str]:
    """Path -> its Look, or why it cannot be read. `tests` is the ID set, then the --ood sets, then any others."""
    by_set = [[path for paths in classes.values() for path in paths] for classes in tests]
    test_paths = [path for paths in by_set for path in paths]
    ood = slice(len(by_set[0]), sum(map(len, by_set[: 1 + n_ood_sets])))
    test_features = torch.cat(
        [batch.complete()[:, 0] for batch in source.centre_views(test_paths, "test photos", False)]
    )

    labels = tested_labels(tests)
    names = [
        name
        for name in (*id_names, *(synonyms(label)[0] for label in tested_labels(tests[1:])))
        if not WNID.fullmatch(name)
    ]
    names = list(dict.fromkeys(names)) if with_words else []
    if names:
        own_names = [synonyms(label)[0] for label in pool if label not in FOLDERS_THAT_NAME_NO_CLASS]
        words = word_bank(source, names, {alias for label in (*labels, *names) for alias in aliases(label)}, own_names)

    looks: dict[str, Look | str] = {}
    pool_paths = [path for paths in pool.values() for path in paths]
    for batch in source.centre_views(pool_paths, "pool", with_regions=False):
        features = batch.features[:, 0]
        cosines = features @ test_features.T
        best, nearest = cosines.max(dim=1)
        ood_best = cosines[:, ood].amax(dim=1) if n_ood_sets else best
        columns = [[test_paths[index] for index in nearest.tolist()], best.tolist(), ood_best.tolist()]
        if names:
            probabilities = (source.backbone.logit_scale * features @ words.T).softmax(dim=1)[:, : len(names)]
            columns += [
                [names[index] for index in probabilities.argmax(dim=1).tolist()],
                probabilities.sum(dim=1).tolist(),
            ]
        looks |= {path: Look(*values) for path, *values in zip(batch.paths, *columns, strict=True)}
        looks |= {path: str(error) for path, error in batch.errors.items()}
    return looks


def word_bank(source: FeatureSource, names: list[str], taken: set[str], pool_names: list[str]) -> Tensor:
    """Features of the tested classes, then of every noun and pool class that is not one of their names."""
    everyday = nouns()
    extra = sorted({name.lower() for name in pool_names} - set(everyday))
    others = torch.cat([word_features(source, words) for words in (everyday, extra) if words])
    return torch.cat(
        [word_features(source, names), others[[comparable(word) not in taken for word in everyday + extra]]]
    )


def by_looks(pool: Classes, looks: dict[str, Look | str], max_probability: float, max_cosine: float) -> Drops:
    drops: Drops = {}
    for label, paths in pool.items():
        alike = []
        for path in paths:
            if isinstance(look := looks[path], str):
                drops[path] = "unreadable", look
            elif look.cosine > max_cosine:
                drops[path] = "near-duplicate", f"{look.nearest_photo} (cosine {look.cosine:.3f})"
            elif look.probability > max_probability:
                drops[path] = "look-alike", f"{look.likeliest_class} (probability {look.probability:.2f})"
                alike.append(look.likeliest_class)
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
