"""A box as a photo of its own, so that the few-shot photo detector can be fitted on boxes and can judge them."""

import io
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from apt_ood import files, runs
from apt_ood.data import photos
from apt_ood.errors import InputError
from apt_ood.objects.box_metrics import Boxes
from apt_ood.objects.sets.scenes import Scene
from apt_ood.scoring.predictor import Predictor

FORMAT = 1  # of crops.json
SIDE, CONTEXT, BLUR = 224, 1.2, 8  # CONTEXT: a crop's side over the box's longer one. BLUR: in the crop's pixels.
GREY = (123, 117, 104)
CROPS_AT_ONCE = 256


def cut(image: Image.Image, box: Sequence[float]) -> Image.Image:
    """A square around the box. What lies outside it is blurred: the setting shows, but no neighbour does."""
    left, top, right, bottom = np.clip(box, 0, image.size * 2)
    side = max(2, round(CONTEXT * max(right - left, bottom - top)))
    x, y = round((left + right - side) / 2), round((top + bottom - side) / 2)
    square = Image.new("RGB", (side, side), GREY)
    square.paste(image, (-x, -y))
    sharp = square.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    inner = tuple(round(SIDE / side * edge) for edge in (left - x, top - y, right - x, bottom - y))
    crop = sharp.filter(ImageFilter.GaussianBlur(BLUR))
    crop.paste(sharp.crop(inner), inner[:2])
    return crop


def draw_boxes(scenes: Sequence[Scene], label: int, shots: int, seed: int) -> list[tuple[str, list[float]]]:
    """Of one class, from as many photos as there are."""
    generator, ranked = random.Random(f"{seed} {label}"), []
    for scene in scenes:
        own = [
            box for box, *kind in zip(scene.boxes, scene.labels, scene.crowds, strict=True) if kind == [label, False]
        ]
        ranked += [
            (turn, generator.random(), scene.path, box) for turn, box in enumerate(generator.sample(own, len(own)))
        ]
    return [(path, box) for *_, path, box in sorted(ranked)[:shots]]


def write_crops(
    folder: Path, drawn: Sequence[Sequence[tuple[str, list[float]]]], classes: Sequence[str]
) -> dict[str, Path]:
    """Each class's boxes as photo files. Returns the flags with which train_apt.py reads them."""
    lines, labels = [], [f"{number:05}" for number in range(len(classes))]  # any text may be a class's name
    for label, boxes in zip(labels, drawn, strict=True):
        for path, box in boxes:
            cut(photos.read(path), box).save(buffer := io.BytesIO(), "PNG")
            name = f"{label}-{photos.digest(buffer.getvalue()).hex()}.png"
            files.write_bytes(folder / name, buffer.getvalue())
            lines.append(f"{name}\t{label}")
    files.write_lines(folder / "train.txt", lines)
    quoted = ('"' + " ".join(name.split()).replace('"', '""') + '"' for name in classes)
    files.write_lines(folder / "names.txt", map("\t".join, zip(labels, quoted, strict=True)))
    return {"train": folder / "train.txt", "classnames": folder / "names.txt"}


class CropJudge:
    def __init__(self, folder: Path, **model: Any) -> None:
        if not (folder / runs.CROPS).is_file():
            raise InputError(f"{folder} has no {runs.CROPS}. Give the --output of train_aplgos.py --method crops.")
        record = runs.read_record(folder / runs.CROPS)
        self.train_digests, self.flags = record["train_digests"], record["flags"]
        self.predictor = Predictor(folder / "run", **model)
        self.classes = self.predictor.scorer.display_names

    def __call__(self, scenes: Sequence[Scene], found: Sequence[Boxes]) -> list[Boxes]:
        """The same boxes, with the crop's score and its label among `classes`."""

        def chunks() -> Iterator[list[Image.Image]]:
            chunk: list[Image.Image] = []
            for scene, boxes in zip(scenes, found, strict=True):
                if len(boxes["box"]):
                    image = photos.read(scene.path)
                    chunk += [cut(image, box) for box in boxes["box"]]
                if len(chunk) >= CROPS_AT_ONCE:
                    yield chunk
                    chunk = []
            yield chunk

        judged = [(each.score, each.prediction) for chunk in chunks() for each in self.predictor.stream(chunk)]
        scores = np.array([score for score, _ in judged], dtype=float)
        labels = np.array([self.classes.index(str(name)) for _, name in judged], dtype=int)
        ends = np.cumsum([len(boxes["box"]) for boxes in found])
        parts = zip(found, np.split(scores, ends), np.split(labels, ends), strict=False)
        return [boxes | {"score": score, "label": label} for boxes, score, label in parts]
