"""Draw synthetic scenes for the object detectors: one to three glyphs over clutter, with boxes in COCO JSON.

    python -m tools.make_scenes --output output/scenes/data

train and test hold the known classes; unknown holds only other glyphs.
"""

import argparse
import random
from collections.abc import Sequence
from pathlib import Path

from apt_ood import cli


def parse_args(argv: Sequence[str] | None = None) -> argparse.Namespace:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="folder for the scenes")
    parser.add_argument("--train", type=cli.positive_int, default=1000, help="training scenes")
    parser.add_argument("--test", type=cli.positive_int, default=200, help="test scenes, and as many unknown ones")
    return parser.parse_args(argv)


if __name__ == "__main__":
    cli.before_imports(parse_args)

from typing import Any

from apt_ood import files
from tools.make_demo import KNOWN, LOOK_ALIKE, UNRELATED, draw_background, draw_glyph, save_jpeg

SIDE = 128


def draw_set(folder: Path, glyphs: dict[str, str], count: int) -> dict[str, Any]:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number in range(count):
        generator = random.Random(f"{folder.name} {number}")
        picture = draw_background(generator).resize((SIDE, SIDE))
        for quarter in generator.sample(range(4), generator.randint(1, 3)):
            category = generator.randrange(len(glyphs))
            centre = [SIDE // 4 + SIDE // 2 * half + generator.randint(-6, 6) for half in divmod(quarter, 2)]
            glyph, size = list(glyphs.values())[category], generator.randint(48, 72)
            left, top, right, bottom = draw_glyph(picture, glyph, size, centre, generator)
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": category + 1}
            annotations.append(ids | {"bbox": [left, top, right - left, bottom - top]})
        file_name = f"{folder.name}/synthetic-{number}.jpg"
        save_jpeg(picture, folder.parent / file_name)
        images.append({"id": number, "file_name": file_name, "width": SIDE, "height": SIDE})
    categories = [{"id": number, "name": name} for number, name in enumerate(glyphs, start=1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    for name, glyphs in {"train": KNOWN, "test": KNOWN, "unknown": LOOK_ALIKE | UNRELATED}.items():
        count = args.train if name == "train" else args.test
        files.write_json(args.output / f"{name}.json", draw_set(args.output / name, glyphs, count))
    print(f"Drew the synthetic scenes in {args.output}.")


if __name__ == "__main__":
    cli.run(main)
