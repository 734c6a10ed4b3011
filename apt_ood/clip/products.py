"""Matrix products with frozen weights, in each precision and on the fastest operator that the machine has."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from apt_ood.clip.precision import has_bfloat16, has_int8, has_onednn

MARGIN, ZERO = 1.05, 128  # room beyond the measured range; the byte that stands for its middle
ACTIVATIONS: dict[str, tuple[Any, str, str]] = {  # the function, and oneDNN's name and algorithm for it
    "none": (lambda x: x, "none", ""),
    "silu": (F.silu, "swish", ""),
    "gelu": (F.gelu, "gelu", "none"),
    "gelu_tanh": (partial(F.gelu, approximate="tanh"), "gelu", "tanh"),
}


def uses_onednn(weight: Tensor) -> bool:
    """torch sends float32 products on x86 to MKL, at half oneDNN's rate on AMD. oneDNN also lays weights out once."""
    is_native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16())
    return weight.is_cpu and is_native and has_onednn()


@dataclass
class Norm:
    weight: Tensor
    bias: Tensor
    epsilon: float = 1e-5

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon)


class FrozenLinear:
    """x @ weight.T + bias, with a gradient for x alone."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self.weight = weight.to(dtype).contiguous()  # [outputs, inputs]
        self.bias = None if bias is None else bias.to(dtype)
        if uses_onednn(self.weight):
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, 512)  # laid out for about 512 rows

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        function, name, algorithm = ACTIVATIONS[activation]
        x = x.to(self.weight.dtype)
        if not self.weight.is_mkldnn:
            y = F.linear(x, self.weight, self.bias)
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


class NormedLinear:
    def __init__(self, norm: Norm, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self.norm, self.linear = norm, FrozenLinear(weight, bias, dtype)

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        return self.linear(self.norm(x), activation)


class Int8NormedLinear:
    """Outlier channels are moved half-way into the weights (SmoothQuant; Xiao et al., 2023).

    That and the scaling to 0..255 fold into the norm's own weights, so they cost nothing. Products that follow no norm
    stay in floats: their inputs have outliers in single tokens, which no fixed range holds.
    """

    def __init__(self, norm: Norm, weight: Tensor, bias: Tensor, dtype: torch.dtype, statistics: Tensor) -> None:
        """`statistics` are the lowest, highest and mean value of each channel after the norm."""
        low, high, mean = statistics
        middle, reach = (low + high) / 2, ((high - low) / 2).clamp(min=1e-3)
        steps = (reach / weight.abs().amax(dim=0).clamp(min=1e-5)).sqrt()
        steps *= MARGIN * (reach / steps).max() / 127
        scaled = weight * steps
        scales = (scaled.abs().amax(dim=1) / 127).clamp(min=1e-12)
        integers = scaled.div_(scales[:, None]).round_()
        # The bias makes the mean input come out exactly, whatever the weights' rounding.
        self.bias = bias + weight @ mean - scales * (integers @ ((mean - middle) / steps + ZERO))
        self.norm = Norm(norm.weight / steps, (norm.bias - middle) / steps + ZERO + 0.5, norm.epsilon)  # 0.5: to round
        self.scales, self.zeros, self.dtype = scales, torch.zeros(len(scales), dtype=torch.long), dtype
        if weight.is_cpu and has_int8():
            self.packed, self.plain = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), [512, len(low)]), None
        else:  # the same numbers in floats, so that a stored threshold keeps its meaning anywhere
            self.plain = FrozenLinear(
                integers * scales[:, None], self.bias + ZERO * scales * integers.sum(dim=1), dtype
            )

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        levels = self.norm(x).clamp_(0, 255)
        if self.plain:
            return self.plain(levels.floor_() - ZERO, activation)
        _, name, algorithm = ACTIVATIONS[activation]
        inputs = levels.to(torch.uint8), 1.0, 0, self.packed, self.scales, self.zeros, self.bias
        return torch.ops.onednn.qlinear_pointwise(*inputs, 1.0, 0, self.dtype, name, [], algorithm)
