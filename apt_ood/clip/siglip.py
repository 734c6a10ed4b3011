"""SigLIP 2 (Tschannen et al., 2025), the open-set detector's second encoder, on the same frozen blocks as CLIP."""

import hashlib
import math
import re
import string
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import tokenizers
import torch
import torch.nn.functional as F
from clip.model import ResidualAttentionBlock
from torch import Tensor

from apt_ood.clip.layers import Block, FrozenLinear, attend, cut_patches, in_chunks, pool_patches
from apt_ood.clip.weights import HUB_FILE, hub_file, read_tensors
from apt_ood.data.class_names import TEMPLATE, fill
from apt_ood.errors import InputError

NAME = "siglip2"
REPOSITORY, REVISION = "timm/ViT-B-16-SigLIP2", "eee10eff6dd8cabae2d7f379d4e8cfcd352030aa"
EPSILON, HEAD_WIDTH, NAMES_AT_ONCE = 1e-6, 64, 32
OPENAI_NAMES = {"norm": "ln_", "qkv.": "in_proj_", "attn.proj": "attn.out_proj", "fc1": "c_fc", "fc2": "c_proj"}

Weights = dict[str, Tensor]


def siglip_file(source: str, name: str) -> Path:
    if source == NAME:
        return hub_file(REPOSITORY, name, REVISION)
    if not Path(source, name).is_file():
        raise InputError(f"--second-encoder {source} is not {NAME}, none, or a folder with {REPOSITORY}'s {name}.")
    return Path(source, name)


def read_tower(source: str, prefix: str) -> Weights:
    """Mapped from the file, so that only what is used is read."""
    state = read_tensors(siglip_file(source, HUB_FILE))
    if not (weights := {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}):
        raise InputError(f"--second-encoder {source} does not hold SigLIP in open_clip's format. Use {NAME}.")
    return weights


def load_blocks(weights: Weights, prefix: str, device: torch.device, dtype: torch.dtype) -> list[Block]:
    states: dict[int, Weights] = defaultdict(dict)
    for name in [name for name in weights if name.startswith(prefix)]:
        depth, _, own = name.removeprefix(prefix).partition(".")
        own = re.sub("|".join(map(re.escape, OPENAI_NAMES)), lambda match: OPENAI_NAMES[match[0]], own)
        states[int(depth)][own] = weights[name].to(device, torch.float32, copy=weights[name].ndim == 1)
    blocks = []
    for _, state in sorted(states.items()):
        with torch.device("meta"):
            block = ResidualAttentionBlock(width := len(state["ln_1.bias"]), width // HEAD_WIDTH)
        block.load_state_dict(state, assign=True)
        block.ln_1.eps = block.ln_2.eps = EPSILON
        blocks.append(Block(block.requires_grad_(False), dtype, "gelu_tanh"))
    return blocks


def layer_norm(x: Tensor, weights: Weights, name: str) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], EPSILON)


class Siglip:
    def __init__(self, source: str, device: torch.device, dtype: torch.dtype) -> None:
        self.source, self.device, self.dtype = source, device, dtype
        weights = read_tower(source, "visual.trunk.")
        checksums = [zlib.crc32(weights[name].float().numpy().data) for name in sorted(weights)]
        self.digest = hashlib.sha256(repr(checksums).encode()).hexdigest()
        self.blocks = load_blocks(weights, "blocks.", device, dtype)
        self.rest = {
            name: each.to(device, torch.float32, copy=True) for name, each in weights.items() if "blocks." not in name
        }
        kernel = self.rest["patch_embed.proj.weight"]
        self.width, self.patch_size, self.tokens = len(kernel), kernel.shape[-1], self.rest["pos_embed"].shape[1]
        self.embed = FrozenLinear(kernel.permute(0, 2, 3, 1).flatten(1), self.rest["patch_embed.proj.bias"], dtype)
        self.query, self.keys_values, self.out, self.expand, self.contract = (
            FrozenLinear(self.rest.pop(f"attn_pool.{name}.weight"), self.rest[f"attn_pool.{name}.bias"], dtype)
            for name in ("q", "kv", "proj", "mlp.fc1", "mlp.fc2")
        )

    def _outputs(self, pixels: Tensor) -> dict[str, Tensor]:
        images, side = pixels / 127.5 - 1, self.patch_size * math.isqrt(self.tokens)
        if images.shape[1] != side:  # the crop was cut for a CLIP of another resolution
            images = F.interpolate(images.movedim(3, 1), side, mode="bicubic", antialias=True).movedim(1, 3)
        middle = x = self.embed(cut_patches(images, self.patch_size)) + self.rest["pos_embed"]
        for depth, block in enumerate(self.blocks, start=1):
            x = block(x)
            middle = x if depth == 3 * len(self.blocks) // 4 else middle

        # 16 copies of the one query: the rounding of a lone query depends on the photo's place in the batch.
        query = self.query(self.rest["attn_pool.latent"]).expand(len(x), 16, -1)
        keys, values = self.keys_values(layer_norm(x, self.rest, "norm")).chunk(2, dim=-1)
        x = self.out(attend(query, keys, values, self.width // HEAD_WIDTH)[:, 0]).float()
        x = x + self.contract(self.expand(layer_norm(x, self.rest, "attn_pool.norm"), "gelu_tanh"))
        return {"siglip": x, "siglip middle": pool_patches(middle)}

    @torch.no_grad()
    def encode(self, pixels: Tensor) -> dict[str, Tensor]:
        """uint8 [photos, side, side, 3] -> two descriptors, unit float32 [photos, width]."""
        return in_chunks(self._outputs, pixels, self.tokens)

    @torch.no_grad()
    def encode_names(self, names: Sequence[str]) -> Tensor:
        """Unit [names, width]. Only fitting needs the text tower, so it is not kept."""
        weights = read_tower(self.source, "text.")
        blocks = load_blocks(weights, "transformer.resblocks.", self.device, self.dtype)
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
            last = layer_norm(x[:, -1].cpu(), weights, "ln_final")
            features.append(F.linear(last, weights["text_projection.weight"], weights["text_projection.bias"]))
        return F.normalize(torch.cat(features), dim=-1).to(self.device)


load_siglip = lru_cache(maxsize=1)(Siglip)
