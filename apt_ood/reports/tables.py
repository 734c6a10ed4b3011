"""The rows of results.json -> means and deviations over seeds, as text, Markdown, CSV and LaTeX."""

import re
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from apt_ood.errors import printable

FORMAT = 1  # of results.json
METRICS = ("fpr95", "auroc", "aupr", "id_accuracy")
LEGEND = "FPR95 / AUROC in percent, with ID as the positive class; mean ± sample deviation over the runs."
TITLES = {
    **{"sct": "SCT", "locoop": "LoCoOp", "coop": "CoOp", "idlike": "IDLike"},
    **{"apt": "APT", "foreground": "Fore", "oe": "OE", "energy": "EnergyOE", "mcm": "MCM", "glmcm": "GL-MCM"},
    **{"negwords": "NegWords", "openset": "Open-set", "openset_clip": "Open-set, CLIP alone"},
    **{"aplgos": "APLGOS", "vos": "VOS"},
}
LATEX_SPECIALS = {character: f"\\{character}" for character in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}

Published = Mapping[tuple[str, str], Mapping[str, tuple[float, float]]]  # (method, score) -> set -> FPR95, AUROC


@dataclass
class Row:
    method: str
    score: str
    values: dict[str, dict[str, list[float]]]  # OOD set -> metric -> a value for each run
    from_paper: bool = False

    @property
    def runs(self) -> int:
        return len(next(iter(self.values.values()))["fpr95"])


def method_names(runs: Sequence[tuple[str, dict[str, Any]]], titles: Sequence[str] = ()) -> list[str]:
    """A name for each (run, flags), which two runs share exactly when they differ in the seed and in nothing else.

    The flags include digests of the photos and the code. Runs of one --name may differ in the code.
    """

    def title(run: str, flags: dict[str, Any]) -> str:
        parts = [flags["method"], *([flags["aux_loss"]] if flags.get("aux") else [])] if flags else []
        return flags.get("name") or "+".join(TITLES.get(part, part) for part in parts) or run

    titles, names, taken = titles or [title(*each) for each in runs], [], set()
    for own, (run, flags) in zip(titles, runs, strict=True):
        peers = [other for each, (_, other) in zip(titles, runs, strict=True) if each == own]
        keys = dict.fromkeys(key for peer in peers for key in peer if key not in ("seed", flags.get("name") and "code"))
        telling = [key for key in keys if any(peer.get(key) != flags.get(key) for peer in peers)]
        name = " ".join([own, *(f"{key}={flags.get(key)}" for key in telling)])
        names.append(f"{name} ({run})" if (name, flags.get("seed")) in taken else name)  # a repeat is no further seed
        taken.add((name, flags.get("seed")))
    return names


def summarise(
    results: Sequence[dict[str, Any]], hard: Sequence[str] = (), published: Published | None = None
) -> list[Row]:
    """A row for each method and score. Two or more sets that are not `hard` also get their average."""
    rows: dict[tuple[str, str], Row] = {}
    for result in results:
        key = result["method"], result["score"]
        values = rows.setdefault(key, Row(*key, {})).values.setdefault(result["ood"], {})
        for metric in METRICS:
            values.setdefault(metric, []).extend([] if result[metric] is None else [result[metric]])
    for row in rows.values():
        if len(far := [values for ood, values in row.values.items() if ood not in hard]) > 1:
            by_run = {metric: zip(*(each[metric] for each in far), strict=True) for metric in METRICS}
            average = {metric: list(map(statistics.fmean, by_run[metric])) for metric in METRICS}
            last = {ood: row.values.pop(ood) for ood in hard}
            row.values |= {f"average of {len(far)}": average, **last}

    table = []
    published = dict(published or {})
    for key in [*rows, *(key for key in published if key not in rows)]:
        table += [rows[key]] if key in rows else []
        if key in published:
            figures = {ood: {"fpr95": [fpr95], "auroc": [auroc]} for ood, (fpr95, auroc) in published[key].items()}
            table.append(Row(*key, figures, from_paper=True))
    return table


def mean_and_deviation(values: Sequence[float]) -> tuple[float | None, float | None]:
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def figure(values: Sequence[float], digits: int = 1) -> str:
    return "±".join(f"{number:.{digits}f}" for number in mean_and_deviation(values) if number is not None)


def _cells(table: Sequence[Row]) -> list[list[str]]:
    sets = list(table[0].values)
    cells = [["Method", "Score", "Runs", *sets, "Accuracy"]]
    for row in table:
        digits = 2 if row.from_paper else 1
        pairs = {ood: " / ".join(figure(row.values[ood][name], digits) for name in METRICS[:2]) for ood in row.values}
        accuracy = figure(next(iter(row.values.values())).get("id_accuracy", []))
        runs = "paper" if row.from_paper else str(row.runs)
        score = TITLES.get(row.score, row.score)
        cells.append([row.method, score, runs, *(pairs.get(ood, "") for ood in sets), accuracy])
    return cells


def _join(table: Sequence[Row], separator: str, escape: Callable[[str], str]) -> list[str]:
    return [separator.join(escape(" ".join(cell.split())) for cell in row) for row in _cells(table)]


def align(cells: Sequence[Sequence[str]]) -> str:
    """Columns for a terminal, with no control character left in them."""
    cells = [list(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_text(table: Sequence[Row]) -> str:
    return f"{align(_cells(table))}\n{LEGEND}"


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!@:])", r"\\\1", text)


def as_markdown(table: Sequence[Row]) -> list[str]:
    header, *body = (f"| {line} |" for line in _join(table, " | ", escape_markdown))
    return [header, "|---" * len(_cells(table)[0]) + "|", *body, "", LEGEND]


def as_latex(table: Sequence[Row]) -> list[str]:
    escapes = str.maketrans(LATEX_SPECIALS)
    header, *body = (rf"{line} \\" for line in _join(table, " & ", lambda text: text.translate(escapes)))
    begin = r"\begin{tabular}{ll" + "c" * (len(_cells(table)[0]) - 2) + "}"
    return [f"% {LEGEND}", begin, r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]


def as_csv(table: Sequence[Row]) -> tuple[list[str], list[list[object]]]:
    header = ["method", "score", "source", "runs", "ood", *(metric + end for metric in METRICS for end in ("", "_std"))]
    return header, [
        [row.method, row.score, *(("paper", None) if row.from_paper else ("measured", row.runs)), ood]
        + [number for metric in METRICS for number in mean_and_deviation(values.get(metric, []))]
        for row in table
        for ood, values in row.values.items()
    ]
