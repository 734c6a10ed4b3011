"""How much each photo of a pool is like the test photos, and like the tested classes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from apt_ood.clip.backbone import Backbone
from apt_ood.data import photos
from apt_ood.data.class_names import TEMPLATE
from apt_ood.data.features import FeatureSource
from apt_ood.data.lists import comparable
from apt_ood.scoring.vocabulary import nouns, word_features

# Saving a JPEG again can take CLIP's cosine down to 0.85, where different photos also are. So pixels decide.
CANDIDATE_COSINE, CANDIDATES, THUMBNAIL = 0.8, 3, 16
SAME_PICTURE = 0.99  # thumbnails' correlation; different photos of one hand or steel plate stay below it


@dataclass
class Look:
    nearest_photo: str  # among all test photos
    cosine: float  # the highest to any of them
    correlation: float  # of their thumbnails; 0 if CLIP already finds them unlike
    ood_cosine: float  # to the nearest photo of an --ood set
    shares: list[tuple[str, float]]  # for the ID and the OOD classes: the likeliest, and the probability of them all


@lru_cache(maxsize=4096)
def thumbnail(path: str) -> np.ndarray:
    grey = np.asarray(
        photos.read(path).convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR), dtype=float
    )
    return (grey - grey.mean()) / (grey.std() + 1e-6)


def pixel_correlation(path: str, other: str) -> float:
    one, two = thumbnail(path), thumbnail(other)
    return float(max((one * two).mean(), (one * two[:, ::-1]).mean()))


def copies_among(paths: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Path -> the other photo of which it is a copy, even if scaled or saved again. A mere look-alike is none."""
    digests = {photos.file_digest(other): other for other in others}
    thumbnails, copies = np.stack([thumbnail(other).ravel() for other in others]), {}
    for path in paths:
        with suppress(photos.UnreadablePhoto):
            correlations = thumbnails @ thumbnail(path).ravel() / THUMBNAIL**2
            if correlations.max() > SAME_PICTURE:
                copies[path] = others[correlations.argmax()]
        if twin := digests.get(photos.file_digest(path)):
            copies[path] = twin
    thumbnail.cache_clear()
    return copies


def word_bank(backbone: Backbone, names: list[str], taken: set[str], pool_names: list[str]) -> Tensor:
    """Features of the tested classes, then of the pool's classes and the nouns, less those in `taken`."""
    everyday = nouns()
    extra = sorted({name.lower() for name in pool_names if comparable(name) not in taken} - set(everyday))
    others = word_features(backbone, everyday, TEMPLATE)[[comparable(word) not in taken for word in everyday]]
    return torch.cat([backbone.text.encode_names(names + extra), others])


def look_at(
    source: FeatureSource,
    paths: Sequence[str],
    test_sets: Sequence[list[str]],  # the ID set, then the --ood sets, then any others
    n_ood_sets: int,
    groups: list[list[str]],  # the ID classes' names, and the OOD classes'
    words: Tensor | None,  # from word_bank(); None leaves the classes aside
) -> dict[str, Look | str]:
    """Path -> its Look, or why it cannot be read."""
    thumbnail.cache_clear()
    test_paths = [path for members in test_sets for path in members]
    ood = slice(len(test_sets[0]), sum(map(len, test_sets[: 1 + n_ood_sets])))
    test_features = source.descriptors(test_paths, describe=False)["clip"]
    looks: dict[str, Look | str] = {}
    for batch in source.centre_views(paths, "pool", with_regions=False):
        features = batch.features[:, 0]
        cosines = features @ test_features.T
        values, indices = cosines.topk(min(CANDIDATES, len(test_paths)), dim=1)
        ood_cosines = (cosines[:, ood] if n_ood_sets else cosines).amax(dim=1).tolist()
        shares: list[list[tuple[str, float]]] = [[] for _ in batch.paths]
        if words is not None:
            probabilities = (source.backbone.logit_scale * features @ words.T).softmax(dim=1)
            parts = probabilities[:, : sum(map(len, groups))].split([len(names) for names in groups], dim=1)
            for names, part in zip(groups, parts, strict=True):
                for own, index, total in zip(shares, part.argmax(1).tolist(), part.sum(1).tolist(), strict=True):
                    own.append((names[index], total))
        for row, (path, best, nearest) in enumerate(zip(batch.paths, values.tolist(), indices.tolist(), strict=True)):
            close = [test_paths[at] for cosine, at in zip(best, nearest, strict=True) if cosine > CANDIDATE_COSINE]
            pixels = ((pixel_correlation(path, other), other) for other in close)
            correlation, twin = max(pixels, default=(0.0, test_paths[nearest[0]]))
            looks[path] = Look(twin, best[0], correlation, ood_cosines[row], shares[row])
        looks |= {path: str(error) for path, error in batch.errors.items()}
    return looks
