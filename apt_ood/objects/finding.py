"""Boxes on photos: from a finished detector, or from another program's results."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from apt_ood import processes, runs
from apt_ood.data.lists import comparable
from apt_ood.errors import InputError
from apt_ood.objects.aplgos import new_detector
from apt_ood.objects.box_metrics import Boxes
from apt_ood.objects.sets.coco import read_results
from apt_ood.objects.sets.scenes import Scene, indices_by_name, load_photo


def read_run(folder: Path) -> dict[str, Any]:
    if not (folder / runs.DETECTOR).is_file():
        raise InputError(f"{folder} has no {runs.DETECTOR}. Give the --output of a train_aplgos.py that finished.")
    run = runs.load(folder / runs.DETECTOR)
    if "origin" not in run:  # format 1 has the digests of its inputs in run.json alone
        inputs = runs.started_settings(folder) if (folder / runs.SETTINGS).exists() else None
        run["origin"] = {"train": runs.digest(inputs | {"flags": None} if inputs else folder)[: runs.SHORT]}
    return run


class Finder:
    def __init__(self, run: dict[str, Any], device: torch.device) -> None:
        self.detector, self.device = new_detector(run["flags"], len(run["classes"]), run["text_width"]), device
        self.detector.load_state_dict(run["state"])
        self.detector.to(device).eval()

    @torch.no_grad()
    def __call__(self, scenes: Sequence[Scene]) -> list[Boxes]:
        share = []
        for scene in processes.progress(processes.my_share(scenes), desc="boxes", unit="photo", leave=False):
            boxes = self.detector.boxes.detect(load_photo(scene.path).to(self.device))
            boxes["score"] = self.detector.score(boxes.pop("features"))
            share.append({column: values.cpu().numpy() for column, values in boxes.items()})
        return [boxes for share in processes.gather(share) for boxes in share]


def foreign_boxes(
    file: Path, scenes: Sequence[Scene], categories: dict[str, str] | None = None, classes: Sequence[str] = ()
) -> list[Boxes]:
    """With `categories`, by id, each box gets its label among `classes`."""
    found, indices = read_results(file, scenes), indices_by_name(classes)
    labels = {key: indices[comparable(name)] for key, name in (categories or {}).items() if comparable(name) in indices}
    for boxes in found:
        keys, boxes["top_probability"] = boxes.pop("category").tolist(), boxes["probability"]
        if categories is not None:
            if others := [key for key in keys if key not in labels]:
                raise InputError(f"{file} has boxes of the category {others[0]}, which is no class of the --id JSON.")
            boxes["label"] = np.array([labels[key] for key in keys], dtype=int)
    return found


def confident(found: Sequence[Boxes], least: float) -> list[Boxes]:
    return [{name: values[boxes["top_probability"] >= least] for name, values in boxes.items()} for boxes in found]
