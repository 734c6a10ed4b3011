"""Stage 4: tables in Markdown, CSV and LaTeX, differences with intervals, and plots, from eval_glmcm.py's output.

python report.py output/eval --baseline SCT --score glmcm
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="OUT", help="the --output of eval_glmcm.py; the report goes there")
    parser.add_argument("--score", help="the score to plot and compare (default: the one that predict.py uses)")
    parser.add_argument("--hard", nargs="+", default=[], metavar="NAME", help="OOD sets to keep out of the average")
    parser.add_argument("--baseline", metavar="METHOD", help="what differences are taken from (default: the first)")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.before_imports(parse_args)

from typing import Any

from apt_ood import files, runs
from apt_ood.reports import differences, plots, tables
from apt_ood.reports.differences import Comparison, Runs
from apt_ood.reports.reading import read_results, read_scores

DEFAULT_SCORES = ("openset", "openset_clip", "negwords", "glmcm")  # predict.py uses the first that a run has
OWN_SCORES = ("idlike", "lsn")  # of single methods, which are compared beside the chosen one
PLOTS = {"histograms": "Score histograms", "roc": "ROC curves", "training": "Training curves"}
TABLES = ("report.md", "report.csv", "report.tex", "differences.csv", "differences.tex")
OUTPUTS = (*TABLES, *(f"{name}.{kind}" for name in PLOTS for kind in ("png", "pdf")))


def compare(scored: dict[tuple[str, str], Runs], score: str, baseline: str, hard: Sequence[str]) -> list[Comparison]:
    """`scored` is by method and score. Where the baseline lacks a score, it stands with its GL-MCM."""
    keys = [key for key in scored if key[0] != baseline and key[1] in (score, *OWN_SCORES)]
    bases = [(baseline, own if (baseline, own) in scored else "glmcm") for _, own in keys]
    pairs = [(scored[key], scored[base]) for key, base in zip(keys, bases, strict=True)]
    found = differences.intervals(pairs, hard) if pairs else []
    return [Comparison(*key, *base, sets) for key, base, sets in zip(keys, bases, found, strict=True)]


def training_logs(results: Sequence[dict[str, Any]]) -> dict[str, list[list[dict[str, float]]]]:
    """By method, of the runs that are still where they were scored."""
    logs: dict[str, list[list[dict[str, float]]]] = {}
    for run, method in {row["run"]: row["method"] for row in results if row.get("seed") is not None}.items():
        if log := runs.read_log(runs.folder_of(Path(run))):
            logs.setdefault(method, []).append(log)
    return logs


def write_report(
    folder: Path,
    score: str | None = None,
    hard: Sequence[str] = (),
    baseline: str | None = None,
    published: tables.Published | None = None,
    notes: Sequence[str] = (),
    pictures: Sequence[str] = (),
) -> list[tables.Row]:
    results = read_results(folder / "results.json")
    files.prepare([folder / name for name in OUTPUTS])
    sizes = {"ID": results[0]["n_id"]} | {row["ood"]: row["n_ood"] for row in results}
    if unknown := [name for name in hard if name not in sizes]:
        raise InputError(f"--hard {unknown[0]} is none of the sets {', '.join(list(sizes)[1:])}.")
    score = score or next(name for name in DEFAULT_SCORES if any(row["score"] == name for row in results))
    baseline = baseline or results[0]["method"]
    for flag, column, given in [("--score", "score", score), ("--baseline", "method", baseline)]:
        if given not in (present := dict.fromkeys(row[column] for row in results)):
            raise InputError(f"{flag} {given} is not in {folder / 'results.json'}, which has {'; '.join(present)}.")
    scored = read_scores(folder, results, {score, "glmcm", *OWN_SCORES})
    table, comparisons = tables.summarise(results, hard, published), compare(scored, score, baseline, hard)

    first_runs = {method: each[0].scores for (method, own), each in scored.items() if own == score}
    plots.histograms(first_runs, tables.score_title(score), folder / "histograms.png")
    plots.roc_curves(first_runs, tables.score_title(score), folder / "roc.png")
    if logs := training_logs(results):
        plots.training_curves(logs, folder / "training.png")

    notes = ["Photos: " + ", ".join(f"{name} {size:,}" for name, size in sizes.items()) + ".", *notes]
    lines = ["# Results", "", *tables.as_markdown(tables.as_cells(table), tables.LEGEND)]
    lines += [line for note in notes for line in ("", tables.escape_markdown(note))]
    if comparisons:
        cells = differences.as_cells(comparisons)
        lines += ["", "## Differences", "", *tables.as_markdown(cells, differences.LEGEND)]
        files.write_csv(folder / "differences.csv", *differences.as_csv(comparisons))
        files.write_lines(folder / "differences.tex", tables.as_latex(cells, differences.LEGEND))
    if "fpr95_ood_positive" in results[0]:
        cells = tables.as_cells([row for row in table if not row.from_paper], ["fpr95_ood_positive"])
        lines += ["", "## OOD-positive FPR95", "", *tables.as_markdown(cells, tables.OOD_POSITIVE)]
    lines += ["", "## Plots", "", "Scores are those of each method's first run."]
    titles = dict.fromkeys(pictures, "") | {name: title for name, title in PLOTS.items() if logs or name != "training"}
    lines += [line for name, title in titles.items() for line in ("", f"![{title}]({name}.png)")]
    files.write_csv(folder / "report.csv", *tables.as_csv(table))
    files.write_lines(folder / "report.tex", tables.as_latex(tables.as_cells(table, bold=tables.BOLD), tables.LEGEND))
    files.write_lines(folder / "report.md", lines)
    print(f"Wrote {folder / 'report.md'}, with .csv, .tex and plots beside it.")
    return table


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    write_report(args.folder, args.score, args.hard, args.baseline)


if __name__ == "__main__":
    cli.run(main)
