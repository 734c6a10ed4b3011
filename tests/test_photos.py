"""Photo files as people have them, and the views cut from them."""

import io
import random

import numpy as np
import pytest
import torch
from clip.clip import _transform
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from apt_ood.clip.image_encoder import PIXEL_MEAN, PIXEL_STD
from apt_ood.data import photos

RGB = Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8))
GREY, PALETTE = RGB.convert("L"), RGB.quantize(16)


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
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
    np.testing.assert_array_equal(photos.decode(data), clean.convert("RGB"))


def test_cmyk_jpeg():
    decoded = photos.decode(encoded(Image.new("RGB", (16, 16), (200, 40, 90)).convert("CMYK"), "JPEG", quality=100))
    np.testing.assert_allclose(np.asarray(decoded)[0, 0], (200, 40, 90), atol=2)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("empty.jpg", b"", "damaged"),
        ("cut.jpg", encoded(RGB, "JPEG")[:-300], "truncated"),
        ("cut.png", encoded(RGB)[:-300], "truncated"),
        ("phone.HEIC", b"\0\0\0\x18ftypheic" + bytes(40), "HEIC.*JPEG"),
        ("huge.png", encoded(Image.new("1", (11_000, 11_000))), "120 megapixels"),
        ("strip.png", encoded(Image.new("1", (5_000, 2))), "100 to 1"),
        ("script.jpg", encoded(RGB, "EPS"), "none of the formats"),
    ],
    ids=range(7),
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
