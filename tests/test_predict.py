import io
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import CLASSES, ROOT, call, draw_classes, draw_photo, launch, read_csv, snapshot
from PIL import Image

import eval_glmcm
import predict
from apt_ood import runs
from apt_ood.data.folders import find_photos
from apt_ood.errors import InputError
from apt_ood.reports import plots, sorting
from apt_ood.scoring import calibration
from apt_ood.scoring.predictor import Predictor
from tools import show_regions


@pytest.fixture
def own_run(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.mark.parametrize(("count", "accept"), [(19, 0.95), (38, 0.95), (39, 0.95), (9, 0.9), (100, 0.8)])
def test_the_threshold_is_the_tightest_that_keeps_its_promise(count, accept):
    """Leaving each of n + 1 scores out in turn gives the exact expected acceptance."""
    scores = np.random.default_rng(0).normal(size=count + 1)
    accepted = np.mean([scores[n] >= calibration.threshold(np.delete(scores, n), accept) for n in range(count + 1)])
    assert accept <= accepted < accept + 1 / (count + 1)


def test_verdicts(own_run, data, test_sets, tmp_path, capsys):
    output = tmp_path / "verdicts.csv"
    call(predict, own_run, data / "val", "--output", output)
    assert {row["known"] for row in read_csv(output)} == {""} and "--calibrate" in capsys.readouterr().err

    call(predict, own_run, "--calibrate", data / "val", "--accept", 0.8)
    call(predict, own_run, data / "val", "--output", output)
    rows = read_csv(output)
    assert [row["known"] for row in sorted(rows, key=lambda row: float(row["score"]))] == ["false"] * 3 + ["true"] * 18

    call(eval_glmcm, own_run, *test_sets, "--output", tmp_path)
    predictor = Predictor(own_run)
    for row, scored in zip(rows, read_csv(tmp_path / "scores.csv")[:21], strict=True):
        assert (row["path"], row["prediction"]) == (scored["path"], scored[f"{predictor.score}_prediction"])
        assert float(row["score"]) == pytest.approx(float(scored[predictor.score]))
    assert predictor.predict(rows[0]["path"])[0].score == pytest.approx(float(rows[0]["score"]), abs=1e-4)
    assert Predictor(own_run, score="mcm").threshold is None


def test_calibration_refuses_what_would_break_its_promise(own_run, data, tmp_path):
    held_out = shutil.copytree(data / "val", tmp_path / "held_out")
    shutil.copytree(held_out / "cat", held_out / "cat/copies")
    with pytest.raises(InputError, match="at least 99 .* there are 21"):
        call(predict, own_run, "--calibrate", held_out, "--accept", 0.99)
    shutil.copy(data / "train/dog/dog_0.png", held_out / "dog/renamed.png")
    with pytest.raises(InputError, match="trained on.*renamed.png"):
        call(predict, own_run, "--calibrate", held_out)
    with pytest.raises(InputError, match="has not: fox"):
        call(predict, own_run, "--calibrate", draw_classes(held_out, ["fox"], 1))
    assert not (own_run / "thresholds.json").exists()


def test_unknown_photos_never_replace_a_threshold(own_run, data, tmp_path):
    call(predict, own_run, "--calibrate", data / "val", "--accept", 0.8)
    stored, scores = snapshot(own_run), [result.score for result in Predictor(own_run).predict(find_photos(data))]
    flat = tmp_path / "flat"
    flat.mkdir()
    for _, path in sorted(zip(scores, find_photos(data), strict=True))[:20]:
        if "/train/" not in path:
            shutil.copy(path, flat)
    shutil.copytree(data / "val", tmp_path / "parent/val")
    shutil.copytree(data / "near", tmp_path / "parent/ood")
    for folder, message in [
        (data / "near", "has not: fox, wolf"),
        (data / "far", "has not: sand"),
        (tmp_path / "parent", "has not: ood, val"),
        (flat, "unknown, so it stays"),
    ]:
        with pytest.raises(InputError, match=message):
            call(predict, own_run, "--calibrate", folder, "--accept", 0.8)
    assert snapshot(own_run) == stored

    shutil.rmtree(flat)
    for name in CLASSES:
        shutil.copytree(data / "val" / name, flat, dirs_exist_ok=True)
    (tmp_path / "flat.txt").write_text("\n".join(find_photos(flat)))
    for source in (flat, tmp_path / "flat.txt"):
        assert Predictor(own_run).calibrate(source, 0.8) == pytest.approx(Predictor(own_run).threshold, abs=1e-3)


def test_a_damaged_photo_gets_an_error_row(run, data, tmp_path):
    (tmp_path / "phone.heic").write_bytes(b"\0\0\0\x18ftypheic")
    photos = [data / "val/cat/cat_0.png", tmp_path / "phone.heic", data / "far"]
    result = launch("predict.py", run, *photos, "--output", tmp_path / "out.csv", "--regions", tmp_path / "regions")
    rows = read_csv(tmp_path / "out.csv")
    assert result.returncode == 1 and "1 of 7 photos" in result.stderr
    assert [bool(row["score"]) for row in rows] == [True, False] + [True] * 5 and "phone.heic" in rows[1]["error"]
    assert len(list((tmp_path / "regions").glob("*.png"))) == 6


def test_the_region_picture_shows_alks_foreground(run, data, tmp_path, monkeypatch):
    drawn, draw = [], plots.regions
    monkeypatch.setattr(plots, "regions", lambda columns, path: drawn.extend(columns) or draw(columns, path))
    call(show_regions, run, data / "val", "--most", 3, "--epsilon", 0.25, "--output", tmp_path / "regions.png")
    assert [list(masks)[2] for _, masks in drawn] == [f"ranking: {name}" for name in CLASSES]
    for name, (_, masks) in zip(CLASSES, drawn, strict=True):
        (batch,) = Predictor(run).source.centre_views([str(data / f"val/{name}/{name}_0.png")], "")
        log_p = (100 * batch.features[0] @ runs.read_run(run).text_features.T).log_softmax(dim=1)
        divergences = (log_p[0].exp() * (log_p[0] - log_p[1:])).sum(dim=1).numpy()
        assert masks["ALK"].sum() == 4 and divergences[masks["ALK"]].max() <= divergences[~masks["ALK"]].min()

    picture = np.asarray(Image.open(tmp_path / "regions.png").convert("L"))
    whole, masked, _ = (np.median(row[row < 250]) for row in np.array_split(picture, 3))
    assert masked == pytest.approx(0.2 * whole, rel=0.5)  # three quarters of the second row are dimmed


def test_photos_come_in_any_form(own_run, data, tmp_path):
    predictor, paths = Predictor(own_run), find_photos(data / "val")
    expected, threshold = predictor.predict(data / "val"), predictor.calibrate(data / "val", 0.8)
    assert [result.path for result in expected] == paths
    images = [Image.open(path) for path in paths]
    for given in (images, np.stack(images), (Path(path).read_bytes() for path in paths)):
        assert [result.score for result in predictor.predict(given)] == [result.score for result in expected]
    assert predictor.calibrate(map(np.asarray, images), 0.8) == threshold

    mixed = predictor.predict([b"no photo", np.zeros((9, 9, 3)), images[3], tmp_path / "absent.jpg"] * 9)
    assert [(result.path, bool(result.error)) for result in mixed[32:35]] == [
        (f"photo {n}", n < 35) for n in (33, 34, 35)
    ]
    assert (
        "uint8" in mixed[1].error and mixed[34].score == pytest.approx(expected[3].score, abs=1e-3) and mixed[35].error
    )

    for result in predictor.predict(data / "train"):
        assert result.nearest == result.path and sum(result.probabilities.values()) == pytest.approx(1)
        assert max(result.probabilities, key=result.probabilities.get) == result.prediction


def test_threads_may_share_a_predictor(run, data, tmp_path):
    predictor, paths = Predictor(run, cache=tmp_path), find_photos(data) * 2
    with ThreadPoolExecutor(8) as threads:
        scores = [result.score for (result,) in threads.map(predictor.predict, paths)]
    assert scores == pytest.approx([result.score for result in Predictor(run).predict(paths)], abs=1e-2)


def test_a_host_program_is_left_as_it_was(run, data):
    program = """import gc, signal, sys, warnings, torch, torchvision, PIL.Image
PIL.Image.init()
state = lambda: ([*warnings.filters], gc.isenabled(), gc.get_freeze_count(), signal.getsignal(2), {*PIL.Image.OPEN})
before = state()
from apt_ood import Predictor
Predictor(sys.argv[1]).predict(sys.argv[2])
assert state() == before"""
    result = subprocess.run(
        [sys.executable, "-c", program, run, data / "far"], cwd=ROOT, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_sorting_copies_and_never_replaces(own_run, data, tmp_path):
    predictor, folder = Predictor(own_run), tmp_path / "sorted"
    predictor.calibrate(data / "val", 0.8)
    results, before = predictor.predict([data / "val", data / "near"]), snapshot(data)
    first = next(result for result in results if result.known)
    mine = draw_photo(folder / first.prediction / Path(first.path).name, "my own")
    kept = mine.read_bytes()
    for _ in range(2):
        call(predict, own_run, data / "val", data / "near", "--sort", folder)
    copies = {Path(path).read_bytes(): Path(path).relative_to(folder).parts for path in find_photos(folder)}
    assert len(find_photos(folder)) == 1 + len(results) and mine.read_bytes() == kept and snapshot(data) == before
    for result in results:
        place = copies[Path(result.path).read_bytes()]
        assert (place[0], len(place)) == ((result.prediction, 2) if result.known else ("unknown", 3))
    with pytest.raises(InputError, match="holds the input"):
        call(predict, own_run, mine.parent, "--sort", folder)
    names = ["../a", "Unknown", "a/b", "a:b", ".."]
    assert list(sorting.folder_names(names).values()) == ["_a", "Unknown_", "a_b", "a_b_", "_"]


@pytest.mark.parametrize("size", [30, 4000])
def test_groups_are_the_kinds_of_photos(size):
    torch.manual_seed(0)
    kinds, labels = torch.randn(6, 64), torch.arange(size) % 3
    known, unknown = (F.normalize(kinds[at + labels] + 0.4 * torch.randn(size, 64), dim=1) for at in (0, 3))
    groups = sorting.group(unknown, sorting.group_radius(known, labels))
    assert len(groups.unique()) == len(torch.stack([groups, labels]).unique(dim=1).T) == 3


def test_long_and_chinese_titles_have_their_glyphs_and_fit(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "save", lambda figure, _: drawn.append(figure))
    plots.regions([(np.zeros((32, 32, 3)), {"长袖衬衫 " * 6 + "and a very long name " * 3: np.ones(16)})], tmp_path)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each missing glyph
        drawn[0].savefig(io.BytesIO())
    title = drawn[0].axes[0].title.get_window_extent()
    assert drawn[0].bbox.contains(*title.min) and drawn[0].bbox.contains(*title.max)
