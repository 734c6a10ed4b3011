"""No command replaces a file that it did not write, or writes into an input."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import CLASSES, ROOT, call, draw_classes, launch, read_json, snapshot

import build_aux
import eval_glmcm
import experiments
import predict
import report
import train_apt
from apt_ood.data.folders import find_photos
from apt_ood.errors import InputError
from tools import own_photos, show_regions


@pytest.fixture
def commands(run, data, training, model, tmp_path, monkeypatch):
    """Name -> the script, and its flags for an output folder, on copies of the photos in the current folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data / "far", "far")
    draw_classes(tmp_path / "mine", CLASSES, 4)
    tested = ["--id", data / "val", "--ood", "far"]
    preset = ["apt", "--train", "mine", "--aux", data / "aux", *tested, *model, "--seeds", 1]
    return {
        "predict": lambda out: call(predict, run, "far", "--output", f"{out}/verdicts.csv"),
        "regions": lambda out: call(predict, run, "far/sand/sand_0.png", "far", "--regions", out),
        "show": lambda out: call(show_regions, run, "far", "--most", 1, "--output", f"{out}/figure.png"),
        "eval": lambda out: call(eval_glmcm, run, *tested, "--output", out) or call(report, out),
        "build": lambda out: call(build_aux, "--source", "far", "--curate", "none", "--output", f"{out}/aux.txt"),
        "photos": lambda out: call(own_photos, "mine", "--unknown", "far", "--accept", 0.5, *model, "--output", out),
        "preset": lambda out: call(experiments, *preset, "--output", out, "--", "--epochs", 1),
        "train": lambda out: call(train_apt, *training, "--aux", "far", "--output", out),
        "cache": lambda out: call(predict, run, "far", "--cache", out),
    }


@pytest.mark.parametrize("name", ["predict", "regions", "show", "eval", "build", "photos", "preset"])
def test_only_our_own_files_are_replaced(commands, name):
    commands[name]("first")
    commands[name]("first")
    written = [path for path in Path("first").rglob("[!.]*.*") if not {"run", "runs", "cache"} & set(path.parts)]
    assert written
    for number, path in enumerate(written):
        mine = Path(str(number), *path.parts[1:])
        mine.parent.mkdir(parents=True)
        mine.write_text("my own notes\n")
        with pytest.raises(InputError, match=re.escape(f"{mine} is not as this program wrote it")):
            commands[name](str(number))
        assert mine.read_text() == "my own notes\n"


@pytest.mark.parametrize("name", ["predict", "regions", "show", "eval", "build", "photos", "preset", "train", "cache"])
def test_nothing_is_written_into_an_input(commands, name):
    Path("link").symlink_to("far")
    Path("elsewhere").mkdir()
    Path("far/linked").symlink_to(Path("elsewhere").absolute())
    for output in ("far/new", "link/sand", "elsewhere/new"):
        with pytest.raises(InputError, match="into the input far"):
            commands[name](output)
    assert sorted(os.listdir("far")) == ["linked", "sand"] and not os.listdir("elsewhere")


def test_an_output_that_the_user_has_edited_stays(commands):
    commands["predict"]("out")
    with open("out/verdicts.csv", "a") as file:
        file.write("checked by hand\n")
    with pytest.raises(InputError, match="verdicts.csv is not as"):
        commands["predict"]("out")


def test_lists_that_were_read_are_not_replaced(data, model, tmp_path):
    (tmp_path / "train.txt").write_text("\n".join(find_photos(data / "val")))
    inside = draw_classes(tmp_path / "d/val", CLASSES, 1)
    (tmp_path / "d/classnames.txt").write_text("\n".join(CLASSES))
    before = snapshot(tmp_path)
    with pytest.raises(InputError, match="into the input .*train.txt"):
        call(own_photos, tmp_path / "train.txt", *model, "--output", tmp_path)
    with pytest.raises(InputError, match="into the input .*classnames.txt"):
        call(build_aux, "--source", data / "aux", "--id", inside, "--output", tmp_path / "d/classnames.txt")
    assert snapshot(tmp_path) == before


def test_a_second_training_into_one_folder_is_refused(training, run, tmp_path, monkeypatch):
    tune = train_apt.tune

    def start_another_first(*arguments):
        other = launch("train_apt.py", *training, "--seed", 2, "--output", tmp_path)
        assert other.returncode == 1 and "another training" in other.stderr
        tune(*arguments)

    monkeypatch.setattr(train_apt, "tune", start_another_first)
    call(train_apt, *training, "--output", tmp_path)
    assert read_json(tmp_path / "run.json") == read_json(run / "run.json")


def test_what_a_kill_leaves_behind_is_removed(training, run, tmp_path):
    program = """import os, pathlib, sys; from apt_ood.files import atomic
with atomic(pathlib.Path(sys.argv[1])): os._exit(1)"""
    for name in ("progress.pt", "prompt.pt"):
        subprocess.run([sys.executable, "-c", program, tmp_path / name], cwd=ROOT)
    assert len(os.listdir(tmp_path)) == 2
    call(train_apt, *training, "--output", tmp_path)
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(run))
