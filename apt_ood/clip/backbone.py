"""Load CLIP onto the device and in the precision asked for."""

import hashlib
import os
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from clip.model import build_model

from apt_ood.cli import DEFAULT_BACKBONE
from apt_ood.clip.image_encoder import ImageEncoder
from apt_ood.clip.text_encoder import TextEncoder
from apt_ood.clip.weights import HUB, read_tensors, stated_activation, weights_file
from apt_ood.errors import InputError, warn
from apt_ood.processes import pick_device


@dataclass(eq=False)
class Backbone:
    name: str  # a key of HUB, or an absolute path
    digest: str  # of the weights' values, whatever file they came in, and of the activation
    activation: str
    device: torch.device
    dtype: torch.dtype
    logit_scale: float
    image: ImageEncoder
    text: TextEncoder

    @property
    def key(self) -> str:
        """Of its features in a cache."""
        return f"{self.digest[:16]} {self.dtype}"


def load_clip(path: Path, device: torch.device) -> tuple[Any, str]:
    """A frozen float32 clip.model.CLIP, and the digest of its weights."""
    state = read_tensors(path)
    try:
        # On the meta device, build_model only works out the architecture: it skips the random initialisation.
        with torch.device("meta"):
            model = build_model({name: tensor.to("meta") for name, tensor in state.items()}).float()
    except (KeyError, RuntimeError, AssertionError) as error:
        raise InputError(f"--backbone {path} does not hold CLIP under OpenAI's names ({error!s:.80}).") from None
    digest = hashlib.sha256()
    weights = {}
    for name, placeholder in sorted(model.state_dict().items()):
        tensor = state.get(name, torch.zeros(())).to(placeholder.dtype).contiguous()  # batch counters may be absent
        if tensor.is_floating_point():
            digest.update(zlib.crc32(tensor.numpy().data).to_bytes(4))  # faster than hashing all 600 MB
        # Copy out of the mapped file whatever layers.py does not copy itself, so that the file leaves memory.
        weights[name] = tensor.to(device, copy=not ("resblocks" in name and tensor.ndim == 2))
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False), digest.hexdigest()


def load_backbone(
    backbone: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    activation: str | None = None,
    digest: str | None = None,  # of the weights that a stored run needs
) -> Backbone:
    name, place = backbone or DEFAULT_BACKBONE, pick_device(device)
    dtype = getattr(torch, precision or ("float16" if place.type == "cuda" else "float32"))
    path = weights_file(name, digest)
    if name in HUB:
        return build_backbone(name, path, place, dtype, activation or "quickgelu")
    return build_backbone(os.path.abspath(name), path.absolute(), place, dtype, activation)


@lru_cache(maxsize=1)  # a preset trains many runs in one process
def build_backbone(name: str, path: Path, device: torch.device, dtype: torch.dtype, activation: str | None) -> Backbone:
    model, digest = load_clip(path, device)
    stated = stated_activation(path, digest)
    if not (activation := activation or stated):
        raise InputError(
            f"{path} does not tell its activation. Put its open_clip_config.json beside it, or give --activation: "
            "quickgelu for OpenAI's, MetaCLIP and DFN weights, gelu for most of LAION's."
        )
    if stated not in (None, activation):
        warn(f"{path} was trained with {stated}, and runs here with {activation}. Train again without --activation.")
    if activation != "quickgelu":
        digest = hashlib.sha256(f"{digest} {activation}".encode()).hexdigest()
    encoders = ImageEncoder(model.visual, dtype, activation), TextEncoder(model, dtype, activation)
    return Backbone(name, digest, activation, device, dtype, model.logit_scale.exp().item(), *encoders)
