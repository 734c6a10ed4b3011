"""Load CLIP onto the device and in the precision asked for."""

import hashlib
import os
import zlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from apt_ood.cli import DEFAULT_BACKBONE
from apt_ood.clip import ranges
from apt_ood.clip.configuration import read_configuration
from apt_ood.clip.image_encoder import ImageEncoder, ResNet, VisionTransformer
from apt_ood.clip.layers import on_device, under
from apt_ood.clip.precision import Precision, pick_precision
from apt_ood.clip.text_encoder import TextEncoder
from apt_ood.clip.weights import (
    CONFIG_FILE,
    DIGESTS,
    HUB,
    HUB_PREFIX,
    OPENAI_PIXELS,
    PixelStatistics,
    pinned,
    read_tensors,
    stated_activation,
    stock_clip,
    weights_file,
)
from apt_ood.errors import InputError, warn
from apt_ood.processes import pick_device


@dataclass(eq=False)
class Backbone:
    """Each encoder is laid out when it is first used: judging a photo needs no text, and APLGOS no image."""

    name: str  # a key of HUB, hf-hub:OWNER/NAME@COMMIT, or an absolute path
    path: Path
    digest: str  # of the weights' values, whatever file they came in, and of the activation and the pixel statistics
    activation: str
    device: torch.device
    precision: Precision
    logit_scale: float
    width: int
    pixels: PixelStatistics = OPENAI_PIXELS

    @property
    def key(self) -> str:
        """Of its image features in a cache."""
        return f"{self.digest[:16]} {self.precision}"

    @cached_property
    def text(self) -> TextEncoder:
        weights = {name: tensor for name, tensor in read_tensors(self.path).items() if not name.startswith("visual.")}
        return TextEncoder(on_device(weights, self.device), self.precision.dtype, self.activation)

    @cached_property
    def image(self) -> ImageEncoder:
        weights, dtype = under("visual.", read_tensors(self.path)), self.precision.dtype
        if "proj" not in weights:
            return ImageEncoder(ResNet(load_clip(self.path, self.device)[0].visual, dtype), self.pixels)
        build = partial(VisionTransformer, on_device(weights, self.device), dtype, self.activation)

        def measure_now() -> np.ndarray:
            return ranges.measure((network := build()).blocks, ImageEncoder(network, self.pixels), network.resolution)

        statistics = (
            ranges.channel_ranges(self.digest, len(weights["proj"]), measure_now) if self.precision.int8 else None
        )
        return ImageEncoder(build(statistics), self.pixels)


def load_clip(path: Path, device: torch.device) -> tuple[Any, str]:
    """A frozen float32 clip.model.CLIP, and the digest of its weights."""
    state, build_model = read_tensors(path), stock_clip().model.build_model
    try:
        # On the meta device, build_model only works out the architecture: it skips the random initialisation.
        with torch.device("meta"):
            model = build_model({name: tensor.to("meta") for name, tensor in state.items()}).float()
    except (KeyError, RuntimeError, AssertionError) as error:
        raise InputError(
            f"--backbone {path} has another architecture than OpenAI's CLIP, or other names for its tensors "
            f"({error!s:.80}). Give a CLIP in OpenAI's or open_clip's format."
        ) from None
    digest, weights = hashlib.sha256(), {}
    for name, placeholder in sorted(model.state_dict().items()):
        tensor = state.get(name, torch.zeros(())).to(placeholder.dtype).contiguous()  # batch counters may be absent
        if tensor.is_floating_point():
            digest.update(zlib.crc32(tensor.numpy().data).to_bytes(4))  # faster than hashing all 600 MB
        weights[name] = tensor.to(device)
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False), digest.hexdigest()


def load_backbone(
    backbone: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    activation: str | None = None,
    digest: str | None = None,  # this and the next: of a stored run
    stored_precision: str | None = None,
) -> Backbone:
    name, place = backbone or DEFAULT_BACKBONE, pick_device(device)
    if name.startswith(HUB_PREFIX):
        name, config = pinned(name)
        read_configuration(config)  # refuses another architecture before its weights are downloaded
    path, chosen = weights_file(name, digest), pick_precision(precision, stored_precision, name, place)
    if name in HUB:
        return build_backbone(name, path, place, chosen, activation or "quickgelu")
    name, path = name if name.startswith(HUB_PREFIX) else os.path.abspath(name), path.absolute()
    loaded = build_backbone(
        name, path, place, chosen, activation, pixels := read_configuration(path.with_name(CONFIG_FILE))[1]
    )
    if digest and digest != loaded.digest == with_pixels(digest, pixels):  # 0.1 gave all weights OpenAI's statistics
        return replace(loaded, digest=digest, pixels=OPENAI_PIXELS)
    return loaded


def with_pixels(digest: str, pixels: PixelStatistics) -> str:
    return digest if pixels == OPENAI_PIXELS else hashlib.sha256(f"{digest} {pixels}".encode()).hexdigest()


@lru_cache(maxsize=1)  # a preset trains many runs in one process
def build_backbone(
    name: str,
    path: Path,
    device: torch.device,
    precision: Precision,
    activation: str | None,
    pixels: PixelStatistics = OPENAI_PIXELS,
) -> Backbone:
    is_pinned = name in HUB and path.parent.name == HUB[name][1]
    digest = DIGESTS[name] if is_pinned else load_clip(path, torch.device("cpu"))[1]
    stated = stated_activation(path, digest) or read_configuration(path.with_name(CONFIG_FILE))[0]
    if not (activation := activation or stated):
        raise InputError(
            f"{path} does not tell its activation. Put its open_clip_config.json beside it, or give --activation: "
            "quickgelu for OpenAI's, MetaCLIP and DFN weights, gelu for most of LAION's."
        )
    if stated not in (None, activation):
        warn(f"{path} was trained with {stated}, and runs here with {activation}. Train again without --activation.")
    if activation != "quickgelu":
        digest = hashlib.sha256(f"{digest} {activation}".encode()).hexdigest()
    weights = read_tensors(path)
    scale, width = weights["logit_scale"].float().exp().item(), weights["text_projection"].shape[1]
    return Backbone(name, path, with_pixels(digest, pixels), activation, device, precision, scale, width, pixels)
