"""CoOp's learned context on CLIP's text encoder, and the prompts of IDLike, GalLoP and LSN."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from apt_ood.clip.text_encoder import END, INITIAL_STD, START, TextEncoder, class_sentence, learned_tokens, tokenize
from apt_ood.scoring.prompt import GlobalAndLocal, PositiveAndNegative, Prompt

CLASS_CHUNK, FLOAT32_CLASS_CHUNK = 1000, 350  # either keeps ImageNet-1k within 3 GB


class PromptLearner(nn.Module):
    """Another kind of prompt is a subclass with its own forward(), named by a method of methods.py."""

    kind = Prompt  # what reads forward()'s rows
    ending = "."  # after the class name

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
            class_sentence(
                name, learned_tokens(index * n_ctx if class_specific else 0, n_ctx), class_position, self.ending
            )
            for index, name in enumerate(class_names)
        ]
        class_chunk = class_chunk or (FLOAT32_CLASS_CHUNK if encoder.dtype == torch.float32 else CLASS_CHUNK)
        self.contexts_kept = max(1, class_chunk // len(class_names))  # for a prompt that has several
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

    def encode_context(self, context: Tensor, keep: bool = True) -> Tensor:
        """Only the last chunk may keep its activations; the others are recomputed in the backward pass, in turn."""
        table, kept = context.flatten(0, -2), self.chunks[-1] if keep else None
        again = partial(checkpoint, self.encoder, use_reentrant=False)
        return torch.cat([(self.encoder if chunk is kept else again)(chunk, table) for chunk in self.chunks])

    def forward(self) -> Tensor:
        """Unit text features [classes, width]; or [classes, rows, width], with several rows a class."""
        return self.encode_context(self.ctx)

    def set_turn(self, turn: int) -> None:
        """For a prompt whose parts learn in turns."""

    def patch_map(self) -> Tensor | None:
        return None

    def ood_rows(self) -> list[Tensor]:
        """Unit text features [rows, width] that stand for no class."""
        return []

    def encode(self, scale: float) -> Prompt:
        features, n_classes = self(), len(self.class_names)
        if len(features) != n_classes:
            raise ValueError(f"forward() gave {list(features.shape)}: give [{n_classes} classes, rows, width]")
        rows = features.flatten(0, -2)
        return self.kind(
            torch.cat([rows, *self.ood_rows()]), n_classes, len(rows) // n_classes, scale, self.patch_map()
        )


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


class WithLocalPrompts(PromptLearner):
    """GalLoP: four global and four local contexts, and a map on the regions before CLIP's projection."""

    kind, ending = GlobalAndLocal, ""
    CONTEXTS = 4 + len(GlobalAndLocal.TOP_REGIONS)

    def __init__(self, encoder: TextEncoder, class_names: Sequence[str], projection: Tensor, **options: Any) -> None:
        super().__init__(encoder, class_names, **options)
        same_words = torch.stack([self.ctx.detach()] * self.CONTEXTS)
        self.ctx = nn.Parameter(same_words if options.get("ctx_init") else self.random_vectors(*same_words.shape[:-1]))
        self.projection, self.local_map = projection, nn.Parameter(torch.eye(len(projection), device=projection.device))

    def forward(self) -> Tensor:
        first_kept = self.CONTEXTS - self.contexts_kept
        return torch.stack([self.encode_context(each, at >= first_kept) for at, each in enumerate(self.ctx)], dim=1)

    def patch_map(self) -> Tensor:
        return self.local_map.T @ self.projection  # joined first, which saves 60% of the products


class WithNegatives(PromptLearner):
    """LSN: a shared context, which learns in turn 0, and three sets of class-specific ones in the further turns."""

    kind = PositiveAndNegative
    SETS = 3

    def __init__(self, encoder: TextEncoder, class_names: Sequence[str], **options: Any) -> None:
        super().__init__(encoder, class_names, **options)
        options |= {"n_ctx": self.ctx.shape[-2], "ctx_init": "", "class_specific": True}
        seeds = torch.randint(2**31, (self.SETS,), generator=self.generator).tolist()
        self.negatives = nn.ModuleList(
            PromptLearner(encoder, class_names, **options | {"seed": each}) for each in seeds
        )
        self.turn: int | None = None
        self.resting: dict[int, Tensor] = {}  # the features of the parts whose turn it is not

    def set_turn(self, turn: int) -> None:
        self.turn = turn
        self.resting.pop(turn, None)

    def forward(self) -> Tensor:
        parts = [super().forward, *self.negatives]
        with torch.no_grad():
            self.resting |= {at: part() for at, part in enumerate(parts) if at != self.turn and at not in self.resting}
        return torch.stack([part() if at == self.turn else self.resting[at] for at, part in enumerate(parts)], dim=1)
