"""A box as two photos of its own, so that the few-shot photo detector can be fitted on boxes and can judge them."""

import io
import random
from collections.abc import Sequence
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
MARGIN = 0.05  # of the box, on each side of a close view
GREY = (123, 117, 104)
PHOTOS_AT_ONCE = 16


def close_view(image: Image.Image, box: Sequence[float]) -> Image.Image:
    """The box, stretched to a square."""
    margins = MARGIN * np.subtract(box[2:], box[:2])
    left, top, right, bottom = np.clip([*(box[:2] - margins), *(box[2:] + margins)], 0, image.size * 2).tolist()
    return image.resize((SIDE, SIDE), Image.Resampling.BICUBIC, (left, top, right, bottom))


def context_view(image: Image.Image, box: Sequence[float]) -> Image.Image:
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


VIEWS = {"close": close_view, "context": context_view}  # each has a run of train_apt.py, and their scores add up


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
    folder: Path, view: str, drawn: Sequence[Sequence[tuple[str, list[float]]]], classes: Sequence[str]
) -> dict[str, Path]:
    """Each class's boxes as photo files. Returns the flags with which train_apt.py reads them."""
    lines, labels = [], [f"{number:05}" for number in range(len(classes))]  # any text may be a class's name
    for label, boxes in zip(labels, drawn, strict=True):
        for path, box in boxes:
            VIEWS[view](photos.read(path), box).save(buffer := io.BytesIO(), "PNG")
            name = f"{label}-{photos.digest(buffer.getvalue()).hex()}.png"
            files.write_bytes(folder / name, buffer.getvalue())
            lines.append(f"{name}\t{label}")
    files.write_lines(folder / f"{view}.txt", lines)
    quoted = ('"' + " ".join(name.split()).replace('"', '""') + '"' for name in classes)
    files.write_lines(folder / "names.txt", map("\t".join, zip(labels, quoted, strict=True)))
    return {"train": folder / f"{view}.txt", "classnames": folder / "names.txt"}


class CropJudge:
    def __init__(self, folder: Path, **model: Any) -> None:
        if not (folder / runs.CROPS).is_file():
            raise InputError(f"{folder} has no {runs.CROPS}. Give the --output of train_aplgos.py --method crops.")
        record = runs.read_record(folder / runs.CROPS)
        self.train_digests, self.flags = record["train_digests"], record["flags"]
        self.predictors = {view: Predictor(folder / view, **model) for view in VIEWS}
        self.classes = self.predictors["close"].scorer.display_names
        self.digest = runs.digest([each.prompt_digest for each in self.predictors.values()])

    def judge(self, boxes: Sequence[tuple[Image.Image, Sequence[float]]]) -> list[tuple[float, int]]:
        views = [each.predict([VIEWS[view](*box) for box in boxes]) for view, each in self.predictors.items()]
        scores = np.array([[result.score for result in results] for results in views]).sum(axis=0)
        shares = np.sum([[list(result.probabilities.values()) for result in results] for results in views], axis=0)
        return list(zip(scores, shares.argmax(axis=1), strict=True))

    def __call__(self, scenes: Sequence[Scene], found: Sequence[Boxes]) -> list[Boxes]:
        """The same boxes, with their crops' score and label among `classes`."""
        filled = [(scene, boxes["box"]) for scene, boxes in zip(scenes, found, strict=True) if len(boxes["box"])]
        judged: list[tuple[float, int]] = []
        for start in range(0, len(filled), PHOTOS_AT_ONCE):
            images = [(photos.read(scene.path), boxes) for scene, boxes in filled[start : start + PHOTOS_AT_ONCE]]
            judged += self.judge([(image, box) for image, boxes in images for box in boxes])
        parts = np.split(np.reshape(judged, (-1, 2)), np.cumsum([len(boxes["box"]) for boxes in found]))
        return [
            boxes | {"score": part[:, 0], "label": part[:, 1].astype(int)}
            for boxes, part in zip(found, parts, strict=False)
        ]
