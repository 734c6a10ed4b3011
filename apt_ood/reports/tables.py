"""The rows of results.json -> means and deviations over seeds, as text, Markdown, CSV and LaTeX."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from apt_ood.errors import printable

FORMAT = 1  # of results.json
METRICS = ("fpr95", "auroc", "aupr", "id_accuracy", "fpr95_ood_positive")
OOD_POSITIVE = "FPR95 with OOD as the positive class, as OpenOOD reports it: ID photos rejected where 95% of OOD are."
LEGEND = "FPR95 / AUROC in percent, with ID as the positive class; mean ± sample deviation over the runs."
TITLES = {
    **{"sct": "SCT", "locoop": "LoCoOp", "coop": "CoOp", "idlike": "IDLike"},
    **{"apt": "APT", "foreground": "Fore", "oe": "OE", "energy": "EnergyOE", "mcm": "MCM", "glmcm": "GL-MCM"},
    **{"negwords": "NegWords", "openset": "Open-set", "openset_clip": "Open-set, CLIP alone"},
    **{"aplgos": "APLGOS", "vos": "VOS", "gallop": "GalLoP", "lsn": "LSN", "maxlogit": "MaxLogit"},
}
LATEX_SPECIALS = {character: f"\\{character}" for character in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}"},
}
BOLD = "\ufdd0{}\ufdd1"  # noncharacters, which pass through the escaping of names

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


def score_title(score: str) -> str:
    return "Energy" if score == "energy" else TITLES.get(score, score)  # as a loss, that is EnergyOE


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


def columns(sets: Sequence[str], hard: Sequence[str]) -> dict[str, list[str]]:
    """Title -> the sets whose mean it is. Two or more sets that are not `hard` get an average, and so do hard ones."""
    groups = {"": [name for name in sets if name not in hard], "hard, ": [name for name in sets if name in hard]}
    titles: dict[str, list[str]] = {}
    for prefix, group in groups.items():
        titles |= {name: [name] for name in group} | ({f"{prefix}average of {len(group)}": group} if group[1:] else {})
    return titles


def summarise(
    results: Sequence[dict[str, Any]], hard: Sequence[str] = (), published: Published | None = None
) -> list[Row]:
    """A row for each method and score."""
    rows: dict[tuple[str, str], Row] = {}
    for result in results:
        key = result["method"], result["score"]
        values = rows.setdefault(key, Row(*key, {})).values.setdefault(result["ood"], {})
        for metric in METRICS:
            values.setdefault(metric, []).extend([] if result.get(metric) is None else [result[metric]])
    for row in rows.values():
        row.values = {
            title: {
                metric: list(map(statistics.fmean, zip(*(row.values[name][metric] for name in group), strict=True)))
                for metric in METRICS
            }
            for title, group in columns(list(row.values), hard).items()
        }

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


def as_cells(table: Sequence[Row], metrics: Sequence[str] = METRICS[:2], bold: str = "{}") -> list[list[str]]:
    """`bold` marks each column's best measured figure."""
    sets = list(table[0].values)

    def cell(row: Row, ood: str, metric: str) -> str:
        if not (values := row.values.get(ood, {}).get(metric)):
            return ""
        if row.from_paper:
            return figure(values, 2)
        means = [statistics.fmean(each.values[ood][metric] or values) for each in table if not each.from_paper]
        best = min(means) if metric.startswith("fpr") else max(means)
        return bold.format(figure(values)) if figure([best]) == figure([statistics.fmean(values)]) else figure(values)

    cells = [["Method", "Score", "Runs", *sets, "Accuracy"]]
    for row in table:
        figures = [" / ".join(filter(None, (cell(row, ood, metric) for metric in metrics))) for ood in sets]
        runs = "paper" if row.from_paper else str(row.runs)
        cells.append([row.method, score_title(row.score), runs, *figures, cell(row, sets[0], "id_accuracy")])
    return cells


def align(cells: Sequence[Sequence[str]]) -> str:
    """Columns for a terminal, with no control character left in them."""
    cells = [list(map(printable, row)) for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def as_text(table: Sequence[Row]) -> str:
    return f"{align(as_cells(table))}\n{LEGEND}"


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$#!@:])", r"\\\1", text)


def as_markdown(cells: Sequence[Sequence[str]], legend: str) -> list[str]:
    header, *body = ("| " + " | ".join(escape_markdown(" ".join(cell.split())) for cell in row) + " |" for row in cells)
    return [header, "|---" * len(cells[0]) + "|", *body, "", legend]


def as_latex(cells: Sequence[Sequence[str]], legend: str) -> list[str]:
    escapes = str.maketrans(LATEX_SPECIALS | {BOLD[0]: r"\textbf{", BOLD[-1]: "}"})
    header, *body = (" & ".join(" ".join(cell.split()).translate(escapes) for cell in row) + r" \\" for row in cells)
    begin = r"\begin{tabular}{ll" + "c" * (len(cells[0]) - 2) + "}"
    rules = [r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
    return [f"% {legend}", r"% Needs \usepackage{booktabs}.", begin, *rules, r"\end{tabular}"]


def as_csv(table: Sequence[Row]) -> tuple[list[str], list[list[object]]]:
    header = ["method", "score", "source", "runs", "ood", *(metric + end for metric in METRICS for end in ("", "_std"))]
    return header, [
        [row.method, row.score, *(("paper", None) if row.from_paper else ("measured", row.runs)), ood]
        + [number for metric in METRICS for number in mean_and_deviation(values.get(metric, []))]
        for row in table
        for ood, values in row.values.items()
    ]
