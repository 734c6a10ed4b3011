"""Which of a user's photos train, calibrate and test. A photo's part follows from its content, not from the others."""

import random
from collections.abc import Set

from apt_ood.data import photos
from apt_ood.data.folders import Classes, all_photos
from apt_ood.errors import InputError

TEST_BELOW, CALIBRATION_BELOW = 0.25, 0.5  # of a photo's lot
FEWEST_TO_HOLD_OUT, FEWEST_TO_TRAIN = 10, 3  # photos of a class

Digests = dict[str, dict[str, str]]  # class -> digest -> path


def distinct_photos(classes: Classes) -> Digests:
    """One of each set of identical files: a copy of a training photo must not end up among the held-out ones."""
    first_seen: dict[str, tuple[str, str]] = {}
    distinct: Digests = {label: {} for label in classes}
    for label, paths in classes.items():
        for path in paths:
            first_label, first_path = first_seen.setdefault(digest := photos.file_digest(path), (label, path))
            if first_label != label:
                raise InputError(f"{first_path} and {path} are one photo in two classes. Remove one.")
            distinct[label][digest] = first_path
    return distinct


def split(classes: Digests, seed: int, tested: Set[str], shots: int | None, needed: int) -> dict[str, Classes]:
    """The digests in `tested` stay test photos. With under `needed` calibration photos, those train instead."""
    parts: dict[str, Classes] = {"train": {}, "calibration": {}, "test": {}}
    for label, paths in classes.items():
        lots = {digest: random.Random(f"{seed} {digest}").random() for digest in paths}
        free = sorted(paths.keys() - tested, key=lots.__getitem__, reverse=True)
        if not free:
            raise InputError(f"all photos of {label} have been test photos, and are never trained on. Add others.")
        sure = free[: FEWEST_TO_TRAIN if len(paths) >= FEWEST_TO_HOLD_OUT else None]
        usable = [digest for digest in free if digest in sure or lots[digest] >= TEST_BELOW]
        train = [digest for digest in usable if digest in sure or lots[digest] >= CALIBRATION_BELOW][:shots]
        test = sorted(paths.keys() - set(usable), key=lots.__getitem__)
        for part, digests in zip(parts.values(), (train, usable[len(train) :], test), strict=True):
            part[label] = [paths[digest] for digest in digests]
    if len(all_photos(parts["calibration"])) < needed:
        for label, train in parts["train"].items():
            usable = train + parts["calibration"][label]
            parts["train"][label], parts["calibration"][label] = usable[:shots], usable[shots or len(usable) :]
    return parts
