"""Differences from a baseline: their figures against the plain metrics, and their intervals by simulation."""

import re

import numpy as np
import pytest
from helpers import call, read_csv, read_json
from scipy.stats import norm

import eval_glmcm
import report
import train_apt
from apt_ood.errors import InputError
from apt_ood.reports import differences, tables
from apt_ood.reports.differences import Scored
from apt_ood.scoring.metrics import ood_metrics


@pytest.mark.parametrize("seed", range(10))
def test_counting_photos_equals_repeating_them(seed):
    generator = np.random.default_rng(seed)
    scores = {"id": generator.normal(1, 1, 20 + 7 * seed).round(1), "far": generator.normal(0, 1, 45).round(1)}
    counts = {name: generator.multinomial(len(each), [1 / len(each)] * len(each)) for name, each in scores.items()}
    correct = generator.random(len(scores["id"])) < 0.7
    ours = differences.measure(Scored(1, scores, correct), {name: each[:, None] for name, each in counts.items()})
    expected = ood_metrics(*map(np.repeat, scores.values(), counts.values()))
    expected["id_accuracy"] = 100 * correct.repeat(counts["id"]).mean()
    assert ours[0, :, 0] == pytest.approx([expected[name] for name in differences.METRICS])


def coverage(seeds, spread, trials, photos=150):
    """Shares of intervals that hold the true FPR95, AUROC and accuracy of tuned runs, less those of one fixed run."""
    generator, deviation, held = np.random.default_rng(0), np.hypot(1, 0.4), []

    def truth(gaps):
        accepted = norm.sf(gaps / deviation - norm.ppf(0.95))
        return 100 * np.mean([accepted, norm.cdf(gaps / deviation / 2**0.5), norm.cdf(gaps / deviation)], axis=1)

    def run(seed, gap, common):
        inside, outside = common + generator.normal(0, 0.4, common.shape)
        return Scored(seed, {"id": inside + gap, "ood": outside}, inside + gap > 0)

    true = truth(norm.ppf(np.arange(0.0005, 1, 0.001), 1.8, spread)) - truth(np.array([1.5]))
    for trial in range(trials):
        common = generator.normal(size=(2, photos))  # a photo is easy or hard for every run
        tuned = [run(seed, generator.normal(1.8, spread), common) for seed in range(seeds)]
        found = differences.intervals([(tuned, [run(None, 1.5, common)])], seed=trial)[0]["ood"]
        bounds = np.array([found[name] for name in ("fpr95", "auroc", "id_accuracy")])
        held.append((bounds[:, 1] <= true) & (true <= bounds[:, 2]))
    return np.mean(held, axis=0)


@pytest.mark.parametrize("spread", [1e-6, 0.5], ids=["photos decide", "seeds decide"])
def test_intervals_cover_the_truth(spread, monkeypatch):
    monkeypatch.setattr(differences, "RESAMPLES", 300)
    shares = coverage(3, spread, trials=120)
    assert shares.min() >= 0.9
    monkeypatch.setattr(differences, "resample_seeds", lambda *_: 0)
    assert (coverage(3, spread, trials=40).min() < 0.8) == (spread > 0.1)  # so the simulation can tell


def test_what_both_sides_share_cancels():
    generator = np.random.default_rng(0)
    runs = [
        Scored(seed, {"id": generator.normal(seed, 1, 50), "ood": generator.normal(size=50)}, np.ones(50))
        for seed in range(3)
    ]
    copies = [Scored(run.seed, {name: 2 * each for name, each in run.scores.items()}, run.correct) for run in runs]
    found = differences.intervals([(runs, copies[::-1])])[0]["ood"]
    assert list(found.values()) == [(0, 0, 0)] * 4


def test_the_report_compares_with_the_chosen_baseline(run, training, test_sets, tmp_path):
    call(train_apt, *training, "--method=lsn", "--name=Other", "--prompt-only", "--output", tmp_path / "other")
    call(eval_glmcm, run, tmp_path / "other", "--zero-shot", *test_sets, "--output", out := tmp_path / "out")
    call(report, out, "--baseline", "SCT+APT", "--score", "mcm")
    results = {(row["method"], row["score"], row["ood"]): row for row in read_json(out / "results.json")}
    rows = read_csv(out / "differences.csv")
    compared = {("zero-shot", "mcm", "mcm"), ("Other", "mcm", "mcm"), ("Other", "lsn", "glmcm")}
    assert {(row["method"], row["score"], row["baseline_score"]) for row in rows} == compared
    for row in rows:
        sets = ["far", "near"] if row["ood"] == "average of 2" else [row["ood"]]
        ours, theirs = (
            np.mean([results[method, score, name][row["metric"]] for name in sets])
            for method, score in [(row["method"], row["score"]), ("SCT+APT", row["baseline_score"])]
        )
        assert float(row["difference"]) == pytest.approx(ours - theirs, abs=1e-3)
    assert all((out / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in report.PLOTS)

    header, *lines = (out / "scores.csv").read_text().splitlines()
    (out / "scores.csv").write_text("\n".join([header, *lines[:32], *lines[:31:-1]]))  # as if sorted in a spreadsheet
    call(report, out, "--baseline", "SCT+APT", "--score", "mcm")
    assert read_csv(out / "differences.csv") == rows
    with pytest.raises(InputError, match="--baseline SCT is not in .* zero-shot; SCT\\+APT; Other"):
        call(report, out, "--baseline", "SCT")


def test_latex_has_the_best_measured_figures_in_bold():
    def row(method, fpr95, auroc, from_paper=False):
        values = {"fpr95": [fpr95], "auroc": [auroc], "id_accuracy": [auroc - 10]}
        return tables.Row(method, "mcm", {"far": values}, from_paper)

    table = [row("a", 20, 90), row("b", 30, 95), row("c", 1, 99, from_paper=True)]
    latex = "\n".join(tables.as_latex(tables.as_cells(table, bold=tables.BOLD), ""))
    assert re.findall(r"\\textbf\{(.*?)\}", latex) == ["20.0", "95.0", "85.0"]
    assert re.findall(r"\\(\w+)rule", latex) == ["top", "mid", "bottom"]
