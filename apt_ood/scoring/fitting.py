"""What train_apt.py fits beside the prompt, in closed form: the negative words and the open-set detector."""

from collections.abc import Sequence, Set
from typing import Any

from torch import Tensor

from apt_ood.data import photos
from apt_ood.data.class_names import TEMPLATE
from apt_ood.data.features import Descriptors, FeatureSource
from apt_ood.scoring import negative_words, open_set
from apt_ood.scoring.open_set import clip_only
from apt_ood.scoring.vocabulary import general_words, word_features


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
    known = set(map(photos.file_digest, paths))
    examples = aux_paths[:: 1 + (len(aux_paths) - 1) // open_set.MOST_UNKNOWNS or 1]
    examples = [path for path in examples if photos.file_digest(path) not in known]
    unknowns = source.descriptors(examples, skip_unreadable=True)

    labels = labels.to(backbone.device)
    fits = {"openset": open_set.fit(x, labels, names, general, unknowns)} if source.second else {}
    fits["openset_clip"] = open_set.fit(clip_only(x), labels, clip_only(names), general, unknowns)
    shots = x["clip"].split(labels.bincount().tolist())
    return {
        "negative_words": negative_words.fit(backbone, words, names["clip"], shots),
        "open_set": {score: detector.state() for score, (detector, _) in fits.items()},
        "second_encoder": source.second_name,
        "second_digest": source.second and source.second.digest,
    }
