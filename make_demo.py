"""Draw the synthetic demo: font glyphs, coloured and rotated over cluttered crops of two sample photos.

    python make_demo.py --output output/demo/data

The ID, auxiliary and OOD classes are disjoint. The font ships with matplotlib and the photos with scikit-learn.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

import cli


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="folder for the pictures")
    return parser.parse_args(argv)


if __name__ == "__main__":
    parse_args()  # answer --help and typos before the slow imports

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_sample_images

import files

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


def draw(glyph: str, backgrounds: list[Image.Image], generator: random.Random) -> Image.Image:
    def colour() -> str:
        return f"hsv({generator.randrange(360)}, {generator.randint(40, 100)}%, {generator.randint(30, 100)}%)"

    background, size = generator.choice(backgrounds), generator.randint(100, 400)
    left, top = (generator.randint(0, length - size) for length in background.size)
    picture = background.crop((left, top, left + size, top + size)).resize((SIDE, SIDE))
    for _ in range(8):
        x, y = generator.randrange(SIDE), generator.randrange(SIDE)
        end = (x + generator.randint(5, 50), y + generator.randint(5, 50))
        ImageDraw.Draw(picture).ellipse([(x, y), end], outline=colour(), width=generator.randint(2, 8))

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), generator.randint(110, 190))
    layer, centre = Image.new("RGBA", picture.size), (generator.randint(85, 139), generator.randint(85, 139))
    ImageDraw.Draw(layer).text(centre, glyph, colour(), font, anchor="mm", stroke_width=2, stroke_fill="white")
    layer = layer.rotate(generator.uniform(-40, 40), Image.Resampling.BICUBIC)
    picture.paste(layer, mask=layer)
    return picture


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    backgrounds = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for folder, (glyphs, count) in SETS.items():
        for name, glyph in glyphs.items():
            for index in range(count):
                path = args.output / folder / name / f"synthetic-{index}.jpg"
                with files.atomic(path, binary=True) as file:
                    draw(glyph, backgrounds, random.Random(f"{folder} {name} {index}")).save(file, "JPEG", quality=92)
    print(f"Drew the synthetic demo pictures in {args.output}.")


if __name__ == "__main__":
    cli.run(main)
