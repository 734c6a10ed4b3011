"""From one folder to a calibrated detector and its report, and again after the photos change."""

import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import CLASSES, call, draw_classes, read_csv, read_json, snapshot
from PIL import Image

from apt_ood.data import folders
from apt_ood.data.folders import all_photos
from apt_ood.data.split import split
from apt_ood.errors import InputError
from apt_ood.reports import page
from apt_ood.scoring import calibration
from apt_ood.scoring.predictor import Predictor
from tools import own_photos

NAMES = [*CLASSES, "<b>a, b 猫"]


def listed(output):
    lines = {name: (output / f"{name}.txt").read_text().splitlines() for name in ("train", "calibration", "test")}
    return {name: {line.partition("\t")[0] for line in own} for name, own in lines.items()}


@pytest.mark.parametrize("seed", range(20))
def test_a_test_photo_is_never_trained_on_however_the_folders_change(seed):
    generator, tested = random.Random(seed), set()
    class_of = {f"photo {n}": generator.choice("abc") for n in range(40)}
    for step in range(30):
        class_of |= {f"new {step} {n}": generator.choice("abcd") for n in range(generator.randint(0, 3))}
        class_of[generator.choice(sorted(class_of))] = generator.choice("abc")
        class_of.pop(generator.choice(sorted(class_of)))
        classes = {
            label: {name: name for name in class_of if class_of[name] == label} for label in set(class_of.values())
        }
        parts = {
            name: all_photos(part) for name, part in split(classes, 1, tested, generator.choice([None, 4]), 19).items()
        }
        assert sorted(sum(parts.values(), [])) == sorted(class_of) and tested & class_of.keys() <= set(parts["test"])
        tested |= set(parts["test"])
    assert tested


def test_one_more_photo_moves_no_other():
    def parts_of(count):
        classes = {label: {f"{label}{n}": f"{label}{n}" for n in range(count + 10 * (label == "b"))} for label in "ab"}
        return [set(all_photos(part)) for part in split(classes, 1, set(), None, 19).values()]

    assert all(before <= after for before, after in zip(parts_of(200), parts_of(201), strict=True))
    assert [len(part) for part in parts_of(200)] == pytest.approx([205, 102, 102], rel=0.2)


def test_a_threshold_from_few_scores_keeps_its_promise_for_normal_ones():
    draws = np.random.default_rng(0).normal(3, 2, (3000, 9))
    accepted = [row[0] >= calibration.approximate_threshold(row[1:], 0.95) for row in draws]
    assert np.mean(accepted) == pytest.approx(0.95, abs=0.012)


def test_wilsons_interval():
    assert page.share([True] * 81 + [False] * 182) == "81 of 263: 31% (26% to 37%)"  # Newcombe (1998), Table II


def test_judge_and_correct(data, model, tmp_path, capsys):
    folder, output = draw_classes(tmp_path / "mine", NAMES, 24), tmp_path / "out"
    shutil.copytree(folder / "cat", folder / "cat/copies")
    aux = shutil.copytree(data / "aux", tmp_path / "aux")
    draw_classes(aux, ["Dog", "sand"], 1)
    Image.open(data / "far/sand/sand_1.png").save(aux / "saved again.jpg", quality=98, subsampling=0)
    before = snapshot(folder)
    flags = [folder, "--aux", aux, "--unknown", data / "far", *model, "--output", output, "--", "--batch-size=64"]
    call(own_photos, *flags)
    first, rows = listed(output), read_csv(output / "verdicts.csv")
    assert sum(map(len, first.values())) == len(set.union(*first.values())) == 96 and snapshot(folder) == before
    assert list(folders.photos_by_class(output / "aux.txt")) == ["fern", "kite", "mug", "sand"]
    tests = [row for row in rows if row["set"] == "test"]
    assert {row["path"]: row["label"] for row in tests} == {path: Path(path).parent.name for path in first["test"]}
    assert len(rows) == len(tests) + 5
    printed, report_page = capsys.readouterr().out, (output / "report.html").read_text()
    wrong = [row for row in tests if row["prediction"] != row["label"]]
    for count in (sum(row["known"] == "true" for row in tests), len(tests) - len(wrong)):
        assert f"{count} of {len(tests)}:" in printed and f"{count} of {len(tests)}:" in report_page
    assert "<b>a, b" not in report_page.replace("<b>&lt;", "") and "&lt;b&gt;a, b 猫" in report_page
    assert all(Path(row["path"]).name in report_page for row in wrong) and not re.search('src="(?!data:)', report_page)

    earlier = snapshot(output / "run")
    call(own_photos, *flags)
    assert snapshot(output / "run") == earlier and not (output / "earlier").exists()

    moved = Path(min(path for path in first["train"] if "/cat/" in path))
    (folder / "cat/copies" / moved.name).unlink()
    moved.rename(folder / "dog" / moved.name)
    draw_classes(folder, ["hen"], 3)
    capsys.readouterr()
    call(own_photos, *flags)
    assert listed(output)["test"] == first["test"] and "; 6 views were encoded" in capsys.readouterr().out
    assert list(snapshot(output / "earlier/1").values()) == list(earlier.values())
    assert "hen" in Predictor(output / "run").run.labels and Predictor(output / "run").threshold is not None
    report_page = (output / "report.html").read_text()
    assert "Before (earlier/1)" in report_page and moved.name in report_page.partition("may be mislabelled")[2]


def test_five_photos_a_class_get_an_approximate_threshold(model, tmp_path, capsys):
    call(
        own_photos,
        draw_classes(tmp_path / "mine", CLASSES, 5),
        *model,
        "--output",
        tmp_path / "out",
        "--",
        "--epochs=1",
    )
    (stored,) = read_json(tmp_path / "out/run/thresholds.json")["scores"].values()
    assert len(listed(tmp_path / "out")["train"]) == stored["photos"] == 15 and stored["approximate"]
    assert "is approximate" in capsys.readouterr().out
    with pytest.raises(InputError, match="Add photos"):
        call(own_photos, draw_classes(tmp_path / "one", CLASSES, 1), *model, "--output", tmp_path / "few")
