"""CLIP's frozen image encoder, with GL-MCM's local features beside the global one.

The same pass gives the open-set detector three descriptors of a photo, from the middle layers and the last.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_eval

from apt_ood.clip.layers import (
    HEAD_WIDTH,
    Weights,
    attend,
    cut_patches,
    in_chunks,
    linear,
    load_blocks,
    norm,
    pool_patches,
    under,
)
from apt_ood.clip.products import FrozenLinear
from apt_ood.clip.weights import OPENAI_PIXELS, PixelStatistics

DESCRIPTORS = ("clip last", "clip middle", "clip late")

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]  # features; those before `projection`; two earlier layers' patches


class VisionTransformer:
    def __init__(self, weights: Weights, dtype: torch.dtype, activation: str, ranges: Tensor | None = None) -> None:
        self.class_embedding, self.positions = weights["class_embedding"], weights["positional_embedding"]
        self.patch_size, self.width = weights["conv1.weight"].shape[-1], weights["proj"].shape[1]
        self.resolution = self.patch_size * math.isqrt(len(self.positions))
        self.embed = FrozenLinear(weights["conv1.weight"].permute(0, 2, 3, 1).flatten(1), None, dtype)
        self.ln_pre, self.ln_post = norm(weights, "ln_pre"), norm(weights, "ln_post")
        self.blocks = load_blocks(under("transformer.resblocks.", weights), dtype, activation, statistics=ranges)
        self.projection, self.project = weights["proj"], FrozenLinear(weights["proj"].T, None, dtype)
        self.widths = [len(self.class_embedding)] * 3

    def __call__(self, images: Tensor, with_regions: bool) -> Outputs:
        patches = self.embed(cut_patches(images, self.patch_size))
        x = torch.cat([self.class_embedding.expand(len(images), 1, -1), patches], dim=1)
        x = self.ln_pre(x + self.positions)  # [photos, 1 + regions, width]
        *early_blocks, last = self.blocks
        middle = x
        for depth, block in enumerate(early_blocks, start=1):
            x = block(x)
            middle = x if depth == len(self.blocks) // 2 else middle

        # In the last block only the class token attends. A patch takes its own value vector instead (GL-MCM).
        queries, keys, values = last.queries_keys_values(x)
        # 16 queries, not 1: the rounding of a lone query depends on the photo's place in the batch.
        attended = attend(queries[:, :16], keys, values)[:, :1]
        if with_regions:
            attended = torch.cat([attended, values[:, 1:]], dim=1)
        final = self.ln_post(last.finish(x[:, : attended.shape[1]], attended))
        return self.project(final), final, middle[:, 1:], x[:, 1:]


class ResNet:
    def __init__(self, visual: Any, dtype: torch.dtype) -> None:
        for module in list(visual.modules()):
            for n in "123":
                if hasattr(module, f"bn{n}"):  # a frozen batch norm folds into the convolution before it
                    fused = fuse_conv_bn_eval(getattr(module, f"conv{n}"), getattr(module, f"bn{n}"))
                    setattr(module, f"conv{n}", fused)
                    setattr(module, f"bn{n}", torch.nn.Identity())
        pool, visual.attnpool = visual.attnpool, torch.nn.Identity()
        self.trunk = visual.to(dtype, memory_format=torch.channels_last)
        self.positions, self.resolution = pool.positional_embedding, visual.input_resolution
        self.width = visual.output_dim
        self.projection = torch.eye(self.width, device=self.positions.device)  # its own is part of the pool
        self.query = linear(weights := pool.state_dict(), "q_proj", dtype, HEAD_WIDTH**-0.5)
        self.key, self.value, self.project = (linear(weights, f"{letter}_proj", dtype) for letter in "kvc")
        self.widths = [visual.output_dim, *(layer[-1].conv3.out_channels for layer in (visual.layer2, visual.layer3))]

    def __call__(self, images: Tensor, with_regions: bool) -> Outputs:
        trunk, x = self.trunk, images.permute(0, 3, 1, 2).to(self.trunk.conv1.weight.dtype)
        for convolution in (trunk.conv1, trunk.conv2, trunk.conv3):
            x = convolution(x).relu()
        middle = trunk.layer2(trunk.layer1(trunk.avgpool(x)))
        late = trunk.layer3(middle)
        middle, late, cells = (each.flatten(2).transpose(1, 2).float() for each in (middle, late, trunk.layer4(late)))
        x = torch.cat([cells.mean(dim=1, keepdim=True), cells], dim=1) + self.positions
        attended = attend(self.query(x[:, :1]), self.key(x), self.value(x))
        if with_regions:
            attended = torch.cat([attended, self.value(cells)], dim=1)  # without positions, as in LoCoOp
        features = self.project(attended)
        return features, features, middle, late


class ImageEncoder:
    def __init__(self, network: VisionTransformer | ResNet, pixels: PixelStatistics = OPENAI_PIXELS) -> None:
        self.network, self.resolution, self.width = network, network.resolution, network.width
        device = network.positions.device
        self.tokens = len(self.network.positions)  # 1 + regions
        self.mean, self.std = torch.tensor(pixels, device=device)

    @torch.no_grad()
    def encode(self, pixels: Tensor, with_regions: bool, describe: bool, patches: bool = False) -> dict[str, Tensor]:
        """uint8 [photos, side, side, 3] -> "features" as below.

        If asked, also the DESCRIPTORS [photos, their width], and "patches": the regions before the projection.
        """

        def outputs(chunk: Tensor) -> dict[str, Tensor]:
            features, last, middle, late = self.network((chunk / 255 - self.mean) / self.std, with_regions)
            descriptors = [last[:, 0], pool_patches(middle), pool_patches(late, central=True)] if describe else []
            asked = dict(zip(DESCRIPTORS, descriptors, strict=False)) | ({"patches": last[:, 1:]} if patches else {})
            return {"features": features, **asked}

        return in_chunks(outputs, pixels, self.tokens)

    def __call__(self, pixels: Tensor, with_regions: bool = True) -> Tensor:
        """Unit float32 [photos, 1 + regions, width], the global feature first."""
        return self.encode(pixels, with_regions, describe=False)["features"]
