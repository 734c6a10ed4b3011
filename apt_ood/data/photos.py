"""Photo files -> the square uint8 views that the image encoder takes."""

import hashlib
import io
import math
import os
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from apt_ood.errors import InputError, first_few

CENTRE = -1  # the view used for scoring; views 0, 1, 2, ... are random training crops
MAX_PIXELS = 120_000_000
MAX_ASPECT = 100
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")  # not EPS, for which Pillow runs Ghostscript
END_MARKERS = {"JPEG": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}


class UnreadablePhoto(InputError):
    pass


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn whatever goes wrong with a photo into an error that names it."""
    try:
        yield
    except Image.UnidentifiedImageError:
        if path.lower().endswith((".heic", ".heif")):
            raise UnreadablePhoto(f"{path} is a HEIC photo, which cannot be read: export it as JPEG") from None
        raise UnreadablePhoto(f"{path} is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise UnreadablePhoto(f"{path} cannot be read ({getattr(error, 'strerror', None) or error})") from None


def open_header(file: io.BufferedIOBase) -> Image.Image:
    image = Image.open(file, formats=FORMATS)  # type: ignore[arg-type]
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
        raise ValueError(
            f"{image.width} x {image.height} is past the limit of {MAX_PIXELS // 10**6} megapixels "
            f"and {MAX_ASPECT} to 1: scale or crop it"
        )
    return image


def problem_of(path: str) -> UnreadablePhoto | None:
    """Finds a missing, foreign, oversized or cut-off file, without decoding a sound one."""
    try:
        with reading(path), open(path, "rb") as file:
            image = open_header(file)
            marker = END_MARKERS.get(image.format or "", b"")
            file.seek(-len(marker), os.SEEK_END)
            if file.read() != marker:
                image.load()
    except UnreadablePhoto as error:
        return error
    return None


def check_photos(paths: Iterable[str]) -> None:
    if problems := list(filter(None, map(problem_of, paths))):
        raise UnreadablePhoto(f"{first_few(problems)}. Replace or remove {'it' if len(problems) == 1 else 'them'}.")


def digest(data: bytes) -> bytes:
    """What identifies a photo, wherever it lies and whatever it is called."""
    return hashlib.sha256(data).digest()[:16]


def file_digest(path: str) -> str:
    """Empty if the file cannot be opened, which whatever decodes it will report."""
    with suppress(OSError):
        return digest(Path(path).read_bytes()).hex()
    return ""


def read(path: str) -> Image.Image:
    with reading(path):
        return decode(Path(path).read_bytes())


def decode(data: bytes) -> Image.Image:
    """The photo as a viewer shows it: upright, 8-bit RGB, on white where it is transparent."""
    image = open_header(io.BytesIO(data))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers of no known range: export it with 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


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
