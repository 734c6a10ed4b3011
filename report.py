"""Stage 4: tables in Markdown, CSV and LaTeX, score histograms and ROC curves, from eval_glmcm.py's output.

python report.py output/eval
"""

import argparse
import csv
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from apt_ood import cli
from apt_ood.errors import InputError


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.add_argument("folder", type=Path, metavar="OUT", help="the --output of eval_glmcm.py; the report goes there")
    parser.add_argument("--score", help="the score to plot (default: the one that predict.py uses)")
    parser.add_argument("--hard", nargs="+", default=[], metavar="NAME", help="OOD sets to keep out of the average")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.before_imports(parse_args)

from typing import Any

import numpy as np

from apt_ood import files
from apt_ood.reports import plots, tables

DEFAULT_SCORES = ("openset", "openset_clip", "negwords", "glmcm")  # predict.py uses the first that a run has
OUTPUTS = ("report.md", "report.csv", "report.tex", "histograms.png", "roc.png")


def first_seed_scores(folder: Path, results: Sequence[dict[str, Any]], score: str) -> dict[str, dict[str, np.ndarray]]:
    """Method -> set -> scores, of each method's first run: scores of different runs are on different scales."""
    first_runs: dict[str, str] = {}
    for row in results:
        if row["score"] == score:
            first_runs.setdefault(row["method"], row["run"])
    if not first_runs:
        present = ", ".join(dict.fromkeys(row["score"] for row in results))
        raise InputError(f"--score {score} is not in {folder / 'results.json'}, which has {present}.")
    values: dict[str, dict[str, list[float]]] = {method: defaultdict(list) for method in first_runs}
    methods = {run.removeprefix("'"): method for method, run in first_runs.items()}
    path, remedy = folder / "scores.csv", "Run eval_glmcm.py again, into a new --output."
    with open(
        path, encoding="utf-8-sig", errors="replace", newline=""
    ) as file:  # a spreadsheet may have saved it again
        delimiter = max(",;\t", key=file.readline().count)
        file.seek(0)
        try:
            for row in csv.DictReader(file, delimiter=delimiter):
                if (run := row["run"].removeprefix("'")) in methods:
                    values[methods[run]][row["set"].removeprefix("'")].append(float(row[score].replace(",", ".")))
        except (KeyError, ValueError, AttributeError, csv.Error) as error:
            raise InputError(f"{path} is not as eval_glmcm.py wrote it ({error!r}). {remedy}") from None
    sizes = {"id": results[0]["n_id"]} | {row["ood"].removeprefix("'"): row["n_ood"] for row in results}
    if any({name: len(each) for name, each in sets.items()} != sizes for sets in values.values()):
        raise InputError(f"{path} does not have the photos that results.json counts. {remedy}")
    return {method: {name: np.array(each) for name, each in sets.items()} for method, sets in values.items()}


def read_results(path: Path) -> list[dict[str, Any]]:
    results = files.read_json(path)
    needed = {"run", "method", "score", "ood", "n_id", "n_ood", *tables.METRICS}
    if not (
        results and isinstance(results, list) and all(isinstance(row, dict) and needed <= row.keys() for row in results)
    ):
        raise InputError(f"{path} is not from eval_glmcm.py. Give its --output; eval_aplgos.py prints its own table.")
    return results


def write_report(
    folder: Path,
    score: str | None = None,
    hard: Sequence[str] = (),
    published: tables.Published | None = None,
    notes: Sequence[str] = (),
    pictures: Sequence[str] = (),
) -> list[tables.Row]:
    results = read_results(folder / "results.json")
    files.prepare([folder / name for name in OUTPUTS])
    sizes = {"ID": results[0]["n_id"]} | {row["ood"]: row["n_ood"] for row in results}
    if unknown := [name for name in hard if name not in sizes]:
        raise InputError(f"--hard {unknown[0]} is none of the sets {', '.join(list(sizes)[1:])}.")
    table = tables.summarise(results, hard, published)
    score = score or next(name for name in DEFAULT_SCORES if any(row["score"] == name for row in results))
    scores = first_seed_scores(folder, results, score)
    plots.histograms(scores, tables.TITLES.get(score, score), folder / "histograms.png")
    plots.roc_curves(scores, tables.TITLES.get(score, score), folder / "roc.png")

    notes = ["Photos: " + ", ".join(f"{name} {size:,}" for name, size in sizes.items()) + ".", *notes]
    lines = ["# Results", "", *tables.as_markdown(table)]
    lines += [line for note in notes for line in ("", tables.escape_markdown(note))]
    lines += [line for name in pictures for line in ("", f"![]({name})")]
    lines += ["", "Each method's first run:", "", "![Score histograms](histograms.png)", "", "![ROC curves](roc.png)"]
    files.write_csv(folder / "report.csv", *tables.as_csv(table))
    files.write_lines(folder / "report.tex", tables.as_latex(table))
    files.write_lines(folder / "report.md", lines)
    print(f"Wrote {folder / 'report.md'}, with .csv, .tex and plots beside it.")
    return table


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    write_report(args.folder, args.score, args.hard)


if __name__ == "__main__":
    cli.run(main)
