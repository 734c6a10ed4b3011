"""predict.py and eval_aplgos.py on boxes: a detector's own, and any detector's under the crop score."""

import json
import shutil

import numpy as np
import pytest
from helpers import SMALL_DETECTOR, call, draw_photo, read_csv, read_json, snapshot
from PIL import Image

import eval_aplgos
import predict
import train_aplgos
from apt_ood import Predictor
from apt_ood.errors import InputError
from apt_ood.files import LEDGER
from apt_ood.objects import crops, verdicts
from apt_ood.objects.box_metrics import unknown_accepted
from apt_ood.objects.sets.scenes import Scene
from tools import make_scenes


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("boxes")
    call(make_scenes, "--output", folder / "data", "--train", 15, "--test", 6)
    train = ["--train", folder / "data/train.json", *model]
    call(train_aplgos, *train, *SMALL_DETECTOR, "--output", folder / "detector")
    call(train_aplgos, *train, "--method=crops", "--shots=3", "--output", folder / "crops")
    for name in ("test", "unknown"):  # a detector that is always right about where objects are
        items = read_json(folder / f"data/{name}.json")["annotations"]
        found = [item | {"score": 0.9} | ({} if name == "test" else {"category_id": 1}) for item in items]
        (folder / f"{name}-boxes.json").write_text(json.dumps(found))
    return folder


def corners(row):
    return [float(row[edge]) for edge in ("left", "top", "right", "bottom")]


def test_a_crop_is_sharp_in_its_box_alone_even_at_the_edge(tmp_path):
    crop = np.asarray(
        crops.context_view(Image.open(draw_photo(tmp_path / "a.png", size=(200, 200))), [-5, 20, 60, 140]), float
    )
    roughness = np.abs(np.diff(crop, axis=0)).mean(axis=(0, 2))
    sharp = np.flatnonzero(roughness > roughness.max() / 3)
    assert [sharp[0], sharp[-1]] == pytest.approx([112 - 224 * 30 / 144, 112 + 224 * 30 / 144], abs=2)


def test_a_close_view_is_the_box_with_its_margin(tmp_path):
    image = Image.open(draw_photo(tmp_path / "a.png", size=(200, 200)))
    ours, theirs = crops.close_view(image, [20, 0, 60, 100]), image.crop((18, 0, 62, 105)).resize((224, 224))
    assert np.array_equal(np.asarray(ours)[:-9, 12:-12], np.asarray(theirs)[:-9, 12:-12])
    assert crops.close_view(image, [300, 300, 400, 400]).size == crops.context_view(image, [300, 300, 400, 400]).size


def test_boxes_are_drawn_from_as_many_photos_as_there_are():
    scenes = [
        Scene(path, boxes=[[0, 0, n, n] for n in (1, 2, 3)], labels=[0, 0, 0], crowds=[False, False, True])
        for path in "abc"
    ]
    assert sorted(path for path, _ in crops.draw_boxes(scenes, 0, 3, 1)) == list("abc")
    assert len(crops.draw_boxes(scenes, 0, 99, 1)) == 6


def test_unknown_objects_with_a_known_box():
    boxes = [[0, 0, 10, 10], [20, 0, 30, 10], [40, 0, 50, 10], [60, 0, 70, 10], [80, 0, 90, 10]]
    scene = Scene("", names=["fox", "fox", "fox", "fox", "Cat"], boxes=boxes, crowds=[False] * 5)
    found = {"box": np.array([boxes[0], boxes[1], [46, 0, 56, 10], boxes[4]]), "known": np.array([1, 0, 1, 1], bool)}
    assert unknown_accepted([scene], [found], ["cat"]) == 25 and unknown_accepted([Scene("")], [found], []) is None


@pytest.mark.parametrize("with_crops", [False, True])
def test_a_detector_gives_calibrated_boxes(folder, tmp_path, capsys, with_crops):
    run = [shutil.copytree(folder / "detector", tmp_path / "run"), *["--crops", folder / "crops"] * with_crops]
    call(predict, *run, folder / "data/test")
    assert "no threshold" in capsys.readouterr().err
    with pytest.raises(InputError, match="were trained on"):
        call(predict, *run, "--calibrate", folder / "data/train.json")
    call(predict, *run, "--calibrate", folder / "data/test.json", "--accept=0.7")
    (tmp_path / "broken.jpg").write_text("no photo")
    outputs = ["--output", tmp_path / "boxes.csv", "--pictures", tmp_path / "drawn"]
    with pytest.raises(InputError, match="1 of 7 photos have no result"):
        call(predict, *run, tmp_path / "broken.jpg", folder / "data/test", *outputs)
    *rows, broken = read_csv(tmp_path / "boxes.csv")
    assert "cannot be read" in broken["error"] and len(list((tmp_path / "drawn").glob("*.png"))) == 6
    threshold = sorted(float(row["score"]) for row in rows)[(len(rows) + 1) * 3 // 10 - 1]
    assert [row["known"] for row in rows] == [str(float(row["score"]) >= threshold).lower() for row in rows]


def test_any_detectors_boxes_are_judged_as_photos_are(folder, tmp_path):
    run = shutil.copytree(folder / "crops", tmp_path / "run")
    call(predict, run, "--calibrate", folder / "data/test.json", "--accept=0.7")
    call(
        predict,
        run,
        folder / "data/unknown.json",
        "--boxes",
        folder / "unknown-boxes.json",
        "--output",
        tmp_path / "a.csv",
    )
    rows = read_csv(tmp_path / "a.csv")
    assert len(rows) == len(read_json(folder / "unknown-boxes.json")) and all(row["known"] for row in rows)
    close, context = (
        Predictor(run / name).predict([view(Image.open(row["path"]), corners(row)) for row in rows])
        for name, view in crops.VIEWS.items()
    )
    for row, one, other in zip(rows, close, context, strict=True):
        assert float(row["score"]) == pytest.approx(one.score + other.score, abs=1e-2)
        assert row["prediction"] == max(
            one.probabilities, key=lambda name: one.probabilities[name] + other.probabilities[name]
        )

    items = [{"image_id": "synthetic-0", "category_id": at, "bbox": [9, 9, 50, 50 + at], "score": 0.6} for at in (0, 1)]
    (tmp_path / "by_name.json").write_text(json.dumps([*items, items[0] | {"bbox": [70, 70, 9, 9], "score": 0.1}]))
    predictor = verdicts.BoxPredictor(run, None, tmp_path / "by_name.json")
    found, _ = predictor.predict([Scene(str(folder / f"data/test/synthetic-{n}.jpg")) for n in (1, 0)])
    assert [len(boxes["box"]) for boxes in found] == [0, 1]
    with pytest.raises(InputError, match="by_name.json has boxes for the image synthetic-0, which is none"):
        predictor.predict([Scene(str(folder / "data/test/synthetic-1.jpg"))])


def test_evaluation_sets_the_scores_side_by_side(folder, tmp_path):
    sets = ["--id", folder / "data/test.json", "--ood", folder / "data/unknown.json", "--crops", folder / "crops"]
    boxes = ["--boxes", folder / "test-boxes.json", folder / "unknown-boxes.json"]
    call(eval_aplgos, folder / "detector", *sets, *boxes, "--pictures=1", "--output", tmp_path)
    own, cropped, foreign = results = read_json(tmp_path / "results.json")
    assert [row["method"] for row in results] == ["APLGOS", "APLGOS + crops", "test-boxes + crops"]
    assert (own["n_id"], own["n_ood"], own["map"]) == (cropped["n_id"], cropped["n_ood"], cropped["map"])
    assert foreign["map50"] == pytest.approx(100) and foreign["unknown_accepted"] == pytest.approx(foreign["fpr95"])
    assert own["auroc"] != cropped["auroc"] and len(list(tmp_path.glob("*.png"))) == 6


def test_crops_go_into_a_folder_of_their_own(folder, model, capsys):
    fit = ["--train", folder / "data/train.json", *model, "--method=crops", "--shots=3", "--output"]
    before = snapshot(folder)
    call(train_aplgos, *fit, folder / "crops")
    assert "already finished" in capsys.readouterr().out
    for taken in ("data", "detector"):
        with pytest.raises(InputError, match="holds other files"):
            call(train_aplgos, *fit, folder / taken)
    assert all(path.read_bytes() == data for path, data in before.items() if path.name != LEDGER)
