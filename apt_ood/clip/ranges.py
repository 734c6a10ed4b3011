"""The range of each channel after an image encoder's layer norms, measured once on sample photos, for int8."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from apt_ood.clip.layers import Block
from apt_ood.clip.products import NormedLinear
from apt_ood.data import photos
from apt_ood.data.feature_cache import user_cache

SAMPLES: dict[str, tuple[str, ...]] = {"sklearn": ("datasets/images/china.jpg", "datasets/images/flower.jpg")}
SAMPLES |= {"matplotlib": ("mpl-data/sample_data/grace_hopper.jpg",)}


def sample_pixels(side: int) -> Tensor:
    """Photos that two libraries ship, found without importing those, and the odd kinds of picture that users have."""
    folders = {library: Path(find_spec(library).origin).parent for library in SAMPLES}  # type: ignore[union-attr, arg-type]
    images = [photos.read(str(folders[library] / name)) for library in SAMPLES for name in SAMPLES[library]]
    views = [photos.make_view(image, b"", view, side) for image in images for view in (photos.CENTRE, 0)]
    grey, blurred = Image.fromarray(views[1]).convert("L").convert("RGB"), Image.fromarray(views[0][-32:, :32])
    odd = [
        grey,
        blurred.resize((side, side)),
        views[3] // 8,
        255 - views[1] // 4,
        0 * views[0] + 128,
        255 * (views[0] // 128),
    ]
    return torch.from_numpy(np.stack([*views, *map(np.asarray, odd)]))


def measure(blocks: list[Block], encode: Callable[[Tensor], object], side: int) -> np.ndarray:
    """float16 [blocks, 2, 3, width]: the lowest, highest and mean value after each norm. It spoils the blocks."""
    seen: list[list[Tensor]] = []

    def observed(layer: NormedLinear, own: list[Tensor], x: Tensor, activation: str = "none") -> Tensor:
        rows = layer.norm(x).flatten(0, -2)
        own.append(torch.stack([rows.amin(dim=0), rows.amax(dim=0), rows.mean(dim=0)]))
        return layer(x, activation)

    for block, name in product(blocks, ("qkv", "expand")):
        seen.append([])
        setattr(block, name, partial(observed, getattr(block, name), seen[-1]))
    encode(sample_pixels(side).to(blocks[0].out.weight.device))
    low, high, mean = torch.stack(list(map(torch.stack, seen))).unbind(dim=2)  # each [norms, chunks, width]
    return torch.stack([low.amin(1), high.amax(1), mean.mean(1)], dim=1).unflatten(0, (-1, 2)).half().cpu().numpy()


def channel_ranges(digest: str, width: int, measure_now: Callable[[], np.ndarray]) -> Tensor:
    with closing(user_cache()) as cache:
        if (ranges := cache.get(key := f"channel ranges {digest}", (-1, 2, 3, width))) is None:
            cache.put({key: (ranges := measure_now())})
    return torch.tensor(ranges).float()
