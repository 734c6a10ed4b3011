"""Batches of (photo, view) -> image features, from the cache or the encoder.

Threads read and decode the coming batches meanwhile; Pillow, hashlib and SQLite all release the interpreter lock.
"""

import os
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from apt_ood import processes
from apt_ood.clip import siglip
from apt_ood.clip.backbone import Backbone, load_backbone
from apt_ood.clip.image_encoder import DESCRIPTORS
from apt_ood.clip.siglip import Siglip, load_siglip
from apt_ood.clip.weights import is_on_hub
from apt_ood.data import decoding, photos
from apt_ood.data.feature_cache import FeatureCache

BATCHES_AHEAD = 2
VIEWS_PER_TASK = 32

Request = tuple[str, int]  # a path and a view number
Descriptors = dict[str, Tensor]  # what the open-set detector reads: unit float32 [photos, width] by name


@dataclass
class Batch:
    features: Tensor  # unit float32 [readable views, 1 + regions, width], the global feature first
    paths: list[str]  # of those views
    errors: dict[str, photos.UnreadablePhoto]  # by path; these have no row in `features`
    descriptors: Descriptors = field(default_factory=dict)
    patches: Tensor | None = None  # unit [views, regions, their width]: the regions before CLIP's projection

    def complete(self) -> "Batch":
        """Where no photo may be left out."""
        for error in self.errors.values():
            raise photos.UnreadablePhoto(f"{error}. Replace or remove it.")
        return self


@dataclass
class Encoder:
    key: str  # of its weights and precision
    shapes: dict[str, tuple[int, ...]]  # of each output for one view
    encode: Callable[[Tensor], dict[str, Tensor]]

    def entry(self, view: "_View", output: str) -> str:
        return f"{view.key} {self.key} {output}"


@dataclass
class _View:
    path: str
    key: str
    cached: dict[str, np.ndarray]  # by output
    pixels: np.ndarray | None  # unless all outputs are cached


def as_batch(outputs: dict[str, Tensor], paths: list[str], errors: dict[str, photos.UnreadablePhoto]) -> Batch:
    features, patches = outputs.pop("features"), outputs.pop("patches", None)
    return Batch(features, paths, errors, {"clip": features[:, 0], **outputs}, patches)


class FeatureSource:
    def __init__(
        self,
        backbone: Backbone,
        cache: Path | None = None,
        cache_gb: float = 0,
        second: str = "none",
        patches: bool = False,  # whether a batch with regions has its patches too
    ) -> None:
        self.backbone, self.second_name, self.patches = backbone, second, patches
        self.cache = cache and FeatureCache(cache, cache_gb)
        self.encoded = 0  # views that were not in the cache

    @cached_property
    def second(self) -> Siglip | None:
        if self.second_name == "none":
            return None
        return load_siglip(self.second_name, self.backbone.device, self.backbone.precision)

    def encoders(self, with_regions: bool, describe: bool) -> list[Encoder]:
        image = self.backbone.image
        shapes: dict[str, tuple[int, ...]] = {"features": (image.tokens if with_regions else 1, image.width)}
        if describe:
            shapes |= {name: (width,) for name, width in zip(DESCRIPTORS, image.network.widths, strict=True)}
        if patches := self.patches and with_regions:
            shapes["patches"] = image.tokens - 1, len(image.network.projection)
        encode = partial(image.encode, with_regions=with_regions, describe=describe, patches=patches)
        encoders = [Encoder(self.backbone.key, shapes, encode)]
        if describe and (second := self.second):
            shapes = dict.fromkeys(("siglip", "siglip middle"), (second.width,))
            encoders.append(
                Encoder(f"{second.digest[:16]} {second.precision} {image.resolution}", shapes, second.encode)
            )
        return encoders

    def stream(
        self, batches: Iterable[Sequence[Request]], with_regions: bool = True, describe: bool = False
    ) -> Iterator[Batch]:
        encoders = self.encoders(with_regions, describe)
        with ExitStack() as stack:
            if self.cache:
                stack.enter_context(closing(self.cache))
            readers = stack.enter_context(ThreadPoolExecutor(min(16, os.cpu_count() or 1)))
            writer = stack.enter_context(ThreadPoolExecutor(1))
            started = (
                [(path, readers.submit(self._load, path, views, encoders)) for path, views in _tasks(batch)]
                for batch in batches
            )
            ahead = deque(islice(started, BATCHES_AHEAD))
            stored: Future | None = None
            recent: deque[dict[str, Tensor]] = deque(maxlen=BATCHES_AHEAD + 2)  # what those ahead found no trace of yet
            while ahead:
                views, errors = [], {}
                for path, task in ahead.popleft():
                    try:
                        views += task.result()
                    except photos.UnreadablePhoto as error:
                        errors[path] = error
                ahead.extend(islice(started, 1))
                new: dict[str, Tensor] = {}
                recent.append(new)
                outputs = self._outputs(views, encoders, ChainMap(*reversed(recent)))
                self.encoded += len({key.split(maxsplit=1)[0] for key in new})
                if self.cache and new:
                    if stored:
                        stored.result()  # a slow disk holds the run back instead of filling its memory
                    stored = writer.submit(_store, self.cache, new)
                yield as_batch(outputs, [view.path for view in views], errors)

    def _outputs(self, views: list[_View], encoders: list[Encoder], fresh: ChainMap[str, Tensor]) -> dict[str, Tensor]:
        """Always through float16, so that no result depends on what was cached. `fresh` gains what is encoded."""
        outputs = {}
        for encoder in encoders:
            hits = [index for index, view in enumerate(views) if encoder.shapes.keys() <= view.cached.keys()]
            misses = {
                index: view for index, view in enumerate(views) if not encoder.shapes.keys() <= view.cached.keys()
            }
            first = next(iter(encoder.shapes))
            new = {view.key: view for view in misses.values() if encoder.entry(view, first) not in fresh}
            encoded = encoder.encode(self._to_device([view.pixels for view in new.values()])) if new else {}
            for name, shape in encoder.shapes.items():
                outputs[name] = torch.empty(len(views), *shape, device=self.backbone.device)
                if new:
                    fresh.update(
                        zip((encoder.entry(view, name) for view in new.values()), encoded[name].half(), strict=True)
                    )
                if hits:
                    _fill(outputs[name], hits, self._to_device([views[index].cached[name] for index in hits]))
                if misses:
                    _fill(
                        outputs[name],
                        list(misses),
                        torch.stack([fresh[encoder.entry(view, name)] for view in misses.values()]),
                    )
        return outputs

    def shared_stream(self, batches: Iterable[Sequence[Request]], with_regions: bool) -> Iterator[Batch]:
        """Like stream(), but under torchrun each process encodes a share of every batch, and all get the whole."""
        for batch in self.stream(map(processes.my_share, batches), with_regions):
            shares = processes.gather((batch.paths, batch.errors))
            paths = [path for share, _ in shares for path in share]
            errors = {path: error for _, share in shares for path, error in share.items()}
            whole = partial(processes.gather_rows, lengths=[len(share) for share, _ in shares])
            patches = None if batch.patches is None else whole(batch.patches)
            yield Batch(whole(batch.features), paths, errors, patches=patches)

    def centre_views(
        self, paths: Sequence[str], label: str, with_regions: bool = True, describe: bool = False
    ) -> Iterator[Batch]:
        """The scoring view of each photo, in order, with a progress bar."""
        size = 16 if self.backbone.device.type == "cpu" else 256
        requests = [(path, photos.CENTRE) for path in paths]
        batches = (requests[start : start + size] for start in range(0, len(paths), size))
        with processes.progress(total=len(paths), desc=label, unit="photo", leave=False) as bar:
            for batch in self.stream(batches, with_regions, describe):
                yield batch
                bar.update(min(size, len(paths) - bar.n))

    def descriptors(self, paths: Sequence[str], describe: bool = True, skip_unreadable: bool = False) -> Descriptors:
        """Of each photo's scoring view, in every process. Without `describe`, only CLIP's global feature."""
        batches = self.centre_views(processes.my_share(paths), "photos", False, describe)
        parts = [(batch if skip_unreadable else batch.complete()).descriptors for batch in batches]
        parts = parts or [next(self.stream([[]], False, describe)).descriptors]
        rows = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        lengths = processes.gather(len(rows["clip"]))
        return {name: processes.gather_rows(values, lengths) for name, values in rows.items()}

    def _load(self, path: str, view_numbers: list[int], encoders: list[Encoder]) -> list[_View]:
        with photos.reading(path):
            data = photos.file_bytes(path)
        wanted = [(each, name, shape) for each in encoders for name, shape in each.shapes.items()]
        digest, views, image = photos.digest(data), [], None
        for number in view_numbers:
            view = _View(path, f"{digest.hex()}/{number}", {}, None)
            for encoder, name, shape in wanted:
                if self.cache and (values := self.cache.get(encoder.entry(view, name), shape)) is not None:
                    view.cached[name] = values
            if len(view.cached) < len(wanted):
                with photos.reading(path):
                    image = image or decoding.decode(data)
                view.pixels = photos.make_view(image, digest, number, self.backbone.image.resolution)
            views.append(view)
        return views

    def _to_device(self, arrays: list[Any]) -> Tensor:
        device = self.backbone.device
        dtype = torch.uint8 if arrays[0].dtype == np.uint8 else torch.float16
        stacked = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=device.type == "cuda")
        np.stack(arrays, out=stacked.numpy())
        return stacked.to(device, non_blocking=True)


def _fill(features: Tensor, indices: list[int], values: Tensor) -> None:
    if len(indices) == len(features):
        features.copy_(values)
    else:
        features.index_copy_(0, torch.tensor(indices).to(features.device, non_blocking=True), values.float())


def _tasks(batch: Sequence[Request]) -> Iterator[tuple[str, list[int]]]:
    """Neighbouring views of one photo share its decoding."""
    for path, requests in groupby(batch, key=lambda request: request[0]):
        views = [view for _, view in requests]
        for start in range(0, len(views), VIEWS_PER_TASK):
            yield path, views[start : start + VIEWS_PER_TASK]


def _store(cache: FeatureCache, new: dict[str, Tensor]) -> None:
    """In the writer's thread, so that the step does not wait for the GPU."""
    cache.put({key: values.cpu().numpy() for key, values in new.items()})


def open_features(
    cache: Path | None = None,
    cache_gb: float = 20,
    second_encoder: str | None = None,
    patches: bool = False,
    **options: Any,
) -> FeatureSource:
    """`options` are load_backbone()'s. Whoever brings a weights file may be offline, so nothing more is downloaded."""
    backbone = load_backbone(**options)
    second = second_encoder or (siglip.NAME if is_on_hub(backbone.name) else "none")
    second = second if second in (siglip.NAME, "none") else os.path.abspath(second)
    return FeatureSource(backbone, cache, cache_gb, second, patches)
