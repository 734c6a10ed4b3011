"""A program with modules of common names, which uses the installed Predictor before or after importing them."""

import csv
import importlib
import sys

NAMES = ("cli", "files", "features", "runs", "datasets", "tools")

search_path = list(sys.path)
if sys.argv[1] == "host-first":
    for name in NAMES:
        importlib.import_module(name)

from apt_ood import Predictor

with open("verdicts.csv") as file:
    row = next(csv.DictReader(file))
(result,) = Predictor("run").predict(row["path"])
assert abs(result.score - float(row["score"])) < 1e-2 and str(result.known).lower() == row["known"], (result, row)
assert all(importlib.import_module(name).OWNER == "host" for name in NAMES)
assert not [entry for entry in sys.path if entry not in search_path and "apt_ood" in entry]
print(f"Predictor works inside a program, {sys.argv[1]}.")
