import csv
import os
import re
import shutil
import statistics

import clip
import pytest
import torch
from clip.clip import _transform
from helpers import call, context_of, draw_classes, draw_photo, read_csv, read_json
from PIL import Image
from sklearn.metrics import roc_auc_score

import eval_glmcm
import report
import train_apt
from apt_ood import runs
from apt_ood.clip.image_encoder import ImageEncoder
from apt_ood.clip.text_encoder import START
from apt_ood.errors import InputError
from apt_ood.reports.reading import read_scores


def evaluate(folder, *flags):
    call(eval_glmcm, *flags, "--output", folder)
    return read_json(folder / "results.json"), read_csv(folder / "scores.csv")


def test_zero_shot_equals_stock_clip_and_the_results_follow_from_the_scores(stock, test_sets, model, tmp_path):
    results, rows = evaluate(tmp_path, *test_sets, *model)
    names = ["cat", "dog", "sea_lion"]
    images = torch.stack([_transform(32)(Image.open(row["path"])) for row in rows])
    logits, _ = stock(images, clip.tokenize([f"a photo of a {name.replace('_', ' ')}." for name in names]))
    assert [float(row["mcm"]) for row in rows] == pytest.approx((logits / 100).softmax(1).amax(1).tolist(), abs=1e-4)
    assert [row["prediction"] for row in rows] == [names[index] for index in logits.argmax(1)]

    assert [(row["score"], row["ood"], row["n_id"], row["n_ood"]) for row in results] == [
        (score, ood, 21, count)
        for score in ("mcm", "glmcm", "maxlogit", "energy")
        for ood, count in (("far", 5), ("near", 6))
    ]
    for result in results:
        chosen = [row for row in rows if row["set"] in ("id", result["ood"])]
        auroc = roc_auc_score([row["set"] == "id" for row in chosen], [float(row[result["score"]]) for row in chosen])
        assert result["auroc"] == pytest.approx(100 * auroc)
        assert result["id_accuracy"] == pytest.approx(100 * sum(row["label"] == row["prediction"] for row in rows) / 21)


def test_many_runs_take_one_pass_and_are_grouped_by_seed(run, training, test_sets, tmp_path, monkeypatch):
    others = {"seed": ["--seed", 2], "beta": ["--beta", 0], "idlike": ["--method", "idlike", "--crops", 4]}
    for name, flags in others.items():
        call(train_apt, *training, *flags, "--output", tmp_path / name)
    _, alone = evaluate(tmp_path / "alone", run, *test_sets)
    encoded, encode = [], ImageEncoder.encode
    monkeypatch.setattr(
        ImageEncoder, "encode", lambda *args, **how: encoded.append(len(args[1])) or encode(*args, **how)
    )
    results, rows = evaluate(tmp_path / "all", run, *(tmp_path / name for name in others), "--zero-shot", *test_sets)
    assert sum(encoded) == 32
    assert [row["glmcm"] for row in rows if row["run"] == str(run)] == [row["glmcm"] for row in alone]
    assert {row["run"] for row in rows if row["idlike"]} == {str(tmp_path / "idlike")}

    call(report, tmp_path / "all")
    table = [row for row in read_csv(tmp_path / "all/report.csv") if (row["score"], row["ood"]) == ("glmcm", "far")]
    counts = {"zero-shot": "1", "SCT+APT beta=0.2": "2", "SCT+APT beta=0.0": "1", "IDLike+APT": "1"}
    assert {row["method"]: row["runs"] for row in table} == counts
    key = ("SCT+APT beta=0.2", "glmcm", "far")
    seeds = [row["auroc"] for row in results if (row["method"], row["score"], row["ood"]) == key]
    expected = [statistics.mean(seeds), statistics.stdev(seeds)]
    assert [float(table[1]["auroc"]), float(table[1]["auroc_std"])] == pytest.approx(expected)


def test_labels_are_matched_by_name(run, data, tmp_path):
    ood = ["--ood", data / "far"]
    shutil.copytree(data / "val/sea_lion", tmp_path / "val/Sea Lion")
    _, rows = evaluate(tmp_path / "subset", run, "--id", tmp_path / "val", *ood)
    assert {row["label"] for row in rows if row["set"] == "id"} == {"sea_lion"}
    results, _ = evaluate(tmp_path / "flat", run, "--id", data / "val/cat", *ood)
    assert results[0]["id_accuracy"] is None
    with pytest.raises(InputError, match="has not: zebra"):
        evaluate(tmp_path / "extra", run, "--id", draw_classes(tmp_path / "val", ["zebra"], 1), *ood)


def test_bad_input_keeps_earlier_results(run, data, test_sets, other_weights, tmp_path):
    before = evaluate(tmp_path, run, *test_sets)
    broken = shutil.copytree(run, tmp_path / "broken")
    stored = (broken / "prompt.pt").read_bytes()
    (broken / "prompt.pt").write_bytes(stored.replace(context_of(run).numpy().tobytes()[:8], bytes(8)))
    (tmp_path / "bad.jpg").touch()
    torch.save({"format": 99}, shutil.copytree(run, tmp_path / "newer") / "prompt.pt")
    for flags, message in [
        ([run, *test_sets, "--backbone", other_weights], "another backbone"),
        ([run, *test_sets, tmp_path / "bad.jpg"], "bad.jpg"),
        ([broken, *test_sets], "prompt.pt is damaged"),
        ([tmp_path / "newer", *test_sets], "format 99"),
        ([data, *test_sets], "not a run"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(tmp_path, *flags)
    assert (read_json(tmp_path / "results.json"), read_csv(tmp_path / "scores.csv")) == before


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_dassl_checkpoints_are_scored_and_run_no_code(run, stock, test_sets, model, other_weights, tmp_path):
    context = torch.nn.Parameter(context_of(run))
    optimizer = torch.optim.SGD([context], 0.1)
    state = {"ctx": context, "token_prefix": stock.token_embedding.weight[START].half().repeat(3, 1, 1)}
    scheduler = {"successor": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)}
    checkpoint = tmp_path / "model.pth.tar-50"
    torch.save({"state_dict": state, "scheduler": scheduler, "val_result": MakesAFolder(tmp_path / "ran")}, checkpoint)
    _, theirs = evaluate(tmp_path / "theirs", checkpoint, *test_sets, *model)
    _, ours = evaluate(tmp_path / "ours", run, *test_sets)
    assert [row["glmcm"] for row in theirs] == [row["glmcm"] for row in ours]
    with pytest.raises(InputError, match="another backbone"):
        evaluate(tmp_path / "theirs", checkpoint, *test_sets, "--backbone", other_weights)
    with pytest.raises(InputError, match="not a file of this program"):
        runs.load(checkpoint)
    assert not (tmp_path / "ran").exists()


def test_names_stay_text(model, tmp_path):
    draw_classes(tmp_path / "val", ["=1+1", "@a,b"], 2)
    ood = draw_classes(tmp_path / r"=$\x{ 5% & <b>|[a]_", ["x"], 2)
    _, rows = evaluate(tmp_path / "out", "--id", tmp_path / "val", "--ood", ood, *model)
    call(report, tmp_path / "out")
    assert {row["label"] for row in rows} == {"'=1+1", "'@a,b", ""}
    assert read_csv(tmp_path / "out/report.csv")[0]["ood"] == f"'{ood.name}"
    assert r"=\$\\x{ 5% \& \<b\>\|\[a\]\_" in (tmp_path / "out/report.md").read_text()
    latex = r"=\$\textbackslash{}x\{ 5\% \& \textless{}b\textgreater{}\textbar{}{[}a{]}\_"
    assert latex in (tmp_path / "out/report.tex").read_text()


def test_only_runs_that_differ_in_the_seed_alone_share_a_row(run, training, data, test_sets, tmp_path, monkeypatch):
    mine = shutil.copytree(data / "train", tmp_path / "mine")

    def train(name, *flags):
        call(train_apt, *training, "--train", mine, *flags, "--output", tmp_path / name)
        return tmp_path / name

    def methods(*folders):
        results, _ = evaluate(tmp_path / "out", *folders, *test_sets)
        return list({row["run"]: row["method"] for row in results}.values())

    assert methods(run, train("moved", "--seed=2")) == ["SCT+APT"] * 2
    assert methods(run, shutil.copytree(run, tmp_path / "copy")) == ["SCT+APT", f"SCT+APT ({tmp_path / 'copy'})"]
    drawn, named = [train(f"drawn{seed}", "--shots=2", "--seed", seed) for seed in (1, 2)], train("a", "--name=Mine")
    draw_photo(mine / "cat/cat_0.png", "another photo at the same path")
    one, two, other = methods(*drawn, train("other", "--shots=2", "--seed=3"))
    assert one == two != other

    shutil.copy(data / "train/cat/cat_0.png", mine / "cat")
    (tmp_path / "edit.py").write_text("weight = 2")
    monkeypatch.setattr(train_apt, "SCRIPTS", [*train_apt.SCRIPTS, tmp_path / "edit.py"])
    before, after, *same_name = methods(run, train("edited", "--seed=2"), named, train("b", "--name=Mine", "--seed=2"))
    assert before != after and "code=" in after and same_name == ["Mine"] * 2


def test_a_report_from_scores_that_a_spreadsheet_saved_again(run, test_sets, tmp_path):
    results, rows = evaluate(tmp_path, run, *test_sets)
    with open(tmp_path / "scores.csv", "w", encoding="utf-8-sig", newline="") as file:
        cells = ([re.sub(r"^(-?\d+)\.", r"\1,", cell) for cell in row.values()] for row in rows)
        csv.writer(file, delimiter=";").writerows([list(rows[0]), *cells])
    read = read_scores(tmp_path, results, {"glmcm"})["SCT+APT", "glmcm"][0].scores["far"]
    assert read.tolist() == [float(row["glmcm"]) for row in rows if row["set"] == "far"]
    for text, message in [
        ("run,set,glmcm\n", "does not have the photos"),
        ("a,b\n1,2\n", "not as eval_glmcm.py wrote"),
    ]:
        (tmp_path / "scores.csv").write_text(text)
        with pytest.raises(InputError, match=f"scores.csv .*{message}"):
            call(report, tmp_path)
