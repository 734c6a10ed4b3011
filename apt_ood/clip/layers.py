"""CLIP's transformer block with frozen weights, for all encoders.

Matrix products run in the encoder's precision. The residual stream and the layer norms stay in float32.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from apt_ood.clip.products import FrozenLinear, Int8NormedLinear, Norm, NormedLinear

CPU_CHUNK_TOKENS = 800  # four ViT-B/16 photos: their activations stay in the processor's cache
GPU_CHUNK_TOKENS = 50_000
QUICK_GELU_SCALE = 1.702
Weights = dict[str, Tensor]
HEAD_WIDTH = 64


def under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


def on_device(weights: Weights, device: torch.device) -> Weights:
    """Float32, and out of the mapped file, so that it can leave memory. Blocks copy their own matrices."""
    return {
        name: each.to(device, torch.float32, copy="blocks." not in name or each.ndim < 2)
        for name, each in weights.items()
    }


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None) -> Tensor:
    """Multi-head attention: [batch, tokens, width] in and out. The queries come scaled, and a mask is added."""
    q, k, v = (t.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for t in (queries, keys, values))
    if q.is_cpu and q.dtype == torch.bfloat16:  # where plain products are twice as fast as the fused operator
        logits = q.contiguous() @ k.contiguous().mT
        attended = (logits if mask is None else logits + mask).softmax(dim=-1) @ v
    else:
        attended = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=1)
    return attended.transpose(1, 2).flatten(2)


def linear(weights: Weights, name: str, dtype: torch.dtype, scale: float = 1) -> FrozenLinear:
    weight, bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
    return FrozenLinear(weight, bias, dtype) if scale == 1 else FrozenLinear(scale * weight, scale * bias, dtype)


def norm(weights: Weights, name: str, epsilon: float = 1e-5) -> Norm:
    return Norm(weights[f"{name}.weight"], weights[f"{name}.bias"], epsilon)


class Block:
    """A clip.model.ResidualAttentionBlock, cut at the attention, which each encoder does in its own way."""

    def __init__(
        self, weights: Weights, dtype: torch.dtype, activation: str, epsilon: float, statistics: Tensor | None
    ) -> None:
        """With `statistics` of the two norms' outputs, the products after them are in 8 bits."""
        width = len(weights["ln_1.bias"])
        query_scale = F.pad(weights["ln_1.bias"].new_full((width,), HEAD_WIDTH**-0.5), (0, 2 * width), value=1)
        # QuickGELU(x) = silu(1.702 x) / 1.702: with the constants in the weights it is one fused operation.
        scale, self.activation = (QUICK_GELU_SCALE, "silu") if activation == "quickgelu" else (1, activation)
        qkv = weights["attn.in_proj_weight"] * query_scale[:, None], weights["attn.in_proj_bias"] * query_scale
        expand = weights["mlp.c_fc.weight"] * scale, weights["mlp.c_fc.bias"] * scale
        normed = [(norm(weights, "ln_1", epsilon), *qkv), (norm(weights, "ln_2", epsilon), *expand)]
        self.qkv, self.expand = (
            NormedLinear(*parts, dtype)
            if statistics is None
            else Int8NormedLinear(*parts, dtype, statistics[index].to(query_scale.device))
            for index, parts in enumerate(normed)
        )
        self.out = linear(weights, "attn.out_proj", dtype)
        self.contract = FrozenLinear(weights["mlp.c_proj.weight"] / scale, weights["mlp.c_proj.bias"], dtype)

    def queries_keys_values(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self.qkv(x).chunk(3, dim=-1)
        return queries, keys, values

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        return x + self.contract(self.expand(x, self.activation))

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(x, attend(*self.queries_keys_values(x)))


def load_blocks(
    weights: Weights, dtype: torch.dtype, activation: str, epsilon: float = 1e-5, statistics: Tensor | None = None
) -> list[Block]:
    """`weights` begin with each block's number. `statistics` are ranges.py's, [blocks, 2, 3, width]."""
    depths = range(len({name.partition(".")[0] for name in weights}))
    # The first block stays in floats: in 8 bits it alone would make half of SigLIP's error.
    ranges = [statistics[n] if n and statistics is not None else None for n in depths]
    return [Block(under(f"{n}.", weights), dtype, activation, epsilon, ranges[n]) for n in depths]


def cut_patches(images: Tensor, size: int) -> Tensor:
    """[photos, side, side, 3] -> [photos, patches, size * size * 3]."""
    return images.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3).flatten(3).flatten(1, 2)


def pool_patches(tokens: Tensor, central: bool = False) -> Tensor:
    """The mean of layer-normed tokens [photos, side * side, width]; or of the middle half in each direction."""
    side = round(tokens.shape[1] ** 0.5)
    edge = side // 4 if central else 0
    grid = tokens.unflatten(1, (side, side))[:, edge : side - edge, edge : side - edge]
    return F.layer_norm(grid.float(), tokens.shape[-1:]).mean(dim=(1, 2))


def in_chunks(network: Callable[[Tensor], dict[str, Tensor]], pixels: Tensor, tokens: int) -> dict[str, Tensor]:
    """A network's outputs as unit float32 vectors, a few photos at a time."""
    size = max(1, (CPU_CHUNK_TOKENS if pixels.is_cpu else GPU_CHUNK_TOKENS) // tokens)
    parts = [network(chunk) for chunk in pixels.split(size)]
    return {name: F.normalize(torch.cat([part[name] for part in parts]).float(), dim=-1) for name in parts[0]}
