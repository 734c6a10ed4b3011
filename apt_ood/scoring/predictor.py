"""A trained run as a function from photos to class, score and verdict. predict.py is its command line."""

import hashlib
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from apt_ood import files, runs
from apt_ood.cli import DEFAULT_ACCEPT
from apt_ood.data import folders, photos
from apt_ood.data.class_names import match_classes
from apt_ood.data.features import Batch
from apt_ood.data.folders import Classes, all_photos
from apt_ood.data.lists import UNLABELLED
from apt_ood.errors import InputError, first_few
from apt_ood.scoring import calibration
from apt_ood.scoring.open_set import joined
from apt_ood.scoring.scorer import NOT_FINITE, from_run, open_for

THRESHOLDS, THRESHOLDS_FORMAT = "thresholds.json", 1
MOST_SURPRISE = 0.25  # share of unlabelled calibration photos, beyond the promised, that the old threshold may reject
VERDICT_COLUMNS = ["path", "prediction", "score", "known", "error"]
WRITING = threading.Lock()

Photo = (
    str | os.PathLike | bytes | bytearray | memoryview | Image.Image | np.ndarray
)  # a path may be a folder or a list
Photos = Photo | Iterable[Photo]


@dataclass
class Prediction:
    path: str  # or "photo 3", for the third given if it was not a file
    prediction: str | None = None  # the likeliest class, even of an unknown photo
    score: float | None = None
    known: bool | None = None  # None without a threshold
    error: str | None = None  # why the photo could not be read
    probabilities: dict[str, float] = field(default_factory=dict)  # of each class, if it is of one at all
    nearest: str | None = None  # the most similar training photo, where it lay when the run was trained
    embedding: np.ndarray | None = field(default=None, repr=False, compare=False)  # unit; CLIP's part comes first


def as_sets(given: Photos) -> Iterator[tuple[str, Classes]]:
    """Each folder, list or single photo, with its photos by class."""
    is_one = isinstance(given, Photo) and getattr(given, "ndim", 0) != 4  # a stack of arrays is several
    for number, each in enumerate([given] if is_one else given, start=1):  # type: ignore[arg-type]
        name = os.fspath(each) if isinstance(each, str | os.PathLike) else photos.InMemory(f"photo {number}", each)
        is_set = not isinstance(name, photos.InMemory) and os.path.exists(name) and folders.is_set(Path(name))
        yield name, folders.photos_by_class(Path(name)) if is_set else {UNLABELLED: [name]}


class Predictor:
    """Threads may share one."""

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
        fitted = [*self.run.open_set, *["negwords"] * bool(self.run.negative_words), "glmcm"]
        self.score = score or next(name for name in fitted if (name, second_encoder) != ("openset", "none"))
        calibrated = self.stored_thresholds().get(self.score)
        self.threshold: float | None = calibrated["threshold"] if calibrated else None
        model = {"backbone": backbone, "activation": activation, "device": device, "precision": precision}
        model["second_encoder"] = second_encoder if self.score == "openset" else "none"
        model["stored_precision"] = calibrated.get("precision", runs.Run.precision) if calibrated else None
        self.source = open_for([self.run], cache=cache and Path(cache), cache_gb=cache_gb, **model)
        self.scorer = from_run(self.source, self.run, str(run))
        if self.score not in self.scorer.score_names:
            available = dict.fromkeys([*self.scorer.score_names, *self.run.open_set])
            raise InputError(f"--score {self.score} cannot be had here. This run has {', '.join(available)}.")
        self.scorer.score_names, self.is_open_set = [self.score], self.score in self.scorer.open_set
        self.source.encoders(False, self.is_open_set)  # laid out now, rather than by each thread
        self.encoders = ["clip", "siglip"] if self.score == "openset" else ["clip"]
        stored, place = self.run.train_embeddings, self.source.backbone.device
        self.train_embeddings = joined(stored, self.encoders).to(place) if stored else None

    def stored_thresholds(self) -> dict[str, Any]:
        """By score. Thresholds of another prompt mean nothing for this one."""
        if not (self.folder / THRESHOLDS).exists():
            return {}
        stored = runs.read_record(self.folder / THRESHOLDS)
        return stored["scores"] if stored["prompt_sha256"] == self.prompt_digest else {}

    def _judge(self, batch: Batch) -> Iterator[Prediction]:
        (scores, logits), embeddings = self.scorer(batch)[self.score], joined(batch.descriptors, self.encoders)
        if not scores.isfinite().all():
            raise InputError(NOT_FINITE)
        names, nearest = self.scorer.display_names, [None] * len(scores)
        if self.train_embeddings is not None:
            nearest = [
                self.run.train_paths[row] for row in (embeddings @ self.train_embeddings.T).argmax(dim=1).tolist()
            ]
        columns = batch.paths, scores.tolist(), logits.softmax(dim=1).tolist(), nearest, embeddings.cpu().numpy()
        for path, score, shares, neighbour, embedding in zip(*columns, strict=True):
            known, by_class = (
                None if self.threshold is None else score >= self.threshold,
                dict(zip(names, shares, strict=True)),
            )
            yield Prediction(str(path), names[np.argmax(shares)], score, known, None, by_class, neighbour, embedding)

    def stream(self, paths: Photos) -> Iterator[Prediction]:
        """As predict(), without holding all the results."""
        return self._stream([path for _, classes in as_sets(paths) for path in all_photos(classes)])

    def _stream(self, paths: list[str]) -> Iterator[Prediction]:
        waiting = deque(paths)
        for batch in self.source.centre_views(paths, "photos", not self.is_open_set, describe=self.is_open_set):
            results = deque(self._judge(batch) if batch.paths else ())
            while waiting and (results or waiting[0] in batch.errors):
                path = waiting.popleft()
                yield (
                    Prediction(str(path), error=str(batch.errors[path])) if path in batch.errors else results.popleft()
                )

    def predict(self, paths: Photos) -> list[Prediction]:
        """A result for each photo, in order. One that cannot be read gets an `error`."""
        return list(self.stream(paths))

    def _held_out(self, given: Photos) -> dict[str, bool]:
        """Path -> whether a folder or list calls it a known class. One that calls it another class is refused."""
        vouched: dict[str, bool] = {}
        for source, classes in as_sets(given):
            named = {label: paths for label, paths in classes.items() if label and paths}
            if len(named) == 1 and os.path.isfile(source) and Path(all_photos(named)[0]).parent.name in named:
                named = {}  # a list of one folder's photos names no class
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

    def calibrate(self, paths: Photos, accept: float = DEFAULT_ACCEPT, cross_fit: bool = False) -> float:
        """Set and store the threshold that accepts the share `accept` of photos like these held-out known photos.

        With `cross_fit`, the training photos count too, each scored as if it were left out. That is approximate.
        """
        calibration.check_request(accept, self.folder)
        if cross_fit and self.score != next(iter(self.run.open_set), None):
            raise InputError("only the default open-set score can be cross-fitted. Add held-out photos.")
        vouched = self._held_out(paths)
        photos.check_photos(vouched)
        distinct = {photos.file_digest(path): path for path in vouched}  # a copy is no new evidence
        if seen := [distinct[digest] for digest in self.run.train_digests if digest in distinct]:
            raise InputError(
                f"{len(seen)} calibration photos were trained on, which would set the threshold too high: "
                f"{first_few(seen, 3)}. Use other photos."
            )
        if not cross_fit:
            calibration.rank(len(distinct), accept)
        results = list(map(brief, self._stream(list(distinct.values()))))
        if errors := [result.error for result in results if result.error]:
            raise InputError(f"{first_few(errors)}. Calibrate without them.")
        stored = self.stored_thresholds()
        rejected = sum(result.known is False and not vouched[result.path] for result in results)
        if self.score in stored and rejected > (1 - stored[self.score]["accept"] + MOST_SURPRISE) * len(results):
            raise InputError(
                f"the stored threshold calls {rejected} of these {len(results)} photos unknown, so it stays. "
                "If they are all of known classes, put them in class folders."
            )

        scores = np.array(
            [result.score for result in results] + (self.run.left_out["scores"].tolist() if cross_fit else [])
        )
        threshold = (calibration.approximate_threshold if cross_fit else calibration.threshold)(scores, accept)
        stored[self.score] = {"threshold": threshold, "accept": accept, "photos": len(scores), "approximate": cross_fit}
        stored[self.score]["precision"] = self.source.backbone.precision.name
        record = {"format": THRESHOLDS_FORMAT, "prompt_sha256": self.prompt_digest, "scores": stored}
        with WRITING:
            files.write_json(self.folder / THRESHOLDS, record, in_run=True)
            self.threshold = threshold
        return threshold


def brief(result: Prediction) -> Prediction:
    """Without what would fill the memory over many photos and classes."""
    return replace(result, probabilities={}, embedding=result.embedding if result.known is False else None)


def as_row(result: Prediction) -> list[object]:
    known = "" if result.known is None else str(result.known).lower()
    return [result.path, result.prediction or "", result.score, known, result.error or ""]
