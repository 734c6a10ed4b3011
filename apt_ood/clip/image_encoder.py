"""CLIP's frozen image encoder, with GL-MCM's local features beside the global one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_eval

from apt_ood.clip.layers import Block, FrozenLinear, attend

PIXEL_MEAN = (0.48145466, 0.4578275, 0.40821073)
PIXEL_STD = (0.26862954, 0.26130258, 0.27577711)
CPU_CHUNK_TOKENS = 800  # four ViT-B/16 photos: their activations stay in the processor's cache
GPU_CHUNK_TOKENS = 50_000


class VisionTransformer:
    def __init__(self, visual: Any, dtype: torch.dtype, quick_gelu: bool) -> None:
        self.patch_size = visual.conv1.kernel_size[0]
        self.embed = FrozenLinear(visual.conv1.weight.permute(0, 2, 3, 1).flatten(1), None, dtype)
        self.class_embedding, self.positions = visual.class_embedding, visual.positional_embedding
        self.ln_pre, self.ln_post = visual.ln_pre, visual.ln_post
        self.blocks = [Block(block, dtype, quick_gelu) for block in visual.transformer.resblocks]
        self.project = FrozenLinear(visual.proj.T, None, dtype)

    def __call__(self, images: Tensor, with_regions: bool) -> Tensor:
        size = self.patch_size
        patches = images.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3).flatten(3).flatten(1, 2)
        x = torch.cat([self.class_embedding.expand(len(images), 1, -1), self.embed(patches)], dim=1)
        x = self.ln_pre(x + self.positions)  # [photos, 1 + regions, width]
        *early_blocks, last = self.blocks
        for block in early_blocks:
            x = block.finish(x, attend(*block.queries_keys_values(x), block.heads))

        # In the last block only the class token attends. A patch takes its own value vector instead (GL-MCM).
        queries, keys, values = last.queries_keys_values(x)
        # 16 queries, not 1: the rounding of a lone query depends on the photo's place in the batch.
        attended = attend(queries[:, :16], keys, values, last.heads)[:, :1]
        if with_regions:
            attended = torch.cat([attended, values[:, 1:]], dim=1)
        return self.project(self.ln_post(last.finish(x[:, : attended.shape[1]], attended)))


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
        self.heads, self.positions = pool.num_heads, pool.positional_embedding
        self.query, self.key, self.value, self.project = (
            FrozenLinear(layer.weight, layer.bias, dtype)
            for layer in (pool.q_proj, pool.k_proj, pool.v_proj, pool.c_proj)
        )

    def __call__(self, images: Tensor, with_regions: bool) -> Tensor:
        cells = self.trunk(images.permute(0, 3, 1, 2)).flatten(2).transpose(1, 2).float()  # [photos, regions, width]
        x = torch.cat([cells.mean(dim=1, keepdim=True), cells], dim=1) + self.positions
        attended = attend(self.query(x[:, :1]), self.key(x), self.value(x), self.heads)
        if with_regions:
            attended = torch.cat([attended, self.value(cells)], dim=1)  # without positions, as in LoCoOp
        return self.project(attended)


class ImageEncoder:
    def __init__(self, visual: Any, dtype: torch.dtype, quick_gelu: bool) -> None:
        device = visual.conv1.weight.device
        self.resolution: int = visual.input_resolution
        self.width: int = visual.output_dim
        is_resnet = hasattr(visual, "attnpool")
        self.network = ResNet(visual, dtype) if is_resnet else VisionTransformer(visual, dtype, quick_gelu)
        self.tokens = len(self.network.positions)  # 1 + regions
        self.chunk = max(1, (CPU_CHUNK_TOKENS if device.type == "cpu" else GPU_CHUNK_TOKENS) // self.tokens)
        self.mean = torch.tensor(PIXEL_MEAN, device=device)
        self.std = torch.tensor(PIXEL_STD, device=device)

    @torch.no_grad()
    def __call__(self, pixels: Tensor, with_regions: bool = True) -> Tensor:
        """uint8 [photos, side, side, 3] -> unit float32 [photos, 1 + regions, width], the global feature first."""
        images = ((chunk / 255 - self.mean) / self.std for chunk in pixels.split(self.chunk))
        features = [self.network(chunk, with_regions) for chunk in images]
        return F.normalize(torch.cat(features).float(), dim=-1)
