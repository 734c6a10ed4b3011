"""What train_apt.py fits beside the prompt, in closed form: the negative words and the open-set detector."""

import math
import os
from collections.abc import Sequence, Set
from typing import Any

from torch import Tensor

from apt_ood.data import photos
from apt_ood.data.class_names import TEMPLATE
from apt_ood.data.features import Descriptors, FeatureSource
from apt_ood.scoring import negative_words, open_set
from apt_ood.scoring.open_set import clip_only
from apt_ood.scoring.vocabulary import general_words, word_features

MOST_UNKNOWNS = 1000


def examples_of_unknowns(source: FeatureSource, aux_paths: Sequence[str], known_digests: Set[str]) -> Descriptors:
    spaced = aux_paths[:: max(1, math.ceil(len(aux_paths) / MOST_UNKNOWNS))]
    unknown = [path for path in spaced if photos.file_digest(path) not in known_digests]
    return source.descriptors(unknown, skip_unreadable=True)


def fit_detectors(
    source: FeatureSource,
    paths: Sequence[str],
    labels: Tensor,
    names: Descriptors,
    aux_paths: Sequence[str],
    excluded_words: Set[str],
) -> dict[str, Any]:
    """Entries of a Run. `paths` are in the order of their labels."""
    backbone, words = source.backbone, general_words(excluded_words)
    x, general = source.descriptors(paths), word_features(backbone, words, TEMPLATE)
    unknowns = examples_of_unknowns(source, aux_paths, set(map(photos.file_digest, paths)))

    labels = labels.to(backbone.device)
    fits = {"openset": open_set.fit(x, labels, names, general, unknowns)} if source.second else {}
    fits["openset_clip"] = open_set.fit(clip_only(x), labels, clip_only(names), general, unknowns)
    shots = x["clip"].split(labels.bincount().tolist())
    return {
        "negative_words": negative_words.fit(backbone, words, names["clip"], shots),
        "open_set": {score: detector.state() for score, (detector, _) in fits.items()},
        "left_out": {name: values.cpu() for name, values in vars(next(iter(fits.values()))[1]).items()},
        "train_paths": list(map(os.path.abspath, paths)),
        "train_labels": labels.cpu(),
        "train_embeddings": {encoder: x[encoder].half().cpu() for encoder in names},
        "second_encoder": source.second_name,
        "second_digest": source.second and source.second.digest,
    }
