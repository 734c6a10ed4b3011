"""Every preset, from a miniature data root to its report."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import ROOT, call, context_of, draw_classes, draw_photo, read_csv, read_json

import experiments
import train_apt
from apt_ood import runs
from apt_ood.curation.sources import WNID_LISTS
from apt_ood.data import folders
from apt_ood.errors import InputError
from apt_ood.paper import data_root, figures
from apt_ood.paper.presets import PRESETS
from apt_ood.reports import plots

ID_CLASSES = [*data_root.IMAGENET_10, *data_root.IMAGENET_20]
EXTRA, HARD = [f"n0900{number:04}" for number in range(30)], ["n09990001", "n09990002"]
QUICK = ["--", "--epochs", 1, "--views", 4, "--crops", 4, "--ood-prompts", 2, "--batch-size", 16, "--n-ctx", 2]
QUICK += ["--prompt-only"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """In CoOp's layout, with ImageNet-21k and its lists beside the sets."""
    root = tmp_path_factory.mktemp("root")
    draw_classes(root / "imagenet/images/train", ID_CLASSES, 2, ".JPEG")
    draw_classes(root / "imagenet/images/val", ID_CLASSES, 1, ".JPEG")
    for name in ("iNaturalist", "SUN", "Places", "Texture"):
        draw_photo(root / name / "images/1.jpg", name)
    draw_classes(root / "21k", EXTRA + HARD, 2, ".JPEG")
    for (name, _), wnids in zip(WNID_LISTS.values(), (EXTRA, HARD), strict=True):
        (root / name).write_text("\n".join(wnids))
    return root


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    return tmp_path_factory.mktemp("experiments")


def paper_flags(root, model):
    return ["--data", root, "--imagenet21k", root / "21k", "--lists", root, *model]


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "openood"])
def test_every_preset_reaches_its_report(root, model, output, name):
    preset = PRESETS[name]
    shots = range(1, 1 + len(preset.shots))
    call(experiments, name, *paper_flags(root, model), "--output", output, "--seeds", 1, 2, "--shots", *shots, *QUICK)
    reports = list((output / name).rglob("report.md"))
    assert len(reports) == len(preset.tasks)
    for report in reports:
        rows = [row for row in read_csv(report.with_suffix(".csv")) if row["method"] != "zero-shot"]
        assert len({row["method"] for row in rows}) == len(preset.methods) * len(shots) * max(1, len(preset.values))
        assert {(row["runs"], row["source"]) for row in rows} == {("2", "measured")}
        assert "SUN has 1 photos, not the benchmark's 10,000" in report.read_text()
        assert all((report.parent / file).stat().st_size for file in experiments.OUTPUTS)
        assert (report.parent / "sweep.png").exists() == bool(preset.sweep)
    if name == "baselines":
        return
    audit = read_csv(output / "lists/ImageNet-Extra-2.0.audit.csv")
    kept = {os.path.dirname(line) for line in (output / "lists/ImageNet-Extra-2.0.txt").read_text().splitlines()}
    assert len(kept) == 30 - 23 and "near an OOD set" in {row["reason"] for row in audit}
    if name == "table1":
        sizes = [read_json(output / name / task / "results.json")[0] for task in ("imagenet10", "imagenet20")]
        assert [(row["n_id"], row["ood"], row["n_ood"]) for row in sizes] == [
            (10, "ImageNet-20", 20),
            (20, "ImageNet-10", 20),
        ]


def test_the_papers_figures_stand_beside_ours_on_the_papers_data(root, model, tmp_path, monkeypatch):
    sizes = dict.fromkeys(figures.STANDARD_SETS, 1) | {"ImageNet-1k": 30, figures.HARD_SET: 4}
    monkeypatch.setattr(data_root, "SIZES", sizes)
    monkeypatch.setattr(data_root, "CLASS_COUNT", 30)
    monkeypatch.setattr("apt_ood.cli.DEFAULT_BACKBONE", str(model[1]))
    call(experiments, "apt", *paper_flags(root, model), "--output", tmp_path, "--seeds", 1)
    rows = [row for row in read_csv(tmp_path / "apt/report.csv") if row["source"] == "paper"]
    assert ("SCT+APT, 1-shot", "average of 4", "27.97") in {(row["method"], row["ood"], row["fpr95"]) for row in rows}


def test_the_quoted_averages_follow_from_the_quoted_sets():
    for (method, _), sets in figures.published([*figures.ROWS, "zero-shot"], list(figures.STANDARD_SETS)).items():
        if "SUN" in sets:
            mean = sum(sets[name][0] for name in figures.STANDARD_SETS) / 4
            assert mean == pytest.approx(sets[figures.AVERAGE][0], abs=0.08), method


@pytest.mark.parametrize("layout", ["mcm", "kaggle"])
def test_other_layouts_give_the_same_sets(root, tmp_path, layout):
    other = tmp_path / "root"
    imagenet = shutil.copytree(
        root / "imagenet/images", other / {"mcm": "ImageNet", "kaggle": "ILSVRC/Data/CLS-LOC"}[layout]
    )
    for name, folder in [("iNaturalist",) * 2, ("SUN",) * 2, ("Places",) * 2, ("Texture", "dtd")]:
        shutil.copytree(root / name, other / "ImageNet_OOD_dataset" / folder)
    if layout == "kaggle":
        for wnid in ID_CLASSES:
            shutil.move(imagenet / f"val/{wnid}/{wnid}_0.JPEG", imagenet / "val")
            (imagenet / "val" / wnid).rmdir()
        rows = [f"{wnid}_0,{wnid} 1 2 3 4" for wnid in ID_CLASSES]
        (other / "LOC_val_solution.csv").write_text("\n".join(["ImageId,PredictionString", *rows]))
    found = data_root.DataRoot(other, tmp_path / "lists", with_standard_sets=True)
    assert [path.stem for path in found.standard] == list(figures.STANDARD_SETS)
    assert {label: os.path.basename(paths[0]) for label, paths in found.val_classes.items()} == {
        wnid: f"{wnid}_0.JPEG" for wnid in ID_CLASSES
    }


def test_paths_are_checked_before_any_model_loads(root, tmp_path):
    flags = ["--backbone", "absent.pt", "--output", tmp_path / "out"]
    partial = shutil.copytree(root, tmp_path / "root", ignore=shutil.ignore_patterns("SUN", "Texture"))
    with pytest.raises(InputError, match="lacks SUN .* Textures"):
        call(experiments, "table2", *paper_flags(partial, flags))
    with pytest.raises(InputError, match="--shots 16"):
        call(experiments, "table2", *paper_flags(root, flags))


def test_an_interrupted_preset_carries_on_and_devices_share_the_runs(
    data, test_sets, model, tmp_path, monkeypatch, capsys
):
    flags = ["apt", "--train", data / "train", "--aux", data / "aux", *test_sets, *model, "--seeds", 1, 2]
    train, started = train_apt.tune, []

    def interrupt_the_third(args, *rest):
        started.append(args.output)
        if len(started) == 3:
            raise KeyboardInterrupt
        train(args, *rest)

    monkeypatch.setattr(train_apt, "tune", interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        call(experiments, *flags, "--output", tmp_path / "one", *QUICK)
    call(experiments, *flags, "--output", tmp_path / "one", *QUICK)
    assert len(started) == 5 and capsys.readouterr().out.count("already finished") == 2

    arguments = [*flags, "--devices", "cpu", "cpu", "--output", tmp_path / "two", *QUICK]
    subprocess.run(
        ["bash", ROOT / "run_all.sh", *map(str, arguments)], env=os.environ | {"PYTHON": sys.executable}, check=True
    )
    for folder in started:
        torch.testing.assert_close(context_of(tmp_path / "two/runs/own" / folder.name), context_of(folder))


@pytest.fixture
def own(data, test_sets, model, tmp_path):
    return ["--train", data / "train", *test_sets, *model, "--seeds", 1, "--output", tmp_path]


@pytest.mark.parametrize(
    ("sweep", "stored", "scale"),
    [
        (["lr", "1e-3", "0.002", "0.1"], [0.001, 0.002, 0.1], "log"),
        (["shots", 1, 2, 3], [1, 2, 3], "linear"),
        (["class-position", "front", "end"], ["front", "end"], "linear"),
        (["class_specific", "off", "on"], [False, True], "linear"),
    ],
)
def test_any_flag_can_be_swept_without_auxiliary_photos(own, tmp_path, monkeypatch, sweep, stored, scale):
    drawn = {}
    monkeypatch.setattr(plots, "save_for_print", lambda figure, path: drawn.update({path.stem: figure.axes[0]}))
    call(experiments, "apt", *own, "--methods", "CoOp", "--baseline", "CoOp", "--sweep", *sweep, *QUICK)
    trained = dict.fromkeys(row["run"] for row in read_json(tmp_path / "apt/results.json") if row["seed"])
    assert [runs.read_run(Path(run)).flags[sweep[0].replace("-", "_")] for run in trained] == stored
    assert (drawn["sweep"].get_xscale(), len(drawn["sweep"].lines[0].get_xdata())) == (scale, len(stored))
    assert {row["baseline"][:4] for row in read_csv(tmp_path / "apt/differences.csv")} == {"CoOp"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "need auxiliary photos"),
        (["--methods", "SCT", "--sweep", "rate", 1, 2], "--sweep rate is not"),
        (["--methods", "SCT", "--sweep", "lr", 1, "fast"], "--lr"),
        (["--methods", "SCT", "--sweep", "lr", 1, "1.0"], "twice"),
        (["--methods", "SCT", "--sweep", "aux-loss", "oe", "mine"], "--aux-loss mine"),
    ],
)
def test_slips_are_found_before_any_training(own, tmp_path, capsys, flags, message):
    with pytest.raises((InputError, SystemExit)) as error:
        call(experiments, "apt", *own, *flags)
    assert message in f"{error.value} {capsys.readouterr().err}" and not (tmp_path / "runs").exists()


def test_run_all_knows_every_preset():
    usage = subprocess.check_output(["bash", ROOT / "run_all.sh", "--help"], text=True)
    for name in PRESETS:
        arguments, environment = ["bash", ROOT / "run_all.sh", name, "--help"], os.environ | {"PYTHON": sys.executable}
        assert b"presets:" in subprocess.check_output(arguments, env=environment) and name.rstrip("12345") in usage


WNIDS = ["n01440764", "n01443537", "n01484850"]


@pytest.fixture
def openood(tmp_path):
    lists = tmp_path / "data/benchmark_imglist/imagenet"
    lists.mkdir(parents=True)
    sets = {"train_imagenet": [(f"imagenet_1k/train/{w}/{w}_{n}.JPEG", at) for at, w in enumerate(WNIDS) for n in "12"]}
    sets["test_imagenet"] = [(f"imagenet_1k/val/ILSVRC2012_val_{n:08}.JPEG", 2 - n % 3) for n in range(6)]
    for name in (*data_root.OPENOOD_NEAR, *data_root.OPENOOD_FAR):
        sets[f"test_{name}"] = [(f"{name}/images/photo {n}.jpg", -1) for n in range(3)]
    for name, rows in sets.items():
        (lists / f"{name}.txt").write_text("".join(f"{path} {number}\n" for path, number in rows))
        for path, number in rows:
            draw_photo(
                tmp_path / "data" / f"images_{'classic' if 'textures' in name else 'largescale'}" / path, str(number)
            )
    return lists


def test_openoods_lists_keep_their_labels_in_place_and_moved(openood):
    def classes(file):
        return {label: [path[-6] for path in paths] for label, paths in folders.photos_by_class(file).items()}

    expected, data = dict(zip(WNIDS, [["2", "5"], ["1", "4"], ["0", "3"]], strict=True)), openood.parents[1]
    for folder in (openood, data, data / "images_largescale"):
        assert classes(next(data.rglob("test_imagenet.txt")).rename(folder / "test_imagenet.txt")) == expected
    other = shutil.copy(data / "images_largescale/test_imagenet.txt", data / "test_imagenet200.txt")
    assert list(classes(other)) == ["0", "1", "2"]  # without its training list, nothing tells which classes those are
    assert classes(Path(shutil.move(other, openood))) == expected


def test_the_openood_preset_reaches_its_report(openood, model, tmp_path):
    flags = ["--data", tmp_path / "data", *model, "--output", tmp_path / "out", "--shots", 2, "--seeds", 1]
    call(experiments, "openood", *flags, *QUICK)
    rows = {row["ood"]: row for row in read_csv(tmp_path / "out/openood/report.csv") if row["method"] == "SCT, 2-shot"}
    near = [float(rows[name]["fpr95_ood_positive"]) for name in ("test_ssb_hard", "test_ninco", "hard, average of 2")]
    assert near[2] == pytest.approx((near[0] + near[1]) / 2) and rows["average of 3"]["id_accuracy"]
    assert "OOD as the positive class" in (tmp_path / "out/openood/report.md").read_text()
