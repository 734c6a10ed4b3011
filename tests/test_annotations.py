"""Boxes as annotation tools export them."""

import json
import shutil

import numpy as np
import pytest
import torch
from helpers import draw_photo
from PIL import Image

from apt_ood.errors import InputError
from apt_ood.objects.sets.reading import read_set
from apt_ood.objects.sets.scenes import label_scenes, training_example
from apt_ood.objects.sets.voc import VOC_CLASSES

BOX, SIZE = [2, 4, 20, 30], (50, 40)


def voc(folder, stem="a", name="sofa", box=(3, 5, 20, 30), width=50, filename="", photo=None):
    draw_photo(folder / "JPEGImages" / (photo or f"{stem}.jpg"), size=SIZE)
    edges = "".join(f"<{edge}>{at}</{edge}>" for edge, at in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True))
    item = f"<object><name>{name}</name><bndbox>{edges}</bndbox><part><name>hand</name></part></object>"
    size = f"<size><width>{width}</width><height>40</height></size>"
    (file := folder / f"Annotations/{stem}.xml").parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"<annotation><filename>{filename}</filename>{size}{item}</annotation>")
    return folder


def split(folder, name, text):
    (folder / "ImageSets/Main").mkdir(parents=True, exist_ok=True)
    (folder / f"ImageSets/Main/{name}.txt").write_text(text)
    return folder / f"ImageSets/Main/{name}.txt"


def coco(folder, items=({},), images=({},), categories=({"id": 3, "name": "sofa"},)):
    draw_photo(folder / "images/a.jpg", size=SIZE)
    contents = {
        "images": [{"id": 7, "file_name": "a.jpg", "width": 50, "height": 40} | each for each in images],
        "annotations": [{"image_id": 7, "category_id": 3, "bbox": [2, 4, 18, 26]} | each for each in items],
        "categories": categories,
    }
    (folder / "set.json").write_text(json.dumps(contents), encoding="utf-8-sig")
    return folder / "set.json"


def yolo(folder, config="train: images/train\nnames: [no, sofa]", line="1 0.22 0.425 0.36 0.65", at="images/train"):
    draw_photo(folder / at / "a.jpg", size=SIZE)
    (labels := folder / at.replace("images", "labels")).mkdir(parents=True, exist_ok=True)
    (labels / "a.txt").write_text(f"{line}\r\n\n", encoding="utf-8-sig")
    (folder / "data.yaml").write_text(config, encoding="utf-8-sig")
    return folder / "data.yaml"


SAME = {
    "voc": voc,
    "voc, no ending": lambda folder: voc(folder, filename="other", photo="other.png"),
    "voc, stale name": lambda folder: draw_photo(folder / "JPEGImages/b.jpg") and voc(folder, filename="b.jpg"),
    "voc, windows path": lambda folder: voc(folder, filename="C:\\set\\b.PNG", photo="b.PNG"),
    "voc, class folders": lambda folder: voc(folder, "sofa/a"),
    "voc, spaces": lambda folder: split(voc(voc(folder, "a", "cat"), "a 1"), "mine", "a 1\r\n"),
    "voc, one class's list": lambda folder: split(voc(folder, "a b"), "sofa_train", "a b  1\n"),
    "voc, trainval": lambda folder: split(voc(voc(folder, "b", "cat")), "trainval", "a") and folder,
    "coco": coco,
    "coco, text": lambda folder: coco(
        folder,
        [{"image_id": "7", "category_id": "3", "bbox": ["2", "4", "18", "26"], "iscrowd": "0"}],
        [{"width": "50"}],
    ),
    "coco, windows": lambda folder: coco(folder, images=[{"file_name": "D:\\export\\images\\a.jpg"}]),
    "coco, flat box": lambda folder: coco(folder, [{}, {"bbox": [5, 5, 9, 0]}]),
    "yolo": yolo,
    "yolo, folder": lambda folder: yolo(folder).parent,
    "yolo, split": lambda folder: yolo(folder, at="valid/images").parent / "valid",
    "yolo, roboflow": lambda folder: yolo(folder, "train: ../train/images\nnames: ['0', sofa]", at="train/images"),
    "yolo, moved": lambda folder: yolo(folder, "path: /gone\ntrain: [C:\\x\\images\\train]\nnames:\n  1: sofa"),
    "yolo, outline": lambda folder: yolo(folder, line="1 0.04 0.1 0.4 0.2 0.3 0.75"),
}


@pytest.mark.parametrize("case", SAME)
def test_every_export_gives_the_same_box(tmp_path, case, capsys):
    (scene,) = read_set([SAME[case](tmp_path)], "train").scenes
    label_scenes([scene], VOC_CLASSES)
    assert (scene.labels, scene.crowds) == ([VOC_CLASSES.index("couch")], [False])
    assert scene.boxes == [pytest.approx(BOX)] and Image.open(scene.path).size == SIZE
    assert ("left out 1 of 2 boxes" in capsys.readouterr().err) == ("flat" in case)


def test_a_mirrored_box_holds_the_mirrored_pixels(tmp_path):
    (scene,) = read_set([voc(tmp_path)], "train").scenes
    label_scenes([scene], ["sofa"])
    (photo, _), (mirrored, flipped) = (training_example(scene, flip) for flip in (False, True))
    assert flipped["boxes"].tolist() == [[30, 4, 48, 30]]
    assert torch.equal(photo[:, :, 2:20], mirrored[:, :, 30:48].flip(2))


def test_classes(tmp_path):
    categories = [{"id": 0, "name": "pets"}, {"id": 10, "name": 7, "supercategory": "pets"}, {"id": 3, "name": "a b"}]
    assert read_set([coco(tmp_path, [{}, {"category_id": 10}], categories=categories)], "train").classes == ["a b", "7"]
    assert read_set([yolo(tmp_path / "y", "train: images/train\nnames: [no, 007]")], "train").classes == ["no", "007"]
    assert read_set([voc(voc(tmp_path / "v"), "b", "sea lion")], "train").classes == ["sea lion", "sofa"]


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "tiff"])
@pytest.mark.parametrize("write", [coco, yolo])
def test_turned_photos(tmp_path, kind, write):
    source, exif = write(tmp_path), Image.Exif()
    exif[0x0112], path = 6, next(tmp_path.rglob("a.jpg"))
    upright = Image.open(path).convert("RGB")
    upright.rotate(90, expand=True).save(
        turned := tmp_path / f"turned.{kind}", exif=exif, lossless=True, quality=100, subsampling=0
    )
    shutil.move(turned, path)
    (scene,) = read_set([source], "train").scenes
    label_scenes([scene], ["sofa"])
    photo, target = training_example(scene, False)
    assert target["boxes"].tolist() == [BOX] and np.abs(255 * photo.permute(1, 2, 0).numpy() - upright).mean() < 2


CORNERS = [{"bbox": [1, 1, 9, 9], "area": 64}, {"bbox": [5, 4, 20, 14], "area": 150}]
REFUSED = {
    "a.xml.* empty or inverted|empty or inverted.*a.xml": lambda folder: voc(folder, box=(9, 5, 3, 30)),
    "a.xml: the box .* outside": lambda folder: voc(folder, box=(30, 5, 90, 9)),
    "a.xml is not a sound": lambda folder: voc(folder, box="abcd"),
    "a.xml does not fit": lambda folder: voc(folder, width=99),
    "a.xml: the photo .* is missing": lambda folder: voc(folder, photo="b.jpg"),
    "claimed twice, by .*a.xml and by .*b.xml": lambda folder: voc(voc(folder), "b", filename="a.jpg", photo="a.jpg"),
    "mine.txt lists a 2": lambda folder: split(voc(folder), "mine", "a\na 2"),
    "set.json has boxes of the category 4": lambda folder: coco(folder, [{"category_id": 4}]),
    "set.json has boxes of the image 8": lambda folder: coco(folder, [{"image_id": 8}]),
    "set.json is not COCO": lambda folder: coco(folder, [{"bbox": [1]}]),
    "set.json repeats the image id 7": lambda folder: coco(folder, images=[{}, {"id": "7", "file_name": "b.jpg"}]),
    "claimed twice, by .*set.json": lambda folder: coco(folder, images=[{}, {"id": 8}]),
    "set.json gives boxes from 0 to 1": lambda folder: coco(folder, [{"bbox": [0.1, 0.2, 0.5, 0.5]}]),
    "set.json gives boxes as two corners": lambda folder: coco(folder, CORNERS),
    "set.json: the box .* not corners": lambda folder: coco(folder, [{"bbox": [30, 10, 45, 30]}]),
    "3 of 7 boxes are empty": lambda folder: coco(folder, [{}] * 4 + [{"bbox": [1, 1, 0, 5]}] * 3),
    "a.txt, line 1 is not": lambda folder: yolo(folder, line="1 11 17 18 26"),
    "a.txt, line 1 is not a class": lambda folder: yolo(folder, line="1 0.2 0.4 0.3 0.6 0.9"),
    "a.txt, line 1: the class 2": lambda folder: yolo(folder, line="2 0.2 0.4 0.3 0.6"),
    "data.yaml is not YOLO's": lambda folder: yolo(folder, "names: [a"),
    "data.yaml: its train split": lambda folder: yolo(folder, "train: gone/images\nnames: [a, b]"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_annotations_are_named(tmp_path, message):
    with pytest.raises(InputError, match=message):
        read_set([REFUSED[message](tmp_path)], "train")
