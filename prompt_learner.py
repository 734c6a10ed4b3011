"""CoOp's learned context on CLIP's text encoder, and IDLike's OOD prompts."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from apt_ood.clip.text_encoder import END, INITIAL_STD, START, TextEncoder, class_sentence, learned_tokens, tokenize
from apt_ood.scoring.prompt import Prompt

CLASS_CHUNK, FLOAT32_CLASS_CHUNK = 1000, 350  # either keeps ImageNet-1k within 3 GB


class PromptLearner(nn.Module):
    """Another kind of prompt is a subclass with its own forward(), named by a method of methods.py."""

    def __init__(
        self,
        encoder: TextEncoder,
        class_names: Sequence[str],
        n_ctx: int = 16,
        ctx_init: str = "",
        class_specific: bool = False,
        class_position: str = "end",
        class_chunk: int | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.class_names, self.generator = class_names, torch.Generator().manual_seed(seed)
        embeddings = encoder.token_embeddings
        initial_words = tokenize(ctx_init.replace("_", " "))
        n_ctx = len(initial_words) or n_ctx
        sentences = [
            class_sentence(name, learned_tokens(index * n_ctx if class_specific else 0, n_ctx), class_position)
            for index, name in enumerate(class_names)
        ]
        class_chunk = class_chunk or (FLOAT32_CLASS_CHUNK if encoder.dtype == torch.float32 else CLASS_CHUNK)
        self.chunks = [encoder.pack(sentences[at : at + class_chunk]) for at in range(0, len(sentences), class_chunk)]
        shape = (len(class_names), n_ctx) if class_specific else (n_ctx,)
        start = embeddings[initial_words].expand(*shape, -1).clone() if initial_words else self.random_vectors(*shape)
        self.ctx = nn.Parameter(start)

    def random_vectors(self, *shape: int) -> Tensor:
        embeddings = self.encoder.token_embeddings
        return INITIAL_STD * torch.randn(*shape, embeddings.shape[1], generator=self.generator).to(embeddings.device)

    @cached_property
    def zero_shot(self) -> Tensor:
        """The classes' features under the fixed template."""
        return self.encoder.encode_names(self.class_names)

    def forward(self) -> Tensor:
        """Unit text features [classes, width]; or [classes, rows, width], with several rows a class."""
        table = self.ctx.flatten(0, -2)
        # Only the last chunk keeps its activations; the others are recomputed in the backward pass, one at a time.
        features = [checkpoint(self.encoder, chunk, table, use_reentrant=False) for chunk in self.chunks[:-1]]
        return torch.cat([*features, self.encoder(self.chunks[-1], table)])

    def ood_rows(self) -> list[Tensor]:
        """Unit text features [rows, width] that stand for no class."""
        return []

    def encode(self, scale: float) -> Prompt:
        features, n_classes = self(), len(self.class_names)
        if len(features) != n_classes:
            raise ValueError(f"forward() gave {list(features.shape)}: give [{n_classes} classes, rows, width]")
        rows = features.flatten(0, -2)
        return Prompt(torch.cat([rows, *self.ood_rows()]), n_classes, len(rows) // n_classes, scale)


class WithOodPrompts(PromptLearner):
    """IDLike: a second shared context, then one learned word for each OOD prompt."""

    def __init__(self, encoder: TextEncoder, class_names: Sequence[str], ood_prompts: int, **options: Any) -> None:
        super().__init__(encoder, class_names, **options)
        n_ctx = self.ctx.shape[-2]
        self.ood_ctx = nn.Parameter(self.random_vectors(n_ctx + ood_prompts))
        context, words = learned_tokens(0, n_ctx), learned_tokens(n_ctx, ood_prompts)
        self.ood_sentences = encoder.pack([[START, *context, word, *tokenize("."), END] for word in words])

    def ood_rows(self) -> list[Tensor]:
        return [self.encoder(self.ood_sentences, self.ood_ctx)]
