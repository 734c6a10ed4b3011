"""Score histograms, ROC curves, sweeps, training curves and pictures of regions and boxes."""

import io
import textwrap
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from apt_ood import files
from apt_ood.scoring.metrics import roc

font_manager.fontManager.addfont(
    str(distribution("noto-cjk-sans-otc").locate_file("noto_cjk_sans_otc/NotoSansCJK-Regular.ttc"))
)
matplotlib.rcParams["font.family"] = ["DejaVu Sans", "Noto Sans CJK JP"]  # the second has Chinese and Korean too
matplotlib.rcParams["text.parse_math"] = False  # a $ in a folder's name is a $
matplotlib.rcParams["pdf.fonttype"] = 42  # publishers refuse Type 3 fonts
COLUMNS = 4

ScoresBySet = Mapping[str, np.ndarray]  # "id" and each OOD set


def panels(count: int, columns: int = COLUMNS, size: tuple[float, float] = (3.8, 3.0)) -> tuple[Figure, list[Any]]:
    columns = min(columns, count)
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def wrapped(title: str, width: int = 24) -> str:
    """A Chinese character is as wide as two letters."""
    is_wide = any(unicodedata.east_asian_width(character) in "WF" for character in title)
    return textwrap.fill(title, width // 2 if is_wide else width)


def render(figure: Figure, kind: str = "png") -> bytes:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the fonts lack
        undated = {"CreationDate": None} if kind == "pdf" else None
        figure.savefig(buffer := io.BytesIO(), format=kind, dpi=110, metadata=undated)
    return buffer.getvalue()


def save(figure: Figure, path: Path) -> None:
    files.write_bytes(path, render(figure))


def save_for_print(figure: Figure, path: Path) -> None:
    """As a PNG, and as a PDF beside it."""
    save(figure, path)
    files.write_bytes(path.with_suffix(".pdf"), render(figure, "pdf"))


def draw_histogram(axis: Any, sets: ScoresBySet, id_label: str) -> None:
    edges = np.histogram_bin_edges(np.concatenate(list(sets.values())), bins=30)
    axis.hist(sets["id"], edges, density=True, color="0.8", label=id_label)
    for index, name in enumerate(name for name in sets if name != "id"):
        axis.hist(sets[name], edges, density=True, histtype="step", color=f"C{index}", label=wrapped(name, 30))
    axis.set(yticks=[])


def histograms(scores: Mapping[str, ScoresBySet], score_name: str, path: Path) -> None:
    figure, axes = panels(len(scores))
    for axis, (method, sets) in zip(axes, scores.items(), strict=True):
        draw_histogram(axis, sets, "ID")
        axis.set(title=wrapped(method, 36), xlabel=score_name)
        axis.locator_params(axis="x", nbins=4)
    axes[0].legend(fontsize="small")
    save_for_print(figure, path)


def roc_curves(scores: Mapping[str, ScoresBySet], score_name: str, path: Path) -> None:
    ood_sets = [name for name in next(iter(scores.values())) if name != "id"]
    figure, axes = panels(len(ood_sets))
    for axis, name in zip(axes, ood_sets, strict=True):
        for method, sets in scores.items():
            axis.plot(*(100 * rate for rate in roc(sets["id"], sets[name])), label=method, linewidth=1)
        axis.axhline(95, color="0.6", linestyle=":")
        axis.set(title=wrapped(f"{name}, {score_name}", 36), xlabel="OOD accepted, %", ylabel="ID accepted, %")
    axes[0].legend(fontsize="x-small")
    save_for_print(figure, path)


def threshold_and_trade_off(scores: ScoresBySet, threshold: float, accept: float, ranks: ScoresBySet) -> bytes:
    """A PNG. `ranks` are, for each unknown photo of a set, the share of known photos that score lower."""
    figure, (left, *right) = panels(2 if ranks else 1, size=(5, 3.4))
    draw_histogram(left, scores, "known")
    left.axvline(threshold, color="black", label="threshold")
    left.set(xlabel="score: unknown to the left of the threshold")
    left.legend(fontsize="small")
    for axis in right:
        accepts = np.linspace(min(0.7, accept), 0.999, 300)
        for name, each in ranks.items():
            style = (
                {"color": f"C{list(scores).index(name) - 1}"} if name in scores else {"color": "0.3", "linestyle": "--"}
            )
            axis.plot(accepts, 100 * (each[:, None] <= 1 - accepts).mean(axis=0), label=wrapped(name, 30), **style)
        axis.axvline(accept, color="black")
        axis.set(xlabel="--accept", ylabel="unknown photos rejected, %", ylim=(0, 102))
        axis.legend(fontsize="small")
    return render(figure)


def suits_log_axis(values: Sequence[Any]) -> bool:
    """Whether these are positive numbers that a log axis spaces more evenly."""
    if len(values) < 3 or not all(isinstance(value, int | float) and value > 0 for value in values):
        return False
    linear, logarithmic = np.diff(sorted(values)), np.diff(np.log(sorted(values)))
    return bool(logarithmic.std() / logarithmic.mean() < linear.std() / linear.mean())


def sweep(curves: Mapping[str, Mapping[str, Mapping[Any, Sequence[float]]]], flag: str, path: Path) -> None:
    """`curves` is OOD set -> method -> the flag's value -> FPR95 of each seed."""
    figure, axes = panels(len(curves))
    for axis, (name, methods) in zip(axes, curves.items(), strict=True):
        for method, points in methods.items():
            values = sorted(points)
            deviations = [np.std(points[value], ddof=min(1, len(points[value]) - 1)) for value in values]
            means = [np.mean(points[value]) for value in values]
            axis.errorbar(values, means, deviations, marker="o", capsize=3, label=method)
        axis.set(title=wrapped(name, 36), xlabel=flag, ylabel="FPR95, %")
        if suits_log_axis(values):
            axis.set(xscale="log", xticks=values, xticklabels=[f"{value:g}" for value in values])
            axis.minorticks_off()
    axes[0].legend(fontsize="small")
    save_for_print(figure, path)


def training_curves(logs: Mapping[str, Sequence[Sequence[Mapping[str, float]]]], path: Path) -> None:
    """`logs` is method -> each run's log.jsonl. A panel for each loss term and the accuracy, a line for each run."""
    logged = dict.fromkeys(name for runs in logs.values() for log in runs for name in log[0])
    terms = [name for name in logged if name not in ("epoch", "lr", "aux_skipped", "seconds")]
    figure, axes = panels(len(terms))
    for axis, term in zip(axes, terms, strict=True):
        for index, (method, runs) in enumerate(logs.items()):
            for log in runs:
                curve = [row["epoch"] for row in log], [row.get(term, np.nan) for row in log]
                axis.plot(*curve, ".-", color=f"C{index}", label=method if log is runs[0] else None, lw=1, ms=2)
        axis.set(title=term, xlabel="epoch")
    axes[0].legend(fontsize="x-small")
    save_for_print(figure, path)


def regions(columns: Sequence[tuple[np.ndarray, Mapping[str, np.ndarray]]], path: Path) -> None:
    """A column for each photo: its pixels under each titled mask [regions], dimmed where the mask is near 0."""
    rows = len(columns[0][1])
    lines = max(wrapped(title).count("\n") + 1 for _, masks in columns for title in masks)
    figure, axes = panels(rows * len(columns), len(columns), size=(2.4, 2.4 + 0.24 * lines))
    for column, (pixels, masks) in enumerate(columns):
        for row, (title, mask) in enumerate(masks.items()):
            grid = round(len(mask) ** 0.5)
            cells = np.arange(len(pixels)) * grid // len(pixels)
            brightness = 0.2 + 0.8 * mask.reshape(grid, grid)[cells][:, cells, None]
            axis = axes[row * len(columns) + column]
            axis.imshow((pixels * brightness).astype(np.uint8))
            axis.set_anchor("S")  # so that a long title has all the room above
            axis.set_title(wrapped(title), fontsize="medium")
            axis.axis("off")
    save(figure, path)


def boxes(pictures: Sequence[tuple[np.ndarray, Mapping[str, np.ndarray]]], classes: Sequence[str], path: Path) -> None:
    """Each photo with its detections: green with their class, or red if not `known`."""
    figure, axes = panels(len(pictures), size=(3.8, 3.0) if pictures[1:] else (8, 6))
    for axis, (pixels, found) in zip(axes, pictures, strict=True):
        axis.imshow(pixels)
        axis.axis("off")
        verdicts = found.get("known", np.ones(len(found["box"])))
        for (left, top, right, bottom), label, known in zip(found["box"], found["label"], verdicts, strict=True):
            colour, name = ("limegreen", classes[label]) if known else ("red", "unknown")
            axis.add_patch(Rectangle((left, top), right - left, bottom - top, fill=False, color=colour, linewidth=2))
            axis.text(left, top, name, va="top", fontsize="small", bbox={"color": colour, "pad": 1})
    save(figure, path)
