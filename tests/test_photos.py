"""Photo files as people have them, and the views cut from them."""

import io
import random
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import torch
from clip.clip import _transform
from PIL import Image, ImageOps
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from apt_ood.clip.weights import PIXEL_MEAN, PIXEL_STD
from apt_ood.data import decoding, photos

RGB = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8))
GREY, PALETTE = RGB.convert("L"), RGB.quantize(16)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(buffer, **options)
    else:
        image.save(buffer, kind, **options)
    return buffer.getvalue()


def sideways():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(RGB.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.mark.parametrize(
    ("data", "clean"),
    [
        (encoded(GREY), GREY),
        (encoded(PALETTE), PALETTE),
        (encoded(PALETTE, "GIF"), PALETTE),
        (encoded(RGB.convert("RGBA")), RGB),
        (encoded(RGB.convert("CMYK"), "TIFF"), RGB),
        (encoded(RGB, "WEBP", lossless=True), RGB),
        (encoded(RGB, "BMP"), RGB),
        (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
        (encoded(Image.new("RGBA", (4, 4), (9, 9, 9, 0))), Image.new("RGB", (4, 4), "white")),
        (encoded(Image.new("P", (4, 4), 0), transparency=0), Image.new("RGB", (4, 4), "white")),
        (sideways(), RGB),
    ],
    ids=range(11),
)
def test_odd_files_decode_as_the_clean_one(data, clean):
    np.testing.assert_array_equal(decoding.decode(data), clean.convert("RGB"))


def png_chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def exif_of(*tags):
    """From (tag, type, count, four bytes of value)."""
    entries = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("bits", [*range(8, 15), 16])
@pytest.mark.parametrize(("kind", "dtype"), [("PNG", np.uint16), ("TIFF", np.uint16), ("TIFF", np.int32)])
def test_grey_with_fewer_bits_than_its_file(bits, kind, dtype):
    grey = np.asarray(RGB)[:, :, 0] // (1 if bits % 2 else 3)  # an even depth is found in a dim photo too
    values = np.round(grey / 255 * (2**bits - 1)).astype(dtype)
    np.testing.assert_allclose(
        np.asarray(decoding.decode(encoded(Image.fromarray(values), kind)))[:, :, 0], grey, atol=1
    )


def test_other_deep_pixels():
    full = np.asarray(RGB)[:, :, 0].astype(np.uint32) * 0x01010101
    signed = encoded(Image.fromarray(full.view(np.int32)), "TIFF")
    unsigned = signed.replace(struct.pack("<HHIH", 339, 3, 1, 2), struct.pack("<HHIH", 339, 3, 1, 1))
    np.testing.assert_array_equal(np.asarray(decoding.decode(unsigned))[:, :, 0], full >> 24)
    with pytest.raises(ValueError, match="negative"):
        decoding.decode(signed)

    rows = b"".join(b"\0" + row.tobytes() for row in (np.asarray(RGB).astype(np.uint16) * 16 + 5).astype(">u2"))
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", *RGB.size, 16, 2, 0, 0, 0))
    colour = b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", zlib.compress(rows)) + png_chunk(b"IEND", b"")
    np.testing.assert_array_equal(decoding.decode(colour), RGB)

    keyed = encoded(Image.fromarray(np.array([[0x1010, 0x8080]], np.uint16)), transparency=0x1010)
    dark = encoded(Image.fromarray(np.array([[257, 20 * 257]], np.uint16)))
    assert [np.asarray(decoding.decode(data))[0, :, 0].tolist() for data in (keyed, dark)] == [[255, 128], [1, 20]]


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_orientation_is_pillows(tmp_path, kind, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    (tmp_path / "photo").write_bytes(data := encoded(RGB, kind, exif=exif))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    np.testing.assert_array_equal(decoding.decode(data), expected)
    assert photos.upright_size(str(tmp_path / "photo")) == ((30, 50) if turn > 4 else (50, 30))


@pytest.mark.parametrize("seed", range(40))
def test_odd_metadata_changes_nothing(tmp_path, seed):
    generator, turned = random.Random(seed), (0x0112, 3, 1, b"\6")
    tag = (
        generator.choice([0x011A, 0x0128, 0x0131, 0x8769, 0x8825]),
        generator.randint(1, 12),
        1,
        generator.randbytes(4),
    )
    jpeg = encoded(RGB, "JPEG", exif=exif_of(turned, tag))
    marker, start = generator.choice(
        [(0xE0, b"JFIF"), (0xE2, b"ICC_PROFILE\0"), (0xE2, b"MPF\0"), (0xED, b"Photoshop 3.0\08BIM")]
    )
    body = start + generator.randbytes(generator.randint(0, 3))
    (tmp_path / "odd.jpg").write_bytes(jpeg[:2] + bytes([0xFF, marker]) + (2 + len(body)).to_bytes(2) + body + jpeg[2:])
    photos.check_photos([str(tmp_path / "odd.jpg")])
    clean = decoding.decode(encoded(RGB, "JPEG", exif=exif_of(turned)))
    assert clean.size == (30, 50) and photos.read(str(tmp_path / "odd.jpg")).tobytes() == clean.tobytes()

    huge = b"name\0\0" + zlib.compress(bytes(3_000_000))
    chunk = png_chunk(generator.choice([b"iCCP", b"zTXt", b"pHYs", b"gAMA", b"eXIf"]), generator.choice([huge, b"x"]))
    png, at = sideways(), generator.choice([33, -12])
    if chunk[4:8] == b"eXIf":
        png = encoded(RGB)
    np.testing.assert_array_equal(decoding.decode(png[:at] + chunk + png[at:]), RGB)


def test_heic_comes_out_upright():
    smooth = RGB.resize((5, 3)).resize((160, 96), Image.Resampling.BICUBIC)
    exif = Image.Exif()
    exif[0x0112] = 6
    data = encoded(smooth.transpose(Image.Transpose.ROTATE_90), "HEIF", exif=exif.tobytes(), quality=95)
    assert np.abs(np.asarray(decoding.decode(data), dtype=int) - smooth).mean() < 4


def test_cmyk_jpeg():
    decoded = decoding.decode(encoded(Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK"), "JPEG", quality=100))
    np.testing.assert_allclose(np.asarray(decoded)[0, 0], (200, 40, 90), atol=2)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("empty.jpg", b"", "damaged"),
        ("cut.jpg", encoded(RGB, "JPEG")[:-300], "truncated"),
        ("cut.png", encoded(RGB)[:-300], "truncated"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic" + bytes(40), "cannot be read"),
        *(
            (f"cut.{kind}", encoded(RGB, kind)[:-300], "cannot be read")
            for kind in ("TIFF", "BMP", "GIF", "PPM", "HEIF")
        ),
        ("cut.jpg", encoded(RGB, "MPO", save_all=True, append_images=[RGB.resize((8, 8))])[:1200], "truncated"),
        ("float.tif", encoded(GREY.convert("F"), "TIFF"), "floating-point"),
        ("huge.png", encoded(Image.new("1", (11_000, 11_000))), "120 megapixels"),
        ("strip.png", encoded(Image.new("1", (5_000, 2))), "100 to 1"),
        ("script.jpg", encoded(RGB, "EPS"), "none of the formats"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_named(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(photos.UnreadablePhoto, match=f"{name}.*{cause}"):
        photos.check_photos([str(tmp_path / name)])


def test_bytes_after_the_end_are_no_damage(tmp_path):
    (tmp_path / "motion.jpg").write_bytes(encoded(RGB, "JPEG") + b"a video")
    assert not photos.problem_of(str(tmp_path / "motion.jpg"))


@pytest.mark.parametrize("size", [(50, 30), (31, 77), (32, 32), (33, 32), (500, 375), (7, 9)])
def test_centre_view_is_clips_preprocessing(size):
    image = RGB.resize(size)
    ours = (photos.make_view(image, b"", photos.CENTRE, 32) / 255 - PIXEL_MEAN) / PIXEL_STD
    np.testing.assert_allclose(ours.transpose(2, 0, 1), _transform(32)(image), atol=1e-5)


@pytest.mark.parametrize("size", [(500, 375), (40, 900)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    generator, image = random.Random(0), Image.new("L", size)
    boxes = [photos.random_box(*size, generator) for _ in range(1500)]
    ours = [(top, left, bottom - top, right - left) for left, top, right, bottom in boxes]
    theirs = [RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in boxes]
    assert ks_2samp(ours, theirs).pvalue.min() > 0.001


def test_a_view_depends_on_the_photo_and_its_number_alone():
    views = [photos.make_view(RGB, *key, 32).tobytes() for key in [(b"a", 0), (b"a", 0), (b"a", 1), (b"b", 0)]]
    assert views[0] == views[1] and len(set(views)) == 3
