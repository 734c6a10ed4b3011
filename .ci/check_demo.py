"""The demo, with real weights, must tell its classes apart and find the ID class that is planted in its pool."""

import json
import sys
from pathlib import Path

demo = Path(sys.argv[1])
rows = [row for row in json.loads((demo / "results/results.json").read_text()) if row["score"] == "glmcm"]
assert [row["method"] for row in rows[::2]] == ["zero-shot", "SCT", "SCT+APT"], rows
assert all(row["id_accuracy"] > 95 and row["auroc"] > 95 for row in rows), rows
assert "anchor" not in (demo / "aux.txt").read_text()
