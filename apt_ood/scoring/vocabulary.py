"""General words and their text features: what else a photo might show.

The features take a while on a CPU, so they are kept for each backbone in ~/.cache/apt-ood.
"""

import pkgutil
from collections.abc import Set
from contextlib import closing
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from apt_ood import processes
from apt_ood.clip.backbone import Backbone
from apt_ood.clip.text_encoder import tokenizer
from apt_ood.data import photos
from apt_ood.data.class_names import fill, synonyms, wordnet_lemmas
from apt_ood.data.feature_cache import user_cache
from apt_ood.data.lists import comparable, read_items
from apt_ood.errors import warn

WORDS_AT_ONCE = 1024
PHRASES = 12_000
GENERAL_NOUNS = (
    *("area", "creature", "environment", "item", "landscape", "object", "pattern"),
    *("place", "scene", "space", "structure", "thing", "view", "texture"),
)


def nouns() -> tuple[str, ...]:
    """The names of ImageNet-21k's classes."""
    return tuple(sorted({lemmas[0].lower() for lemmas in wordnet_lemmas().values()}))


def presentable_nouns() -> set[str]:
    """The common classes of its winter 2021 release, which dropped the offensive names for people."""
    wnids = pkgutil.get_data("timm.data", "_info/imagenet21k_miil_w21_synsets.txt") or b""
    return {synonyms(wnid)[0].lower() for wnid in wnids.decode().split()}


def phrases() -> tuple[str, ...]:
    """CLIP's commonest whole words, each before a general noun, as in CSP: "frozen landscape", "wooden pattern"."""
    whole_words = (token.removesuffix("</w>") for token in tokenizer().encoder if token.endswith("</w>"))
    words = [word for word in whole_words if word.isascii() and word.isalpha() and len(word) > 2][:PHRASES]
    return tuple(f"{word} {GENERAL_NOUNS[index % len(GENERAL_NOUNS)]}" for index, word in enumerate(words))


def general_words(excluded: Set[str] = frozenset()) -> tuple[str, ...]:
    return tuple(word for word in nouns() + phrases() if comparable(word) not in excluded)


def read_words(file: Path) -> set[str]:
    """The words of a list, in which a wnid stands for all its synonyms."""
    words = {comparable(word) for item in read_items(file) for word in synonyms(item)}
    if not words & set(map(comparable, general_words())):
        warn(f"--exclude-words {file} has none of the general words, which go one a line or between commas.")
    return words


@lru_cache(maxsize=1)
def word_features(backbone: Backbone, words: tuple[str, ...], template: str) -> Tensor:
    """Float32 [words, width], through float16 as image features are."""
    starts, blocks = range(0, len(words), WORDS_AT_ONCE), []
    with closing(user_cache()) as cache:
        for start in processes.progress(starts, desc="words", leave=False, delay=1):
            block = [fill(template, word) for word in words[start : start + WORDS_AT_ONCE]]
            key = f"{backbone.digest[:16]} {backbone.precision.dtype} {photos.digest(repr(block).encode()).hex()}"
            features = cache.get(key, (len(block), backbone.width))
            if features is None:
                features = backbone.text.encode(block).half().cpu().numpy()
                cache.put({key: features})
            blocks.append(features)
    return torch.from_numpy(np.concatenate(blocks)).to(backbone.device).float()
