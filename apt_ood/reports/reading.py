"""Read back what eval_glmcm.py wrote, even if a spreadsheet has saved it again."""

import csv
import math
from array import array
from collections import defaultdict
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from apt_ood import files
from apt_ood.errors import InputError
from apt_ood.reports.differences import Runs, Scored

NEEDED = {"run", "method", "score", "ood", "n_id", "n_ood", "fpr95", "auroc", "aupr", "id_accuracy"}
REMEDY = "Run eval_glmcm.py again, into a new --output."


def read_results(path: Path) -> list[dict[str, Any]]:
    results = files.read_json(path)
    is_rows = results and isinstance(results, list) and all(isinstance(row, dict) for row in results)
    if not (is_rows and all(row.keys() >= NEEDED for row in results)):
        raise InputError(f"{path} is not from eval_glmcm.py. Give its --output; eval_aplgos.py prints its own table.")
    return results


def read_scores(folder: Path, results: Sequence[dict[str, Any]], wanted: Set[str]) -> dict[tuple[str, str], Runs]:
    """The runs of each method and wanted score, with every set's photos in one order."""
    by_run: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    for result in results:
        if result["score"] in wanted:
            by_run[result["run"].removeprefix("'")][result["score"]] = result
    photos: dict[tuple[str, str, str], array] = defaultdict(lambda: array("d"))  # each photo's score, hit and number
    numbers: dict[str, int] = {}  # of the paths
    path = folder / "scores.csv"
    with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        delimiter = max(",;\t", key=file.readline().count)
        file.seek(0)
        try:
            for row in csv.DictReader(file, delimiter=delimiter):
                run, name = row["run"].removeprefix("'"), row["set"].removeprefix("'")
                number = numbers.setdefault(row["path"], len(numbers))
                for score in by_run.get(run, ()):
                    hit = (
                        row.get(f"{score}_prediction", row["prediction"]) == row["label"] if row["label"] else math.nan
                    )
                    photos[run, score, name].extend([float(row[score].replace(",", ".")), hit, number])
        except (KeyError, ValueError, AttributeError, csv.Error) as error:
            raise InputError(f"{path} is not as eval_glmcm.py wrote it ({error!r}). {REMEDY}") from None

    sizes = {"id": results[0]["n_id"]} | {row["ood"]: row["n_ood"] for row in results}
    scored: dict[tuple[str, str], list[Scored]] = defaultdict(list)
    for run, scores in by_run.items():
        for score, result in scores.items():
            sets = {name: np.reshape(photos[run, score, name.removeprefix("'")], (-1, 3)) for name in sizes}
            if {name: len(each) for name, each in sets.items()} != sizes:
                raise InputError(f"{path} does not have the photos that results.json counts. {REMEDY}")
            sets = {name: each[each[:, 2].argsort()] for name, each in sets.items()}  # its rows may have been sorted
            values = {name: each[:, 0] for name, each in sets.items()}
            scored[result["method"], score].append(Scored(result.get("seed"), values, sets["id"][:, 1]))
    return dict(scored)
