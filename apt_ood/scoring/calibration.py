"""The threshold between known and unknown, by the conformal rank of held-out ID scores."""

import math
import os
from fractions import Fraction
from pathlib import Path

import numpy as np

from apt_ood.errors import InputError


def check_request(accept: float, folder: Path) -> None:
    """Before the work: whether such a threshold can be had, and stored in this run."""
    if not 0 < accept < 1:
        raise InputError(f"--accept {accept} must lie between 0 and 1, such as 0.95.")
    if not os.access(folder, os.W_OK):
        raise InputError(f"{folder} is read-only, so it cannot store a threshold. Calibrate a copy of it.")


def photos_needed(accept: float) -> int:
    return math.ceil(1 / (1 - Fraction(str(accept)))) - 1  # exact: in floats, 1 - 0.9 is just below a tenth


def rank(count: int, accept: float) -> int:
    """With the k-th lowest of n scores as the threshold, a new ID photo passes with probability 1 - k / (n + 1)."""
    if count < photos_needed(accept):
        raise InputError(
            f"accepting {100 * accept:g}% of known photos needs at least {photos_needed(accept)} different held-out "
            f"photos, and there are {count}. Add photos, or lower --accept."
        )
    return math.floor((count + 1) * (1 - Fraction(str(accept))))


def threshold(scores: np.ndarray, accept: float) -> float:
    """A photo is known if its score is at least this."""
    return float(np.sort(scores)[rank(len(scores), accept) - 1])


def approximate_threshold(scores: np.ndarray, accept: float) -> float:
    """From training photos, each left out of the fit. Scores that are too few for a rank are taken as normal."""
    if len(scores) >= photos_needed(accept):
        return threshold(scores, accept)
    if len(scores) < 3:
        raise InputError("a threshold needs two classes with two different photos each, or more. Add photos.")
    from scipy.stats import t  # slow to import

    return float(scores.mean() - t.ppf(accept, len(scores) - 1) * scores.std(ddof=1) * math.sqrt(1 + 1 / len(scores)))
