"""A trained run as a function from photos to class, score and verdict. predict.py is its command line."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from apt_ood import files, runs
from apt_ood.cli import DEFAULT_ACCEPT
from apt_ood.data import folders, photos
from apt_ood.data.class_names import match_classes
from apt_ood.data.folders import all_photos
from apt_ood.data.lists import UNLABELLED
from apt_ood.errors import InputError, first_few
from apt_ood.scoring import calibration
from apt_ood.scoring.scorer import NOT_FINITE, from_run, open_for

THRESHOLDS, THRESHOLDS_FORMAT = "thresholds.json", 1
MOST_SURPRISE = 0.25  # share of unlabelled calibration photos, beyond the promised, that the old threshold may reject

Paths = str | Path | Iterable[str | Path]


@dataclass
class Prediction:
    path: str
    prediction: str | None = None  # the likeliest class, even of an unknown photo
    score: float | None = None
    known: bool | None = None  # None without a threshold
    error: str | None = None  # why the photo could not be read


class Predictor:
    def __init__(
        self,
        run: str | Path,
        score: str | None = None,
        backbone: str | None = None,
        device: str | None = None,
        precision: str | None = None,
        cache: str | Path | None = None,
        cache_gb: float = 20,
        activation: str | None = None,
        second_encoder: str | None = None,
    ) -> None:
        self.folder = runs.folder_of(Path(run))
        self.run = runs.read_run(self.folder)
        self.prompt_digest = hashlib.sha256((self.folder / runs.PROMPT).read_bytes()).hexdigest()
        options = {"device": device, "precision": precision, "cache": cache and Path(cache), "cache_gb": cache_gb}
        second_encoder = second_encoder if score in (None, "openset") else "none"
        self.source = open_for(
            [self.run], backbone=backbone, activation=activation, second_encoder=second_encoder, **options
        )
        self.scorer = from_run(self.source, self.run, str(run))
        self.score = score or next(iter(self.scorer.open_set), "negwords" if self.run.negative_words else "glmcm")
        if self.score not in self.scorer.score_names:
            available = dict.fromkeys([*self.scorer.score_names, *self.run.open_set])
            raise InputError(f"--score {self.score} cannot be had here. This run has {', '.join(available)}.")
        self.scorer.score_names = [self.score]
        self.threshold: float | None = self._stored_thresholds().get(self.score, {}).get("threshold")

    def _stored_thresholds(self) -> dict[str, Any]:
        """By score. Thresholds of another prompt mean nothing for this one."""
        path = self.folder / THRESHOLDS
        if not path.exists():
            return {}
        stored = runs.read_record(path)
        return stored["scores"] if stored["prompt_sha256"] == self.prompt_digest else {}

    def predict(self, paths: Paths) -> list[Prediction]:
        """One result for each photo file, in order. A photo that cannot be read gets an `error`."""
        names = as_strings(paths)
        results: dict[str, Prediction] = {}
        is_open_set = self.score in self.scorer.open_set
        for batch in self.source.centre_views(names, "photos", with_regions=not is_open_set, describe=is_open_set):
            results |= {path: Prediction(path, error=str(error)) for path, error in batch.errors.items()}
            if not batch.paths:
                continue
            scores, logits = self.scorer(batch)[self.score]
            if not scores.isfinite().all():
                raise InputError(NOT_FINITE)
            for path, score, best in zip(batch.paths, scores.tolist(), logits.argmax(dim=1).tolist(), strict=True):
                known = None if self.threshold is None else score >= self.threshold
                results[path] = Prediction(path, self.scorer.display_names[best], score, known)
        return [results[path] for path in names]

    def _held_out(self, sources: Paths) -> dict[str, bool]:
        """Path -> whether a folder or list calls it a known class. One that calls it another class is refused."""
        vouched: dict[str, bool] = {}
        for source in map(Path, as_strings(sources)):
            classes = folders.photos_by_class(source) if folders.is_set(source) else {UNLABELLED: [str(source)]}
            named = {label: paths for label, paths in classes.items() if label and paths}
            if source.is_file() and len(named) == 1 and Path(all_photos(named)[0]).parent.name in named:
                classes, named = {UNLABELLED: all_photos(classes)}, {}  # a list of one folder's photos names no class
            known = match_classes(list(named), self.run.labels, self.run.class_names)
            if others := [label for label in named if label not in known]:
                raise InputError(
                    f"{source} has classes that the run has not: {first_few(others)}. "
                    f"Calibrate on photos of {first_few(self.run.labels)} alone."
                )
            vouched |= {path: label in known for label, paths in classes.items() for path in paths}
        parents = {path: Path(path).absolute().parent.name for path in vouched}
        known = match_classes(list(set(parents.values())), self.run.labels, self.run.class_names)
        return {path: is_named or parents[path] in known for path, is_named in vouched.items()}

    def calibrate(self, paths: Paths, accept: float = DEFAULT_ACCEPT) -> float:
        """Set and store the threshold that accepts the share `accept` of photos like these held-out ID photos."""
        if not 0 < accept < 1:
            raise InputError(f"--accept {accept} must lie between 0 and 1, such as 0.95.")
        if not os.access(self.folder, os.W_OK):
            raise InputError(f"{self.folder} is read-only, so it cannot store a threshold. Calibrate a copy of it.")
        names = self._held_out(paths)
        photos.check_photos(names)
        distinct = {photos.file_digest(path): path for path in names}  # a copy is no new evidence
        if seen := [distinct[digest] for digest in self.run.train_digests if digest in distinct]:
            raise InputError(
                f"{len(seen)} calibration photos were trained on, which would set the threshold too high: "
                f"{first_few(seen, 3)}. Use other photos."
            )
        calibration.rank(len(distinct), accept)
        results = self.predict(distinct.values())
        if errors := [result.error for result in results if result.error]:
            raise InputError(f"{first_few(errors)}. Calibrate without them.")
        threshold = calibration.threshold(np.array([result.score for result in results]), accept)
        scores = self._stored_thresholds()
        rejected = sum(result.known is False and not names[result.path] for result in results)
        if self.score in scores and rejected > (1 - scores[self.score]["accept"] + MOST_SURPRISE) * len(results):
            raise InputError(
                f"the stored threshold calls {rejected} of these {len(results)} photos unknown, so it stays. "
                "If they are all of known classes, put them in class folders."
            )
        scores[self.score] = {"threshold": threshold, "accept": accept, "photos": len(distinct)}
        stored = {"format": THRESHOLDS_FORMAT, "prompt_sha256": self.prompt_digest, "scores": scores}
        files.write_json(self.folder / THRESHOLDS, stored, in_run=True)
        self.threshold = threshold
        return threshold


def as_strings(paths: Paths) -> list[str]:
    return [str(paths)] if isinstance(paths, str | Path) else [str(path) for path in paths]
