"""A photo file's bytes -> the picture as a viewer shows it: upright, 8-bit RGB, on white where it is transparent."""

import io
import re
from contextlib import suppress
from typing import IO, Any

import numpy as np
import pillow_heif
from PIL import ExifTags, Image

MAX_PIXELS = 120_000_000
MAX_ASPECT = 100
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")  # not EPS, for which Pillow runs Ghostscript
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}  # by EXIF orientation
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}


def open_header(file: IO[bytes]) -> Image.Image:
    try:
        image = Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(0)
        if not pillow_heif.is_supported(file):
            raise ValueError(f"it is damaged, or in none of the formats {', '.join(FORMATS)}, HEIC") from None
        image = pillow_heif.HeifImageFile(file)  # not registered, which would change Pillow for a host program too
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_ASPECT * min(image.size):
        limits = f"{MAX_PIXELS // 10**6} megapixels and {MAX_ASPECT} to 1"
        raise ValueError(f"{image.width} x {image.height} is past the limit of {limits}: scale or crop it")
    return image


def orientation(image: Image.Image) -> int:
    with suppress(Exception):  # broken metadata is no reason to refuse the pixels
        return int(image.getexif()[ExifTags.Base.Orientation])
    return 1


def without_metadata(data: bytes) -> tuple[bytes, bytes]:
    """A PNG or JPEG with only the parts that make its pixels, and apart from it its EXIF."""
    is_png = data.startswith(b"\x89PNG")
    at = 8 if is_png else 2
    kept, exif = [data[:at]], b""
    while at + 4 < len(data) and (
        is_png or re.match(rb"\xff[^\xda\xff]", data[at : at + 2]) and data[:2] == b"\xff\xd8"
    ):
        if is_png:
            part = data[at : at + 12 + int.from_bytes(data[at : at + 4])]
            needed = part[4:8] in (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
            exif = part[8:-4] if part[4:8] == b"eXIf" else exif
        else:
            part = data[at : at + 2 + int.from_bytes(data[at + 2 : at + 4])]
            needed = part[1] < 0xE0 or part.startswith(b"\xff\xee\0\x0eAdobe")  # which tells the colour space
            exif = exif or (part[4:] if part[4:8] == b"Exif" else b"")
        kept += [part] if needed else []
        at += len(part)
    return b"".join([*kept, data[at:]]), exif


def to_8_bits(values: np.ndarray) -> np.ndarray:
    """Cameras put 8 to 14 bits into 16, and do not say so: take the fewest that hold the brightest pixel."""
    if values.dtype.kind == "f" or values.min() < 0:
        raise ValueError("its pixels are floating-point or negative, so of no known range: export it with 8 or 16 bits")
    peak = int(values.max())
    bits = max(8, peak.bit_length())
    if bits % 2 and (bits > 14 or peak < 0.9 * 2**bits):  # an odd depth is rare, so the photo must nearly fill it
        bits += 1
    if bits < 16 and not ((values % 257).any() and (values % 256).any()):  # a dark 8-bit photo, scaled up
        bits = 16
    return (values >> (bits - 8)).astype(np.uint8)


def low_bytes(data: bytes) -> np.ndarray:
    """Of 16-bit colour, Pillow keeps the high bytes. Told the opposite byte order, it keeps the others."""

    def swapped(mode: str) -> str:
        return mode[:-1] + ("L" if mode.endswith("B") else "B")

    image: Any = open_header(io.BytesIO(data))
    image.tile = [
        tile._replace(args=swapped(args) if isinstance(args := tile.args, str) else (swapped(args[0]), *args[1:]))
        for tile in image.tile
    ]
    return np.asarray(image)


def decode(data: bytes) -> Image.Image:
    try:
        return _decode(data)
    except Exception:  # Pillow parses profiles and comments that we never use, and gives up on odd ones
        bare, exif = without_metadata(data)
        if bare == data:
            raise
        return _decode(bare, exif)


def _decode(data: bytes, exif: bytes = b"") -> Image.Image:
    image = open_header(io.BytesIO(data))
    is_deep_colour = image.mode == "RGB" and "RGB;16" in str(getattr(image, "tile", ""))
    image.load()
    if exif:
        image.info["exif"] = exif
    if is_deep_colour and np.asarray(image).max() < 64:
        deep = to_8_bits(np.asarray(image).astype(np.uint16) << 8 | low_bytes(data))
        image.paste(Image.fromarray(deep))
    return as_shown(image)


def as_shown(image: Image.Image) -> Image.Image:
    image.load()  # which is when Pillow itself turns a TIFF
    turn = TURNS.get(orientation(image))
    if image.mode.startswith(("I", "F")):
        values, key = np.asarray(image), image.info.get("transparency")
        if image.mode == "I" and getattr(image, "tag_v2", {339: 2}).get(339, 1) in (1, (1,)):
            values = values.view(np.uint32)  # Pillow reads a TIFF of unsigned samples as signed
        image = Image.fromarray(np.where(values == key, np.uint8(255), to_8_bits(values)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode == "RGB" else image.convert("RGB")
    return image.transpose(Image.Transpose[turn]) if turn else image
