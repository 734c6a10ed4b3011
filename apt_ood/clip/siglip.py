"""SigLIP 2 (Tschannen et al., 2025), the open-set detector's second encoder, on the same frozen blocks as CLIP."""

import hashlib
import math
import re
import string
import zlib
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor

from apt_ood.clip import ranges
from apt_ood.clip.layers import (
    HEAD_WIDTH,
    Weights,
    attend,
    cut_patches,
    in_chunks,
    linear,
    load_blocks,
    norm,
    on_device,
    pool_patches,
    under,
)
from apt_ood.clip.precision import Precision
from apt_ood.clip.products import FrozenLinear
from apt_ood.clip.weights import HUB_FILE, hub_file, read_tensors
from apt_ood.data.class_names import TEMPLATE, fill
from apt_ood.errors import InputError

NAME = "siglip2"
REPOSITORY, REVISION = "timm/ViT-B-16-SigLIP2", "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa"
DIGEST = "ecf3225cdaaaba48d410efe2cd8e9b2d2f31fc03b6e6b59ab67daf13a366abf9"  # of that revision
EPSILON, NAMES_AT_ONCE = 1e-6, 32
OPENAI_NAMES = {"norm": "ln_", "qkv.": "in_proj_", "attn.proj": "attn.out_proj", "fc1": "c_fc", "fc2": "c_proj"}


def siglip_file(source: str, name: str) -> Path:
    if source == NAME:
        return hub_file(REPOSITORY, name, REVISION)
    if not Path(source, name).is_file():
        raise InputError(f"--second-encoder {source} is not {NAME}, none, or a folder with {REPOSITORY}'s {name}.")
    return Path(source, name)


def read_tower(source: str, prefix: str) -> Weights:
    """Mapped from the file, so that only what is used is read."""
    if not (weights := under(prefix, read_tensors(siglip_file(source, HUB_FILE)))):
        raise InputError(f"--second-encoder {source} does not hold SigLIP in open_clip's format. Use {NAME}.")
    return weights


def digest_of(weights: Weights) -> str:
    return hashlib.sha256(
        repr([zlib.crc32(weights[name].float().numpy().data) for name in sorted(weights)]).encode()
    ).hexdigest()


def renamed(weights: Weights) -> Weights:
    """timm's blocks under OpenAI's names."""
    pattern = re.compile("|".join(map(re.escape, OPENAI_NAMES)))
    return {pattern.sub(lambda match: OPENAI_NAMES[match[0]], name): tensor for name, tensor in weights.items()}


class Siglip:
    def __init__(self, source: str, device: torch.device, precision: Precision) -> None:
        self.source, self.device, self.precision, dtype = source, device, precision, precision.dtype
        weights = read_tower(source, "visual.trunk.")
        self.digest = DIGEST if siglip_file(source, HUB_FILE).parent.name == REVISION else digest_of(weights)
        weights = on_device(weights, device)
        kernel, self.positions = weights["patch_embed.proj.weight"], weights["pos_embed"]
        self.width, self.patch_size, self.tokens = len(kernel), kernel.shape[-1], self.positions.shape[1]
        self.side = self.patch_size * math.isqrt(self.tokens)
        self.embed = FrozenLinear(kernel.permute(0, 2, 3, 1).flatten(1), weights["patch_embed.proj.bias"], dtype)
        self.ln_post, self.ln_pool = norm(weights, "norm", EPSILON), norm(weights, "attn_pool.norm", EPSILON)
        self.query = linear(weights, "attn_pool.q", dtype, HEAD_WIDTH**-0.5)(weights["attn_pool.latent"])
        self.keys_values, self.out, self.expand, self.contract = (
            linear(weights, f"attn_pool.{name}", dtype) for name in ("kv", "proj", "mlp.fc1", "mlp.fc2")
        )
        build = partial(load_blocks, renamed(under("blocks.", weights)), dtype, "gelu_tanh", EPSILON)

        def measure_now() -> np.ndarray:
            self.blocks = build()
            return ranges.measure(self.blocks, self.encode, self.side)

        self.blocks = build(ranges.channel_ranges(self.digest, self.width, measure_now) if precision.int8 else None)

    def _outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        images = pixels / 127.5 - 1
        if images.shape[1] != self.side:  # the crop was cut for a CLIP of another resolution
            images = F.interpolate(images.movedim(3, 1), self.side, mode="bicubic", antialias=True).movedim(1, 3)
        middle = x = self.embed(cut_patches(images, self.patch_size)) + self.positions
        for depth, block in enumerate(self.blocks, start=1):
            x = block(x)
            middle = x if depth == 3 * len(self.blocks) // 4 else middle

        # 16 copies of the one query: the rounding of a lone query depends on the photo's place in the batch.
        query = self.query.expand(len(x), 16, -1)
        keys, values = self.keys_values(self.ln_post(x)).chunk(2, dim=-1)
        x = self.out(attend(query, keys, values)[:, 0]).float()
        x = x + self.contract(self.expand(self.ln_pool(x), "gelu_tanh"))
        return {"siglip": x, "siglip middle": pool_patches(middle)}

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> dict[str, Tensor]:
        """uint8 [photos, side, side, 3] -> two descriptors, unit float32 [photos, width]."""
        return in_chunks(self._outputs, pixels, self.tokens)

    @torch.no_grad()
    def encode_names(self, names: Sequence[str]) -> Tensor:
        """Unit [names, width]. Only fitting needs the text tower, so it is not kept."""
        weights = read_tower(self.source, "text.")
        block_weights = on_device(under("transformer.", weights), self.device)
        blocks = load_blocks(under("resblocks.", block_weights), self.precision.dtype, "gelu_tanh", EPSILON)
        tokenizer = tokenizers.Tokenizer.from_file(str(siglip_file(self.source, "tokenizer.json"))).compile()
        length, features = len(weights["positional_embedding"]), []
        texts = [
            " ".join(re.sub(f"[{re.escape(string.punctuation)}]", "", fill(TEMPLATE, name)).lower().split())
            for name in names
        ]
        tokens = torch.tensor([[*tokenizer.encode(text).ids, *[0] * length][:length] for text in texts])
        for chunk in tokens.split(NAMES_AT_ONCE):  # attention is not causal, so the padding counts
            x = (weights["token_embedding.weight"][chunk] + weights["positional_embedding"]).to(self.device)
            for block in blocks:
                x = block(x)
            last = norm(weights, "ln_final", EPSILON)(x[:, -1].cpu())
            features.append(F.linear(last, weights["text_projection.weight"], weights["text_projection.bias"]))
        return F.normalize(torch.cat(features), dim=-1).to(self.device)


load_siglip = lru_cache(maxsize=1)(Siglip)
