"""Batches of (photo, view) -> image features, from the cache or the encoder.

Threads read and decode the coming batches meanwhile; Pillow, hashlib and SQLite all release the interpreter lock.
"""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from apt_ood import processes
from apt_ood.clip.backbone import Backbone, load_backbone
from apt_ood.data import decoding, photos
from apt_ood.data.feature_cache import FeatureCache

BATCHES_AHEAD = 2
VIEWS_PER_TASK = 32

Request = tuple[str, int]  # a path and a view number


@dataclass
class Batch:
    features: Tensor  # unit float32 [readable views, 1 + regions, width], the global feature first
    paths: list[str]  # of those views
    errors: dict[str, photos.UnreadablePhoto]  # by path; these have no row in `features`

    def complete(self) -> Tensor:
        """The features, where no photo may be left out."""
        for error in self.errors.values():
            raise photos.UnreadablePhoto(f"{error}. Replace or remove it.")
        return self.features


@dataclass
class _View:
    path: str
    key: tuple[bytes, int]
    array: np.ndarray  # float16 features if cached, otherwise uint8 pixels
    cached: bool


def open_cache(backbone: Backbone, folder: Path, max_gb: float) -> FeatureCache:
    return FeatureCache(folder, max_gb, f"{backbone.digest[:16]} {backbone.dtype}", backbone.image.width)


class FeatureSource:
    def __init__(self, backbone: Backbone, cache_folder: Path | None = None, cache_gb: float = 0) -> None:
        self.backbone, self.encoder = backbone, backbone.image
        self.cache = cache_folder and open_cache(backbone, cache_folder, cache_gb)
        self.encoded = 0  # views that were not in the cache

    def stream(self, batches: Iterable[Sequence[Request]], with_regions: bool = True) -> Iterator[Batch]:
        rows = self.encoder.tokens if with_regions else 1
        with ExitStack() as stack:
            if self.cache:
                stack.enter_context(closing(self.cache))
            readers = stack.enter_context(ThreadPoolExecutor(min(16, os.cpu_count() or 1)))
            writer = stack.enter_context(ThreadPoolExecutor(1))
            started = (
                [(path, readers.submit(self._load, path, views, rows)) for path, views in _tasks(batch)]
                for batch in batches
            )
            ahead = deque(islice(started, BATCHES_AHEAD))
            stored: Future | None = None
            while ahead:
                views, errors = [], {}
                for path, task in ahead.popleft():
                    try:
                        views += task.result()
                    except photos.UnreadablePhoto as error:
                        errors[path] = error
                # Always through float16, so that a result does not depend on what was in the cache.
                hits = [index for index, view in enumerate(views) if view.cached]
                misses = [index for index, view in enumerate(views) if not view.cached]
                features = torch.empty(len(views), rows, self.encoder.width, device=self.backbone.device)
                ahead.extend(islice(started, 1))
                if hits:
                    self._fill(features, hits, self._to_device([views[index].array for index in hits]))
                if misses:
                    new = self.encoder(self._to_device([views[index].array for index in misses]), with_regions).half()
                    self._fill(features, misses, new)
                    self.encoded += len(misses)
                    if self.cache:
                        if stored:
                            stored.result()  # a slow disk holds the run back instead of filling its memory
                        stored = writer.submit(_store, self.cache, [views[index].key for index in misses], new)
                yield Batch(features, [view.path for view in views], errors)

    def shared_stream(self, batches: Iterable[Sequence[Request]], with_regions: bool) -> Iterator[Batch]:
        """Like stream(), but under torchrun each process encodes a share of every batch, and all get the whole."""
        for batch in self.stream(map(processes.my_share, batches), with_regions):
            shares = processes.gather((batch.paths, batch.errors))
            paths = [path for share, _ in shares for path in share]
            errors = {path: error for _, share in shares for path, error in share.items()}
            yield Batch(processes.gather_rows(batch.features, [len(share) for share, _ in shares]), paths, errors)

    def centre_views(self, paths: Sequence[str], label: str, with_regions: bool = True) -> Iterator[Batch]:
        """The scoring view of each photo, in order, with a progress bar."""
        size = 16 if self.backbone.device.type == "cpu" else 256
        requests = [(path, photos.CENTRE) for path in paths]
        batches = (requests[start : start + size] for start in range(0, len(paths), size))
        with processes.progress(total=len(paths), desc=label, unit="photo", leave=False) as bar:
            for batch in self.stream(batches, with_regions):
                yield batch
                bar.update(min(size, len(paths) - bar.n))

    def global_features(self, paths: Sequence[str]) -> Tensor:
        """[photos, width] of the scoring view, where no photo may be left out."""
        share = [batch.complete()[:, 0] for batch in self.centre_views(processes.my_share(paths), "photos", False)]
        rows = torch.cat([torch.empty(0, self.encoder.width, device=self.backbone.device), *share])
        return processes.gather_rows(rows, processes.gather(len(rows)))

    def _load(self, path: str, view_numbers: list[int], rows: int) -> list[_View]:
        with photos.reading(path):
            data = Path(path).read_bytes()
        digest, views, image = photos.digest(data), [], None
        for number in view_numbers:
            array = self.cache.get(digest, number, rows) if self.cache else None
            cached = array is not None
            if array is None:
                with photos.reading(path):
                    image = image or decoding.decode(data)
                array = photos.make_view(image, digest, number, self.encoder.resolution)
            views.append(_View(path, (digest, number), array, cached))
        return views

    def _to_device(self, arrays: list[np.ndarray]) -> Tensor:
        device = self.backbone.device
        dtype = torch.uint8 if arrays[0].dtype == np.uint8 else torch.float16
        stacked = torch.empty(len(arrays), *arrays[0].shape, dtype=dtype, pin_memory=device.type == "cuda")
        np.stack(arrays, out=stacked.numpy())
        return stacked.to(device, non_blocking=True)

    @staticmethod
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


def _store(cache: FeatureCache, keys: list[tuple[bytes, int]], features: Tensor) -> None:
    cache.put(keys, features.cpu().numpy())  # in the writer's thread, so that the step does not wait for the GPU


def open_features(cache: Path | None = None, cache_gb: float = 20, **options: Any) -> FeatureSource:
    """`options` are load_backbone()'s."""
    return FeatureSource(load_backbone(**options), cache, cache_gb)
