"""CoOp's learned context on CLIP's text encoder, and IDLike's OOD prompts."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from text_encoder import END, FIRST_LEARNED, START, TextEncoder, check_length, tokenize

INITIAL_STD = 0.02
CPU_CLASS_CHUNK = 350  # keeps ImageNet-1k within 3 GB
GPU_CLASS_CHUNK = 1000


def learned_tokens(first: int, count: int) -> list[int]:
    return list(range(FIRST_LEARNED + first, FIRST_LEARNED + first + count))


def class_sentence(name: str, context: list[int], class_position: str) -> list[int]:
    name = name.replace("_", " ")
    before = {"end": len(context), "middle": len(context) // 2, "front": 0}[class_position]
    # As in CoOp, the name and its full stop are tokenised together and cut at the name's own length.
    words, cut = tokenize(name + "."), len(tokenize(name))
    sentence = [START, *context[:before], *words[:cut], *context[before:], *words[cut:], END]
    check_length(name, sentence)
    return sentence


class PromptLearner(nn.Module):
    """Called with no argument, gives unit text features [classes + OOD prompts, width]."""

    def __init__(
        self,
        encoder: TextEncoder,
        class_names: Sequence[str],
        n_ctx: int = 16,
        ctx_init: str = "",
        class_specific: bool = False,
        class_position: str = "end",
        ood_prompts: int = 0,
        class_chunk: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.class_names, self.n_classes = class_names, len(class_names)
        generator = torch.Generator().manual_seed(seed)
        embeddings = encoder.token_embeddings

        def random_vectors(*shape: int) -> Tensor:
            return INITIAL_STD * torch.randn(*shape, embeddings.shape[1], generator=generator).to(embeddings.device)

        initial_words = tokenize(ctx_init.replace("_", " "))
        n_ctx = len(initial_words) or n_ctx
        sentences = [
            class_sentence(name, learned_tokens(index * n_ctx if class_specific else 0, n_ctx), class_position)
            for index, name in enumerate(class_names)
        ]
        class_chunk = class_chunk or (CPU_CLASS_CHUNK if embeddings.is_cpu else GPU_CLASS_CHUNK)
        self.chunks = [encoder.pack(sentences[at : at + class_chunk]) for at in range(0, len(sentences), class_chunk)]
        shape = (len(class_names), n_ctx) if class_specific else (n_ctx,)
        self.ctx = nn.Parameter(
            embeddings[initial_words].expand(*shape, -1).clone() if initial_words else random_vectors(*shape)
        )

        self.ood_ctx = None
        if ood_prompts:  # IDLike: a second shared context, then one learned word for each prompt
            self.ood_ctx = nn.Parameter(random_vectors(n_ctx + ood_prompts))
            context, words = learned_tokens(0, n_ctx), learned_tokens(n_ctx, ood_prompts)
            self.ood_sentences = encoder.pack([[START, *context, word, *tokenize("."), END] for word in words])

    @cached_property
    def zero_shot(self) -> Tensor:
        """The classes' features under the fixed template, by which IDLike ranks its crops."""
        return self.encoder.encode_names(self.class_names)

    def forward(self) -> Tensor:
        table = self.ctx.flatten(0, -2)
        # Only the last chunk keeps its activations; the others are recomputed in the backward pass, one at a time.
        features = [checkpoint(self.encoder, chunk, table, use_reentrant=False) for chunk in self.chunks[:-1]]
        features.append(self.encoder(self.chunks[-1], table))
        if self.ood_ctx is not None:
            features.append(self.encoder(self.ood_sentences, self.ood_ctx))
        return torch.cat(features)
