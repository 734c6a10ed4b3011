"""CLIP's transformer block with frozen weights, for all encoders.

Matrix products run in the encoder's precision. The residual stream and the layer norms stay in float32.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CPU_CHUNK_TOKENS = 800  # four ViT-B/16 photos: their activations stay in the processor's cache
GPU_CHUNK_TOKENS = 50_000
QUICK_GELU_SCALE = 1.702
ACTIVATIONS: dict[str, tuple[Any, str, str]] = {  # the function, and oneDNN's name and algorithm for it
    "none": (lambda x: x, "none", ""),
    "silu": (F.silu, "swish", ""),
    "gelu": (F.gelu, "gelu", "none"),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), "gelu", "tanh"),
}


def uses_onednn(weight: Tensor) -> bool:
    """torch sends float32 products on x86 to MKL, which runs at half oneDNN's rate on AMD processors."""
    has_x86_vectors = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return weight.is_cpu and weight.dtype == torch.float32 and has_x86_vectors and bool(is_on)


class FrozenLinear:
    """x @ weight.T + bias, with a gradient for x alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype).contiguous()  # [outputs, inputs]
        self.bias = None if bias is None else bias.to(dtype)
        if uses_onednn(self.weight):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)  # laid out for about 512 rows

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        function, name, algorithm = ACTIVATIONS[activation]
        if not self.weight.is_mkldnn:
            y = F.linear(x.to(self.weight.dtype), self.weight, self.bias)
        elif x.requires_grad and torch.is_grad_enabled():
            y = _OneDnnProduct.apply(x, self)
        else:
            return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, name, [], algorithm)
        return function(y)

    @cached_property
    def transposed(self) -> "FrozenLinear":
        return FrozenLinear(self.weight.to_dense().T, None, self.weight.dtype)


class _OneDnnProduct(torch.autograd.Function):
    """oneDNN's operator has no derivative of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: FrozenLinear) -> Tensor:
        ctx.layer = layer
        return layer(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.layer.transposed(gradient), None


def attend(queries: Tensor, keys: Tensor, values: Tensor, heads: int, mask: Tensor | None = None) -> Tensor:
    """Multi-head attention: [batch, tokens, width] in and out."""
    q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (queries, keys, values))
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask).transpose(1, 2).flatten(2)


class Block:
    """A clip.model.ResidualAttentionBlock cut at the attention, which each encoder does in its own way."""

    def __init__(self, block: Any, dtype: torch.dtype, activation: str) -> None:
        attention, mlp = block.attn, block.mlp
        self.heads = attention.num_heads
        self.ln_1, self.ln_2 = block.ln_1, block.ln_2
        self.qkv = FrozenLinear(attention.in_proj_weight, attention.in_proj_bias, dtype)
        self.out = FrozenLinear(attention.out_proj.weight, attention.out_proj.bias, dtype)
        # QuickGELU(x) = silu(1.702 x) / 1.702: with the constants in the weights it is one fused operation.
        scale, self.activation = (QUICK_GELU_SCALE, "silu") if activation == "quickgelu" else (1, activation)
        self.expand = FrozenLinear(mlp.c_fc.weight * scale, mlp.c_fc.bias * scale, dtype)
        self.contract = FrozenLinear(mlp.c_proj.weight / scale, mlp.c_proj.bias, dtype)

    def queries_keys_values(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = self.qkv(self.ln_1(x)).chunk(3, dim=-1)
        return queries, keys, values

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended)
        return x + self.contract(self.expand(self.ln_2(x), self.activation))

    def __call__(self, x: Tensor) -> Tensor:
        return self.finish(x, attend(*self.queries_keys_values(x), self.heads))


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
