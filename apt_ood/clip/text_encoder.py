"""CLIP's frozen text encoder, run on only the tokens that matter.

Attention is causal, so the tokens with which all sentences begin are computed once, and padding not at all.
What is left is one list of rows: the shared prefix, then each sentence's own tokens.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apt_ood.clip.layers import Weights, attend, load_blocks, norm, under
from apt_ood.clip.products import FrozenLinear
from apt_ood.clip.weights import stock_clip
from apt_ood.data.class_names import TEMPLATE, fill
from apt_ood.errors import InputError

START, END = 49406, 49407
FIRST_LEARNED = END + 1  # token FIRST_LEARNED + i stands for row i of a table of learned vectors
MAX_TOKENS = 77
WINDOW = 32  # rows that attend together
SENTENCES_AT_ONCE = 256
INITIAL_STD = 0.02  # of a learned token


@cache
def tokenizer() -> Any:
    return stock_clip().simple_tokenizer.SimpleTokenizer()


def tokenize(text: str) -> list[int]:
    return tokenizer().encode(text)


def learned_tokens(first: int, count: int) -> list[int]:
    return list(range(FIRST_LEARNED + first, FIRST_LEARNED + first + count))


def class_sentence(name: str, context: list[int], class_position: str, ending: str = ".") -> list[int]:
    name = name.replace("_", " ")
    before = {"end": len(context), "middle": len(context) // 2, "front": 0}[class_position]
    # As in CoOp, the name and its full stop are tokenised together and cut at the name's own length.
    words, cut = tokenize(name + ending), len(tokenize(name))
    sentence = [START, *context[:before], *words[:cut], *context[before:], *words[cut:], END]
    check_length(name, sentence)
    return sentence


@dataclass
class Packed:
    embeddings: Tensor  # [rows, width]: positions, plus the embedding of every fixed token
    learned_rows: Tensor  # the rows that hold a learned vector ...
    learned_index: Tensor  # ... and which one
    key_rows: Tensor  # [windows, keys]: the rows that each window of queries may need
    mask: Tensor  # [windows, 1, WINDOW, keys]: 0 for those that each query sees, else minus infinity
    end_rows: Tensor  # [sentences]


class TextEncoder:
    def __init__(self, weights: Weights, dtype: torch.dtype, activation: str) -> None:
        self.token_embeddings, self.positions = weights["token_embedding.weight"], weights["positional_embedding"]
        self.blocks = load_blocks(under("transformer.resblocks.", weights), dtype, activation)
        self.ln_final, self.dtype = norm(weights, "ln_final"), dtype
        self.width = weights["text_projection"].shape[1]
        self.project = FrozenLinear(weights["text_projection"].T, None, dtype)

    def pack(self, sentences: Sequence[list[int]]) -> Packed:
        """Lay out token lists, each from START to END."""
        shared = len(os.path.commonprefix([sentence[:-1] for sentence in sentences]))
        rows = [(token, position, -1) for position, token in enumerate(sentences[0][:shared])]
        for owner, sentence in enumerate(sentences):
            rows += [(sentence[position], position, owner) for position in range(shared, len(sentence))]
        tokens, positions, owners = torch.tensor(rows, device=self.positions.device).unbind(dim=1)
        lengths = torch.tensor([len(sentence) - shared for sentence in sentences], device=tokens.device)

        # A window of queries needs the prefix, itself, and the start of a sentence that it cuts through.
        starts = torch.arange(0, len(rows), WINDOW, device=tokens.device)[:, None]
        query_rows = (starts + torch.arange(WINDOW, device=tokens.device)).clamp(max=len(rows) - 1)
        nearby = starts + torch.arange(1 - int(lengths.max()), WINDOW, device=tokens.device)
        prefix = torch.arange(shared, device=tokens.device).expand(len(starts), -1)
        exists = torch.cat([prefix >= 0, (nearby >= shared) & (nearby < len(rows))], dim=1)
        key_rows = torch.cat([prefix, nearby], dim=1).clamp(0, len(rows) - 1)
        queries, keys = query_rows[:, :, None], key_rows[:, None, :]
        mask = exists[:, None, :] & (keys <= queries) & ((owners[keys] == -1) | (owners[keys] == owners[queries]))

        is_learned = tokens >= FIRST_LEARNED
        fixed = self.token_embeddings[tokens.clamp(max=END)] * ~is_learned[:, None]
        return Packed(
            embeddings=fixed + self.positions[positions],
            learned_rows=is_learned.nonzero()[:, 0],
            learned_index=tokens[is_learned] - FIRST_LEARNED,
            key_rows=key_rows,
            mask=torch.where(mask[:, None], 0, -torch.inf).to(self.dtype),
            end_rows=shared + lengths.cumsum(dim=0) - 1,
        )

    def __call__(self, packed: Packed, learned: Tensor | None = None) -> Tensor:
        """Unit float32 features [sentences, width]. `learned` is the table [vectors, token width]."""
        x = packed.embeddings
        if learned is not None:
            x = x.index_add(0, packed.learned_rows, F.embedding(packed.learned_index, learned))
        for block in self.blocks:
            queries, keys, values = block.queries_keys_values(x)
            queries = F.pad(queries, (0, 0, 0, -len(x) % WINDOW)).unflatten(0, (-1, WINDOW))
            # F.embedding is indexing whose gradient is summed in a fixed order.
            keys, values = F.embedding(packed.key_rows, keys), F.embedding(packed.key_rows, values)
            attended = attend(queries, keys, values, packed.mask).flatten(0, 1)[: len(x)]
            if block is self.blocks[-1]:
                x, attended = x[packed.end_rows], attended[packed.end_rows]
            x = block.finish(x, attended)
        return F.normalize(self.project(self.ln_final(x)).float(), dim=-1)

    def encode(self, texts: Sequence[str]) -> Tensor:
        """Features of plain sentences, as stock CLIP gives them."""
        sentences = [[START, *tokenize(text), END] for text in texts]
        for text, sentence in zip(texts, sentences, strict=True):
            check_length(text, sentence)
        starts = range(0, len(texts), SENTENCES_AT_ONCE)
        return torch.cat([self(self.pack(sentences[start : start + SENTENCES_AT_ONCE])) for start in starts])

    def encode_names(self, names: Sequence[str], template: str = TEMPLATE) -> Tensor:
        return self.encode([fill(template, name) for name in names])


def check_length(text: str, sentence: list[int]) -> None:
    if len(sentence) > MAX_TOKENS:
        raise InputError(
            f"the prompt for {text[:60]!r} is too long: {len(sentence)} tokens, and CLIP takes {MAX_TOKENS}. "
            "Give the class a shorter name with --classnames, or shorten the context."
        )
