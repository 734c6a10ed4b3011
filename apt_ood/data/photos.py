"""Photo files -> the square uint8 views that the image encoder takes."""

import hashlib
import io
import math
import os
import random
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from apt_ood.data import decoding
from apt_ood.errors import InputError, first_few

CENTRE = -1  # the view used for scoring; views 0, 1, 2, ... are random training crops


class UnreadablePhoto(InputError):
    pass


class InMemory(str):
    """Stands where a path does, for a photo that a program holds: encoded bytes, a PIL image or a uint8 RGB array."""

    photo: Any

    def __new__(cls, name: str, photo: Any) -> "InMemory":
        named = super().__new__(cls, name)
        named.photo = photo
        return named


def file_bytes(path: str) -> bytes:
    if not isinstance(path, InMemory):
        return Path(path).read_bytes()
    if isinstance(photo := path.photo, bytes | bytearray | memoryview):
        return bytes(photo)
    if isinstance(photo, np.ndarray):
        if photo.dtype != np.uint8 or photo.shape[2:] not in ((), (3,), (4,)) or photo.ndim < 2:
            raise ValueError(f"it is {photo.dtype} {list(photo.shape)}: give uint8 [height, width, 3], in RGB")
        photo = Image.fromarray(photo)
    if not isinstance(photo, Image.Image):
        raise ValueError(f"it is a {type(photo).__name__}: give a path, bytes, a PIL image or a uint8 array")
    decoding.as_shown(photo).save(buffer := io.BytesIO(), "PPM")
    return buffer.getvalue()


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn whatever goes wrong with a photo into an error that names it."""
    try:
        yield
    except Exception as error:  # a decoder can raise anything
        raise UnreadablePhoto(f"{path} cannot be read ({getattr(error, 'strerror', None) or error})") from None


def looks_whole(path: str) -> bool:
    """Spares the commonest formats a decoding: a JPEG ends as it should, or a PNG's checksums hold."""
    if isinstance(path, InMemory):
        return False
    with suppress(Exception), open(path, "rb") as file:
        image = decoding.open_header(file)
        image.verify()
        file.seek(-2, os.SEEK_END)
        return image.format == "PNG" or (image.format == "JPEG" and file.read() == b"\xff\xd9")
    return False


def upright_size(path: str) -> tuple[int, int]:
    with suppress(Exception), open(path, "rb") as file:
        if (image := decoding.open_header(file)).format == "JPEG":  # the others' headers may not tell
            return image.size[::-1] if decoding.orientation(image) in (5, 6, 7, 8) else image.size
    return read(path).size


def problem_of(path: str, thorough: bool = False) -> UnreadablePhoto | None:
    try:
        if thorough or not looks_whole(path):
            read(path)
    except UnreadablePhoto as error:
        return error
    return None


def check_photos(paths: Iterable[str], thorough: bool = False) -> None:
    """Find missing, foreign, oversized and cut-off files before the long work. `thorough` decodes them all."""
    with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as readers:
        problems = list(filter(None, readers.map(partial(problem_of, thorough=thorough), paths)))
    if problems:
        raise UnreadablePhoto(f"{first_few(problems)}. Replace or remove {'it' if len(problems) == 1 else 'them'}.")


def digest(data: bytes) -> bytes:
    """What identifies a photo, wherever it lies and whatever it is called."""
    return hashlib.sha256(data).digest()[:16]


def file_digest(path: str) -> str:
    """Empty if the file cannot be opened, which whatever decodes it will report."""
    with suppress(OSError, ValueError):
        return digest(file_bytes(path)).hex()
    return ""


def read(path: str) -> Image.Image:
    with reading(path):
        return decoding.decode(file_bytes(path))


def random_box(width: int, height: int, generator: random.Random) -> tuple[int, int, int, int]:
    """torchvision's RandomResizedCrop (area 8% to 100%, ratio 3/4 to 4/3), on a generator of its own."""
    for _ in range(10):
        area = width * height * generator.uniform(0.08, 1)
        ratio = math.exp(generator.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < w <= width and 0 < h <= height:
            left, top = generator.randint(0, width - w), generator.randint(0, height - h)
            return left, top, left + w, top + h
    w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    left, top = (width - w) // 2, (height - h) // 2
    return left, top, left + w, top + h


def make_view(image: Image.Image, photo_digest: bytes, view: int, side: int) -> np.ndarray:
    """[side, side, 3]. A function of the file's content and the view number alone, so that runs can share it.

    After changing it, raise feature_cache.VERSION.
    """
    if view == CENTRE:  # CLIP's own preprocessing
        width, height = (int(side * length / min(image.size)) for length in image.size)
        left, top = round((width - side) / 2), round((height - side) / 2)
        image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + side, top + side))
    else:
        generator = random.Random(photo_digest + view.to_bytes(8))
        image = image.crop(random_box(*image.size, generator)).resize((side, side), Image.Resampling.BICUBIC)
        if generator.random() < 0.5:
            image = ImageOps.mirror(image)
    return np.asarray(image)
