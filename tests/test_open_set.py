"""The open-set detector against plain loops, on drawn features and through the commands."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SHARED, call, context_of, draw_classes, needs_shared, read_csv, read_json
from sklearn.metrics import roc_auc_score

import eval_glmcm
import train_apt
from apt_ood.data.features import open_features
from apt_ood.data.folders import all_photos
from apt_ood.scoring import gaussians, open_set
from apt_ood.scoring.metrics import ood_metrics
from apt_ood.scoring.predictor import Predictor
from apt_ood.scoring.vocabulary import nouns
from tools import domains

WIDTH = 24


def unit(*shape):
    return F.normalize(torch.randn(*shape, WIDTH), dim=-1)


def problem(counts, seed=0, noise=0.5):
    """Photos around a centre for each class, whose name is that centre. The last class is left to be unknown."""
    torch.manual_seed(seed)
    centres = F.normalize(unit(len(counts) + 1) + 2 * unit(1), dim=-1)

    def draw(labels):
        return {
            key: F.normalize(centres[labels] + noise * unit(len(labels)), dim=-1)
            for key in ("clip", "clip a", "clip b")
        }

    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return draw(labels), labels, {"clip": centres[:-1]}, unit(50), draw


def log_distances(train, labels, x, ridge, scale):
    means = [train[labels == label].mean(axis=0) for label in range(labels.max() + 1)]
    scatter = sum(np.outer(row - means[label], row - means[label]) for row, label in zip(train, labels, strict=True))
    inverse = np.linalg.inv((scatter + ridge * np.eye(WIDTH)) / scale)
    return [
        np.log((x - mean) @ inverse @ (x - mean) / (1 + 1 / sum(labels == c)) ** 0.6) for c, mean in enumerate(means)
    ]


@pytest.mark.parametrize("counts", [(2, 5, 1), (20, 3, 12)])
def test_distances_equal_a_plain_loop_and_a_fit_without_the_photo(counts):
    x, labels, *_ = problem(counts)
    rows, new = torch.arange(counts[0] + counts[1]), unit(3)
    model, left_out = gaussians.fit_gaussians(x["clip"], labels, rows, new[:0], 0.3, 0.6)
    train, labels, rank = x["clip"].double().numpy(), labels.numpy(), min(sum(counts) - 1, WIDTH)
    ridge, scale = 0.3 * train.var(axis=0).sum() * len(train) / rank, len(train) / rank
    np.testing.assert_allclose(
        model(new), [log_distances(train, labels, row, ridge, scale) for row in new.numpy()], atol=1e-4
    )
    without = [
        log_distances(np.delete(train, n, 0), np.delete(labels, n), train[n], ridge, scale) for n in rows.tolist()
    ]
    np.testing.assert_allclose(left_out, without, atol=1e-4)


def test_the_score_equals_a_plain_loop_over_the_documented_formula():
    x, labels, names, general, draw = problem((3, 4, 2), noise=1)
    detector, _ = open_set.fit(x, labels, names, general, draw(torch.tensor([3, 3])))
    test, name = draw(torch.arange(4).repeat(5)), names["clip"].double()
    odds = (100 * (x["clip"] @ general.T - (x["clip"] * name[labels]).sum(1, keepdim=True))).exp()
    bias = -(1 + sum(odds[labels == label].mean(dim=0) for label in range(3))).log()
    penalties = []
    for row, (score, logits) in enumerate(zip(*detector(test), strict=True)):
        photo = open_set.select(test, [row])
        by_photos = sum(
            weight * (0.8 * 2 / 3 * detector.background[key](photo[key]) - detector.near[key](photo[key]))[0]
            for weight, key in zip(detector.weights, ("clip a", "clip b"), strict=False)
        )
        clip = photo["clip"][0].double()
        by_words = 100 * name @ clip - (100 * general.double() @ clip + bias).logsumexp(0) - detector.words.offsets
        expected = by_photos[:3] + detector.weights[2] * by_words
        penalties.append(max(0, by_photos[3:].max() - by_photos[expected.argmax()]))
        np.testing.assert_allclose([score, *logits], [expected.max() - penalties[-1], *expected], atol=2e-3)
    assert min(penalties) == 0 < max(penalties)


@pytest.mark.parametrize("counts", [(1, 1), (1, 1, 1, 1), (8, 8), (1, 30, 3), (1500, 1500)])
def test_any_sizes_classify_and_reject(counts):
    x, labels, names, general, draw = problem(counts, noise=0.2)
    detector, left_out = open_set.fit(x, labels, names, general)
    truth = torch.arange(len(counts)).repeat(30)
    (known, logits), (unknown, _) = detector(draw(truth)), detector(draw(torch.full((30,), len(counts))))
    assert torch.equal(logits.argmax(dim=1), truth) and ood_metrics(known.numpy(), unknown.numpy())["auroc"] > 95
    assert torch.equal(left_out.predictions, labels[left_out.rows])


@pytest.mark.parametrize("shots", [1, 6])
def test_names_count_only_if_they_tell_the_classes_apart(shots):
    x, labels, names, general, draw = problem((shots,) * 3, noise=0.2)
    named, _ = open_set.fit(x, labels, names, general)
    shared, _ = open_set.fit(x, labels, {"clip": names["clip"][[0, 0, 0]]}, general)
    assert named.weights[-1] > 0.1 > 1e-4 > shared.weights[-1]
    assert torch.equal(shared(draw(labels))[1].argmax(dim=1), labels)


def test_the_look_alike_estimate_follows_the_truth():
    for noise, low, high in [(0.3, 0.95, 1), (10, 0, 0.2)]:
        x, labels, names, general, _ = problem((20,) * 7, noise=noise)
        ranks = open_set.look_alike_ranks(x, labels, names, general, None)
        assert len(ranks) == 140 and low <= np.mean(ranks <= 0.05) <= high


def test_copies_of_training_photos_change_nothing():
    x, labels, names, general, draw = problem((4, 3))
    rows, test = [0, 0, 1, 2, 3, 4, 5, 5, 5, 6], draw(torch.arange(3))
    once, twice = (
        open_set.fit(open_set.select(x, at), labels[at], names, general)[0](test) for at in (slice(None), rows)
    )
    torch.testing.assert_close(once, twice)


@pytest.fixture(scope="module")
def full_run(training, second, tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    call(train_apt, *training, "--second-encoder", second, "--output", folder)
    return folder


def test_it_is_the_default_and_a_photos_score_ignores_the_others(full_run, run, data):
    predictor, paths = Predictor(full_run), sorted((data / "val").rglob("*.png"))
    together = predictor.predict(paths)
    assert (predictor.score, Predictor(run).score) == ("openset", "openset_clip")
    assert np.mean([result.prediction == Path(result.path).parent.name for result in together]) > 2 / 3
    alone = [predictor.predict(path)[0].score for path in paths[::5]]
    assert alone == pytest.approx([result.score for result in together[::5]], abs=1e-3)


def test_evaluation_reports_it_beside_the_papers_scores(full_run, run, test_sets, tmp_path):
    for _ in ("cold", "warm"):
        call(eval_glmcm, full_run, run, *test_sets, "--cache", tmp_path / "cache", "--output", tmp_path)
        rows = read_csv(tmp_path / "scores.csv")
        for both, alone in zip(rows[:32], rows[32:], strict=True):  # the second encoder changes no other score
            assert all(both[name] == alone[name] for name in ("glmcm", "negwords", "openset_clip", "prediction"))
            assert both["openset"] and not alone["openset"]
    accuracy = {row["score"]: row["id_accuracy"] for row in read_json(tmp_path / "results.json")}
    assert accuracy["openset"] > 70 > accuracy["glmcm"]  # a random CLIP's names mean nothing


def test_a_sweep_can_skip_it(training, run, tmp_path, monkeypatch):
    monkeypatch.setattr(train_apt, "fit_detectors", None)
    call(train_apt, *training, "--prompt-only", "--output", tmp_path)
    assert torch.equal(context_of(tmp_path), context_of(run)) and Predictor(tmp_path).score == "glmcm"


def test_weights_stay_finite_where_the_evidence_is_noise():
    labels, start = torch.arange(9) // 3, torch.tensor([0.75] * 5 + [0.3])
    for seed in range(150):
        torch.manual_seed(seed)
        evidence = torch.randn(9, 3, 6) * torch.tensor([0.3] * 5 + [3]) - 0.3 * F.one_hot(labels)[..., None]
        assert open_set.fit_weights(evidence, labels, start, 0.1).max() < 100, seed


@pytest.mark.parametrize("study", domains.STUDIES)
def test_the_preset_on_plain_class_folders(model, second, tmp_path, study, monkeypatch):
    monkeypatch.setattr(domains, "general_words", lambda: nouns()[::100])
    folders = [draw_classes(tmp_path / name, [f"{name}{n}" for n in range(5)], 7) for name in "ab"]
    call(
        domains,
        *folders,
        "--shots",
        3,
        "--study",
        study,
        *model,
        "--second-encoder",
        second,
        "--output",
        tmp_path / "out",
    )
    rows = read_csv(tmp_path / f"out/{study}.csv")
    if study == "reports":
        assert len(rows) == 6 and all(50 <= float(row["purity"]) <= 100 for row in rows)
        return
    assert len(rows) == 6 * len({row["method"] for row in rows}) and max(float(row["auroc"]) for row in rows) > 90
    if study == "peers":
        train, test, _, (known, *_) = domains.read_domain(folders[0], 3)
        source = open_features(backbone=str(model[1]), device="cpu")
        x = source.descriptors([path for index in known for path in list(train.values())[index]])["clip"]
        scores = (source.descriptors(all_photos(test))["clip"] @ x.T).amax(dim=1)
        row = next(row for row in rows if row["method"] == "Nearest photo, CLIP")
        assert float(row["auroc"]) == pytest.approx(100 * roc_auc_score([n // 4 in known for n in range(20)], scores))


@needs_shared
def test_real_encoders_on_steel_defects_whose_names_mean_little(tmp_path, monkeypatch):
    monkeypatch.setattr(domains, "general_words", lambda: nouns()[::20])
    for folder in (SHARED / "photos/domains/steel/train").iterdir():
        (tmp_path / "steel" / folder.name).mkdir(parents=True)
        for photo in sorted(folder.iterdir())[:8]:
            shutil.copy(photo, tmp_path / "steel" / folder.name)
    call(domains, tmp_path / "steel", "--shots", 4, "--device", "cpu", "--output", tmp_path / "out")
    rows = read_csv(tmp_path / "out/peers.csv")
    auroc = {
        name: np.mean([float(row["auroc"]) for row in rows if row["method"] == name])
        for name in {row["method"] for row in rows}
    }
    assert min(auroc["Open-set"], auroc["Open-set, codes as names"]) > max(95, auroc["Mahalanobis, CLIP"])
