"""Each method less a baseline, with paired bootstrap intervals over the test photos and the seeds."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from apt_ood.reports import tables

RESAMPLES = 1000
METRICS = ("fpr95", "auroc", "fpr95_ood_positive", "id_accuracy")
COUNTS_AT_ONCE = 4_000_000
LEGEND = (
    "Differences in points, with 95% intervals from a paired bootstrap over test photos and seeds. "
    "A tuned method with one run shows the photos' part alone."
)


@dataclass
class Scored:
    seed: int | None
    scores: dict[str, np.ndarray]  # "id" first, then each OOD set
    correct: np.ndarray  # of each ID photo: 1, 0, or NaN if it has no label


Runs = Sequence[Scored]  # one method's, under one score
Interval = tuple[float, float, float]  # the difference, and its lower and upper bound


@dataclass
class Comparison:
    method: str
    score: str
    baseline: str
    baseline_score: str
    sets: dict[str, dict[str, Interval]]  # OOD set or average -> metric


def accepted_and_auroc(
    inside: np.ndarray, outside: np.ndarray, inside_counts: np.ndarray, outside_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """metrics.py's FPR95 and AUROC for each resample, given how often it drew each photo: [photos, resamples]."""
    order = inside.argsort()
    below = np.pad(inside_counts[order], ((1, 0), (0, 0))).cumsum(axis=0, dtype=np.float32)
    lower, no_higher = (below[np.searchsorted(inside[order], outside, side)] for side in ("left", "right"))
    accepted = (outside_counts * (no_higher > len(inside) // 20)).mean(axis=0, dtype=float)
    outranked = (outside_counts * (lower + no_higher)).mean(axis=0, dtype=float) / (2 * len(inside))
    return 100 * accepted, 100 - 100 * outranked


def measure(run: Scored, counts: dict[str, np.ndarray]) -> np.ndarray:
    """[OOD sets, METRICS, resamples]."""
    (_, inside), *others = run.scores.items()
    accuracy, rows = 100 * run.correct.astype(np.float32) @ counts["id"] / len(inside), []
    for name, outside in others:
        swapped, _ = accepted_and_auroc(-outside, -inside, counts[name], counts["id"])
        rows.append([*accepted_and_auroc(inside, outside, counts["id"], counts[name]), swapped, accuracy])
    return np.array(rows)


def resample_photos(runs: Runs, generator: np.random.Generator) -> list[np.ndarray]:
    """Each run's measure() on the photos as they are, and then on resamples that all runs share."""
    sizes = {name: len(scores) for name, scores in runs[0].scores.items()}

    def draw(size: int, times: int) -> np.ndarray:
        counts = [np.bincount(generator.integers(size, size=size), minlength=size) for _ in range(times)]
        return np.stack(counts, axis=1, dtype=np.float32)

    parts = [[measure(run, {name: np.ones((size, 1), np.float32) for name, size in sizes.items()})] for run in runs]
    block = max(1, COUNTS_AT_ONCE // sum(sizes.values()))
    for start in range(0, RESAMPLES, block):
        counts = {name: draw(size, min(block, RESAMPLES - start)) for name, size in sizes.items()}
        for run, own in zip(runs, parts, strict=True):
            own.append(measure(run, counts))
    return [np.concatenate(own, axis=-1) for own in parts]


def resample_seeds(values: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """[seeds, ...] -> how far their mean may be off, [..., RESAMPLES].

    Resampling a few seeds understates that, as their spread is itself uncertain. So each resample is stretched as
    in Student's t.
    """
    n = len(values)
    shares = generator.multinomial(n, [1 / n] * n, RESAMPLES).T / n - 1 / n
    return np.moveaxis(values, 0, -1) @ shares * np.sqrt(n / generator.chisquare(max(n - 1, 1), RESAMPLES))


def intervals(
    pairs: Sequence[tuple[Runs, Runs]], hard: Sequence[str] = (), seed: int = 0
) -> list[dict[str, dict[str, Interval]]]:
    """For each method and its baseline: OOD set or average -> metric -> interval. Runs of equal seeds are paired."""
    generator = np.random.default_rng(seed)
    runs = {id(run): run for pair in pairs for side in pair for run in side}
    measured = dict(zip(runs, resample_photos(list(runs.values()), generator), strict=True))
    sets = list(pairs[0][0][0].scores)[1:]
    columns = tables.columns(sets, hard)
    means = np.array([[(name in members) / len(members) for name in sets] for members in columns.values()])

    results = []
    for pair in pairs:
        sides = [sorted(side, key=lambda run: run.seed or 0) for side in pair]
        ours, theirs = (
            np.einsum("cs,nsmr->ncmr", means, np.stack([measured[id(run)] for run in side])) for side in sides
        )
        is_paired = [run.seed for run in sides[0]] == [run.seed for run in sides[1]]
        by_seed = [ours - theirs] if is_paired else [ours, -theirs]
        difference = ours.mean(axis=0) - theirs.mean(axis=0)
        draws = difference[..., 1:] + sum(resample_seeds(each[..., 0], generator) for each in by_seed)
        figures = np.stack(
            [difference[..., 0], *np.percentile(draws.clip(-100, 100), [2.5, 97.5], axis=-1)], axis=-1
        ).tolist()
        results.append(
            {name: dict(zip(METRICS, map(tuple, row), strict=True)) for name, row in zip(columns, figures, strict=True)}
        )
    return results


def as_cells(rows: Sequence[Comparison]) -> list[list[str]]:
    def cell(interval: Interval) -> str:
        return "" if np.isnan(interval[0]) else "{:+.1f} [{:+.1f}, {:+.1f}]".format(*interval)

    cells = [["Method", "Score", "Less", *rows[0].sets, "Accuracy"]]
    for row in rows:
        score, theirs = map(tables.score_title, (row.score, row.baseline_score))
        pairs = [f"{cell(each['fpr95'])} / {cell(each['auroc'])}" for each in row.sets.values()]
        accuracy = cell(next(iter(row.sets.values()))["id_accuracy"])
        cells.append([row.method, score, f"{row.baseline}, {theirs}", *pairs, accuracy])
    return cells


def as_csv(rows: Sequence[Comparison]) -> tuple[list[str], list[list[object]]]:
    return ["method", "score", "baseline", "baseline_score", "ood", "metric", "difference", "low", "high"], [
        [row.method, row.score, row.baseline, row.baseline_score, ood, metric, *interval]
        for row in rows
        for ood, metrics in row.sets.items()
        for metric, interval in metrics.items()
        if not np.isnan(interval[0])
    ]
