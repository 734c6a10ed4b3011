"""What a prompt sees in a photo's regions."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from apt_ood.data import photos
from apt_ood.reports import plots
from apt_ood.scoring.predictor import Prediction, Predictor


def pixels_and_cosines(predictor: Predictor, paths: Sequence[str]) -> Iterator[tuple[np.ndarray, Tensor]]:
    """Each photo as CLIP sees it, and its cosines [1 + regions, classes]."""
    for batch in predictor.source.centre_views(paths, "regions"):
        prompt, side = predictor.scorer.prompt, predictor.source.backbone.image.resolution
        for path, cosines in zip(batch.paths, prompt.cosines(prompt.features(batch.complete())).cpu(), strict=True):
            yield photos.make_view(photos.read(path), b"", photos.CENTRE, side), cosines


def draw_evidence(predictor: Predictor, pictures: Sequence[tuple[Prediction, Path]]) -> None:
    """For predict.py: each region's largest class probability, whose maximum is the local term of Eq. 4."""
    views = pixels_and_cosines(predictor, [result.path for result, _ in pictures])
    for (result, path), (pixels, cosines) in zip(pictures, views, strict=True):
        evidence = cosines[1:].softmax(dim=1).amax(dim=1).numpy()
        evidence = (evidence - evidence.min()) / max(np.ptp(evidence), 1e-12)
        title = f"unknown (nearest: {result.prediction})" if result.known is False else str(result.prediction)
        plots.regions([(pixels, {title: evidence})], path)
