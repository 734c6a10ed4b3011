"""What release 0.1 stored still opens.

fixtures/format1.tar.xz is a project folder as commit 515b60c left it after the commands below, with the weights of
fixed_weights(). The "-stopped" runs were interrupted after a checkpoint.
"""

import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from clip.model import CLIP
from helpers import CLASSES, ROOT, call, context_of, draw_classes, read_csv, read_json, read_log, snapshot
from safetensors.torch import save_file

import build_aux
import eval_aplgos
import eval_glmcm
import predict
import report
import train_aplgos
import train_apt
from apt_ood.errors import InputError
from apt_ood.scoring.predictor import Predictor
from tools import own_photos

MODEL = "--backbone clip.safetensors --device cpu"
SCT = f"--train train --aux pool --epochs 3 --aux-batch-size 3 --n-ctx 2 {MODEL}"
IDLIKE = f"{SCT} --method idlike --crops 4 --ood-prompts 2"
APLGOS = f"""--train scenes/train.json --trunk test_efficientnet --trunk-weights trunk.safetensors --size 64
--fpn-width 4 --head-width 8 --proposals 16 --rois 16 --lr 0.001 --batch-size 3 --steps 10 --detector-steps 2
--prompt-steps 2 --queue 2 --prompt-queue 2 --save-every 1 {MODEL}"""


def fixed_weights(model):
    """The same bits on every machine: numpy's legacy generator is frozen, unlike torch's."""
    generator, state = np.random.RandomState(0), model.state_dict()
    for name, tensor in sorted(state.items()):
        if tensor.ndim > 1:
            tensor.copy_(torch.from_numpy(generator.randint(-1, 2, tensor.shape) / 8))
        elif tensor.ndim == 1:
            tensor.fill_(name.endswith(("weight", "running_var")))
    return state


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(ROOT / "tests/fixtures/format1.tar.xz") as archive:
        archive.extractall(filter="data")
    clip_weights = fixed_weights(CLIP(16, 32, 1, 64, 16, 77, 49408, 64, 1, 1)) | {"logit_scale": torch.tensor(4.5)}
    save_file(clip_weights, "clip.safetensors")
    save_file(fixed_weights(timm.create_model("test_efficientnet")), "trunk.safetensors")


def assert_same_rows(path, before):
    rows = read_csv(Path(path))
    assert len(rows) == len(before) > 0
    for row, old in zip(rows, before, strict=True):
        for column, value in old.items():
            assert row[column] == value or float(row[column]) == pytest.approx(float(value), rel=1e-3, abs=1e-3)


@pytest.mark.parametrize(("name", "flags"), [("sct", SCT), ("idlike", IDLIKE)])
def test_prompts_count_as_finished_or_resume(name, flags, capsys):
    before = snapshot(Path(name))
    call(train_apt, *flags.split(), "--output", name)
    assert "already finished" in capsys.readouterr().out and snapshot(Path(name)) == before
    call(train_apt, *flags.split(), "--output", f"{name}-stopped")
    assert "Resuming" in capsys.readouterr().out
    torch.testing.assert_close(context_of(Path(f"{name}-stopped")), context_of(Path(name)), atol=1e-4, rtol=0)


def test_prompts_give_their_scores_and_verdicts():
    scores, verdicts, table = map(read_csv, map(Path, ("results/scores.csv", "verdicts.csv", "results/report.csv")))
    call(report, "results")
    assert_same_rows("results/report.csv", table)
    call(eval_glmcm, "sct", "idlike", "--id", "val", "--ood", "far", "--output", "results", *MODEL.split())
    assert_same_rows("results/scores.csv", scores)
    call(predict, "sct", "val", "far", "--output", "verdicts.csv", *MODEL.split())
    threshold = read_json(Path("sct/thresholds.json"))["scores"]["negwords"]["threshold"]
    for row in verdicts:
        if float(row["score"]) == threshold:  # rounding may put it on either side
            del row["known"]
    assert_same_rows("verdicts.csv", verdicts)


def test_a_curated_list_is_made_again():
    for per_class in (1, 2):
        call(
            build_aux,
            "--source",
            "pool",
            "--id",
            "val",
            "--curate",
            "names",
            "--per-class",
            per_class,
            "--output",
            "aux.txt",
        )
    assert Path("aux.txt").read_text().splitlines() == sorted(str(path) for path in Path.cwd().glob("pool/*/*"))


def test_object_detectors_count_as_finished_resume_and_score(capsys):
    call(train_aplgos, *APLGOS.split(), "--output", "aplgos")
    call(train_aplgos, *APLGOS.split(), "--output", "aplgos-stopped")
    assert re.search("already finished.*Resuming after step 8", capsys.readouterr().out, re.DOTALL)
    assert [row["step"] for row in read_log(Path("aplgos-stopped"))] == list(range(1, 11))
    (before,) = read_json(Path("boxes/results.json"))
    call(
        eval_aplgos,
        "aplgos",
        "--id",
        "scenes/test.json",
        "--ood",
        "scenes/unknown",
        "--output",
        "boxes",
        "--device=cpu",
    )
    with pytest.raises(InputError, match="not from eval_glmcm.py"):
        call(report, "boxes")
    (after,) = read_json(Path("boxes/results.json"))
    for name in ("fpr95", "auroc", "map50", "box_threshold", "n_id", "n_ood"):
        assert after[name] == pytest.approx(before[name], rel=0.02)


def test_the_own_photos_folder_is_updated_and_its_detector_kept():
    """Laid out as 0.1's recipe did, around one of its runs."""
    folder, before = draw_classes(Path("mine"), CLASSES, 5), snapshot(Path("sct"))
    shutil.copytree("sct", "out/run")
    shutil.copy("verdicts.csv", "out")
    Path("out/report.md").write_text("# Results\n\n- Photos\\: train 6, calibration 6, test 0\n")
    for name in ("train", "calibration", "test", "names"):
        shutil.copy("sct/train_photos.txt", f"out/{name}.txt")
    call(own_photos, folder, *MODEL.split(), "--activation=quickgelu", "--output", "out", "--", "--epochs=1")
    assert all(Path("out/earlier/1", path.name).read_bytes() == data for path, data in before.items())
    assert (
        Predictor("out/run").score == "openset_clip"
        and Predictor("out/earlier/1", backbone="clip.safetensors").score == "negwords"
    )
