"""Draw the synthetic demo: font glyphs, coloured and rotated over cluttered crops of two sample photos.

    python -m tools.make_demo --output output/demo/data

The ID, auxiliary and OOD classes are disjoint. The font ships with matplotlib and the photos with scikit-learn.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

from apt_ood import cli


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="folder for the pictures")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.before_imports(parse_args)

import io
from functools import cache

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_images

from apt_ood import files

SIDE = 224
KNOWN = {"airplane": "✈", "telephone": "☎", "scissors": "✂", "umbrella": "☂", "anchor": "⚓", "snowflake": "❄"}
AUXILIARY = {
    **{"pencil": "✎", "flag": "⚑", "cloud": "☁", "gear": "⚙", "crown": "♛", "music note": "♫"},
    **{"hammers": "⚒", "lily": "⚜", "wheel": "☸", "hand": "☞", "shamrock": "☘", "comet": "☄"},
}
LOOK_ALIKE = {"swords": "⚔", "trident": "♆", "sparkle": "❈", "flower": "❁", "tape": "✇", "arrow": "➳"}
UNRELATED = {"envelope": "✉", "skull": "☠", "knight": "♞", "heart": "♥", "scales": "⚖", "coffee": "☕"}
SETS = {  # folder -> its glyphs, and the pictures of each
    "train": (KNOWN, 4),
    "val": (KNOWN, 12),
    "pool": (AUXILIARY | {"anchor": "⚓"}, 3),  # with an ID class, for build_aux.py to find
    "ood/look-alike": (LOOK_ALIKE, 7),
    "ood/unrelated": (UNRELATED, 7),
}


def random_colour(generator: random.Random) -> str:
    return f"hsv({generator.randrange(360)}, {generator.randint(40, 100)}%, {generator.randint(30, 100)}%)"


@cache
def sample_photos() -> list[Image.Image]:
    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def draw_background(generator: random.Random) -> Image.Image:
    photo, size = generator.choice(sample_photos()), generator.randint(100, 400)
    left, top = (generator.randint(0, length - size) for length in photo.size)
    picture = photo.crop((left, top, left + size, top + size)).resize((SIDE, SIDE))
    for _ in range(8):
        x, y = generator.randrange(SIDE), generator.randrange(SIDE)
        end = (x + generator.randint(5, 50), y + generator.randint(5, 50))
        ImageDraw.Draw(picture).ellipse([(x, y), end], outline=random_colour(generator), width=generator.randint(2, 8))
    return picture


def draw_glyph(
    picture: Image.Image, glyph: str, size: int, centre: Sequence[int], generator: random.Random
) -> tuple[int, ...]:
    """Returns its box."""
    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), size)
    layer, at = Image.new("RGBA", picture.size), (centre[0], centre[1])
    ImageDraw.Draw(layer).text(
        at, glyph, random_colour(generator), font, "mm", stroke_width=1 + size // 100, stroke_fill="white"
    )
    layer = layer.rotate(generator.uniform(-40, 40), Image.Resampling.BICUBIC, center=at)
    picture.paste(layer, mask=layer)
    return layer.getbbox() or ()


def save_jpeg(picture: Image.Image, path: Path) -> None:
    buffer = io.BytesIO()
    picture.save(buffer, "JPEG", quality=92)
    files.write_bytes(path, buffer.getvalue())


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    for folder, (glyphs, count) in SETS.items():
        for name, glyph in glyphs.items():
            for index in range(count):
                generator = random.Random(f"{folder} {name} {index}")
                picture, centre = draw_background(generator), [generator.randint(85, 139) for _ in "xy"]
                draw_glyph(picture, glyph, generator.randint(110, 190), centre, generator)
                save_jpeg(picture, args.output / folder / name / f"synthetic-{index}.jpg")
    print(f"Drew the synthetic demo pictures in {args.output}.")


if __name__ == "__main__":
    cli.run(main)
