"""The precisions in which the encoders run, and which of them a machine has natively."""

import os
import re
from dataclasses import dataclass

import torch

from apt_ood.cli import DEFAULT_BACKBONE
from apt_ood.clip.weights import HUB


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of the matrix products
    int8: bool = False  # but in the image encoders, those that follow a layer norm are in 8 bits

    @property
    def name(self) -> str:
        return "int8" if self.int8 else str(self.dtype).removeprefix("torch.")

    def __str__(self) -> str:
        return f"{self.dtype}{' int8' * self.int8}"


def has_onednn() -> bool:
    """Its operators are private to torch, so they are looked for. Without them the plain ones serve."""
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    has_operators = all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_reorder_linear_weight"))
    return bool(is_on) and has_operators and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def _has(probe: str, limits: str) -> bool:
    """Whether the processor has these AVX-512 instructions, and neither torch nor oneDNN is told to do without."""
    limit = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "ALL").upper()
    is_allowed = re.search(f"{limits}|BF16|FP16|AMX|AVX10|ALL|DEFAULT", limit)
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return bool(has_onednn() and is_allowed and is_wide and getattr(torch.cpu, probe, bool)())


def has_bfloat16() -> bool:
    return _has("_is_avx512_bf16_supported", "BF16")


def has_int8() -> bool:
    """Without VNNI, sums of 8-bit products saturate."""
    has_operators = all(hasattr(torch.ops.onednn, name) for name in ("qlinear_pointwise", "qlinear_prepack"))
    return has_operators and _has("_is_vnni_supported", "CORE_VNNI")


def fastest_float(device: torch.device) -> str:
    return "float16" if device.type == "cuda" else "bfloat16" if has_bfloat16() else "float32"


def pick_precision(name: str | None, stored: str | None, backbone: str, device: torch.device) -> Precision:
    """The flag's; else that of a stored run or threshold; else the fastest that is measured to keep the results."""
    if not (name := name or (stored and usable(stored, device))) and device.type == "cpu":
        if backbone == DEFAULT_BACKBONE and has_int8():
            name = "int8"
        elif backbone not in HUB:
            name = "float32"
    dtype = fastest_float(device) if name in (None, "int8") else str(name)
    return Precision(getattr(torch, dtype), name == "int8")


def usable(stored: str, device: torch.device) -> str:
    """Where a stored 16-bit precision is not native, float32 is as near to it as its own rounding, and faster."""
    return stored if stored in ("int8", fastest_float(device)) else "float32"
