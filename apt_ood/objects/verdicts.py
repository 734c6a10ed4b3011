"""predict.py for boxes: those of a detector run or of a results file, under its own score or the crop score."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchvision.ops import nms

from apt_ood import files, runs
from apt_ood.data import photos
from apt_ood.data.lists import comparable
from apt_ood.errors import InputError, first_few
from apt_ood.objects.box_detector import NMS_IOU
from apt_ood.objects.box_metrics import Boxes, detection_quality
from apt_ood.objects.crops import CropJudge
from apt_ood.objects.finding import Finder, confident, foreign_boxes, read_run
from apt_ood.objects.sets.reading import has_annotations, read_set
from apt_ood.objects.sets.scenes import Scene, indices_by_name, label_scenes
from apt_ood.processes import pick_device
from apt_ood.scoring import calibration
from apt_ood.scoring.predictor import THRESHOLDS, THRESHOLDS_FORMAT

COLUMNS = ["path", "left", "top", "right", "bottom", "prediction", "probability", "score", "known"]
NO_BOXES: Boxes = dict.fromkeys(("box", "label", "probability", "score"), np.empty(0))
LEAST_PROBABILITY = 0.5  # of a box, where no annotations have shown a better one


def one_for_each_object(boxes: Boxes) -> Boxes:
    """A detector gives an object a box for each class that it may be of."""
    kept = nms(*(torch.tensor(boxes[name], dtype=torch.float32) for name in ("box", "probability")), NMS_IOU).numpy()
    return {name: values[kept] for name, values in boxes.items()}


def rows(scenes: Sequence[Scene], found: Sequence[Boxes], classes: Sequence[str]) -> Iterator[list[object]]:
    for scene, boxes in zip(scenes, found, strict=True):
        verdicts = [str(each).lower() for each in boxes["known"]] if "known" in boxes else [""] * len(boxes["box"])
        columns = (boxes[column].tolist() for column in ("box", "label", "probability", "score"))
        for box, label, probability, score, known in zip(*columns, verdicts, strict=True):
            yield [scene.path, *box, classes[label], probability, score, known]


class BoxPredictor:
    """`run` is a detector, which `crops` may judge for; or a crop run, for the boxes of a `results` file."""

    def __init__(self, run: Path, crops: Path | None, results: Path | None, **model: Any) -> None:
        is_detector, self.folder, self.results = (run / runs.DETECTOR).is_file(), run, results
        if (results and is_detector) or (crops and not is_detector):
            raise InputError("--crops goes with a detector's run, and --boxes with a run of --method crops.")
        self.run = read_run(run) if is_detector else {}
        self.finder = Finder(self.run, pick_device(model.get("device"))) if is_detector else None
        self.judge = CropJudge(crops or run, **model) if crops or not is_detector else None
        self.classes = self.judge.classes if self.judge else self.run["classes"]
        if self.run and (
            others := [n for n in self.run["classes"] if comparable(n) not in indices_by_name(self.classes)]
        ):
            raise InputError(
                f"--crops {crops} was not fitted on {first_few(others)}. Fit it on the detector's classes."
            )
        # A threshold holds for one detector and one score.
        digests = [
            photos.file_digest(str(run / runs.DETECTOR)),
            self.judge.digest if self.judge else "",
        ]
        self.key = runs.digest(digests)[:16]
        self.stored = runs.read_record(run / THRESHOLDS)["scores"] if (run / THRESHOLDS).exists() else {}

    def find(self, scenes: Sequence[Scene]) -> list[Boxes]:
        if self.finder:
            return self.finder(scenes)
        if not self.results:
            raise InputError(f"{self.folder} finds no boxes itself. Add --boxes, or give it to a detector as --crops.")
        return foreign_boxes(self.results, scenes)

    def scored(self, scenes: Sequence[Scene], found: Sequence[Boxes], least: float) -> list[Boxes]:
        kept = list(map(one_for_each_object, confident(found, least)))
        return self.judge(scenes, kept) if self.judge else kept

    def calibrate(self, source: Path, accept: float) -> float:
        """On held-out photos with no unknown object. Their annotations, if any, also choose which boxes count."""
        calibration.check_request(accept, self.folder)
        scenes = read_set([source], "test", annotated=has_annotations(source)).scenes
        label_scenes(scenes, self.run.get("classes", self.classes))
        trained = {*self.run.get("train_digests", ()), *(self.judge.train_digests if self.judge else ())}
        if seen := [scene.path for scene in scenes if photos.file_digest(scene.path) in trained]:
            raise InputError(f"{len(seen)} calibration photos were trained on: {first_few(seen, 3)}. Use others.")
        least, is_annotated = LEAST_PROBABILITY, any(scene.boxes for scene in scenes)
        if is_annotated and not (self.finder or self.results):
            ones = [(np.reshape(scene.boxes, (-1, 4)), 1 - np.array(scene.crowds, float)) for scene in scenes]
            found = [{"box": box, "probability": one, "top_probability": one} for box, one in ones]
        else:
            found = self.find(scenes)
        if is_annotated and self.finder:
            least = detection_quality(scenes, found, len(self.run["classes"]))["box_threshold"]
        scores = np.concatenate([boxes["score"] for boxes in self.scored(scenes, found, least)])
        if len(scores) < (needed := calibration.photos_needed(accept)):
            raise InputError(f"--accept {accept} needs {needed} boxes, and {source} gave {len(scores)}. Add photos.")
        threshold = calibration.threshold(scores, accept)
        self.stored[self.key] = {"threshold": threshold, "box_threshold": least, "accept": accept, "boxes": len(scores)}
        files.write_json(self.folder / THRESHOLDS, {"format": THRESHOLDS_FORMAT, "scores": self.stored}, in_run=True)
        return threshold

    def predict(self, scenes: Sequence[Scene]) -> tuple[list[Boxes], dict[str, str]]:
        """Each photo's boxes, with `known` after a calibration; and by path, why a photo could not be read."""
        errors = {scene.path: str(error) for scene in scenes if (error := photos.problem_of(scene.path, True))}
        own, readable = self.stored.get(self.key), [scene for scene in scenes if scene.path not in errors]
        asked = readable if self.finder else scenes  # a results file may have boxes on the others too
        found = [boxes for scene, boxes in zip(asked, self.find(asked), strict=True) if scene.path not in errors]
        found = self.scored(readable, found, own["box_threshold"] if own else LEAST_PROBABILITY)
        judged = (boxes | {"known": boxes["score"] >= own["threshold"]} if own else boxes for boxes in found)
        return [NO_BOXES if scene.path in errors else next(judged) for scene in scenes], errors
