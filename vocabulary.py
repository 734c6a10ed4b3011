"""Everyday nouns, from ImageNet-21k's class names, and their text features: what else a photo might show."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import photos
from class_names import wordnet_lemmas
from features import FeatureSource, progress_is_off
from text_encoder import TEMPLATE

WORDS_AT_ONCE = 1024


def nouns() -> list[str]:
    return sorted({lemmas[0].lower() for lemmas in wordnet_lemmas().values()})


def word_features(source: FeatureSource, words: Sequence[str], template: str = TEMPLATE) -> Tensor:
    """Unit float32 [words, width], through float16 and the cache as image features are."""
    blocks = []
    for start in tqdm(range(0, len(words), WORDS_AT_ONCE), desc="words", leave=False, disable=progress_is_off()):
        block = words[start : start + WORDS_AT_ONCE]
        key = photos.digest(repr((template, block)).encode())
        features = source.cache.get(key, 0, len(block)) if source.cache else None
        if features is None:
            features = source.backbone.text.encode_names(block, template).half().cpu().numpy()
            if source.cache:
                source.cache.put([(key, 0)], features[None])
        blocks.append(features)
    return torch.from_numpy(np.concatenate(blocks)).to(source.backbone.device).float()
