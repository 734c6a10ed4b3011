"""Losses, scores and metrics against plain loops over their definitions."""

import itertools
import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_curve

import losses
from apt_ood.scoring import scores
from apt_ood.scoring.metrics import ood_metrics

seeds = pytest.mark.parametrize("seed", range(5))


def random_logits(seed, photos=3, regions=10, classes=6):
    torch.manual_seed(seed)
    everything = (3 * torch.randn(photos, 1 + regions, classes, dtype=torch.float64)).requires_grad_()
    return everything, everything[:, 0], everything[:, 1:], torch.randint(classes, (photos,))


def softmax(logits):
    return logits.exp() / logits.exp().sum()


def l_ood(logits):
    return sum(p * p.log() for p in softmax(logits))


def mean(values):
    return sum(values) / max(len(values), 1)


def assert_same(ours, loop, inputs):
    torch.testing.assert_close(ours, loop)
    torch.testing.assert_close(*(torch.autograd.grad(loss, inputs, retain_graph=True) for loss in (ours, loop)))


@seeds
@pytest.mark.parametrize("top_k", [1, 3, 5])
def test_locoop_and_sct(seed, top_k):
    inputs, logits, regions, labels = random_logits(seed)
    p = [softmax(row)[label] for row, label in zip(logits, labels, strict=True)]
    background = [(n, r) for n, label in enumerate(labels) for r in regions[n] if label not in r.topk(top_k).indices]
    locoop = mean([-each.log() for each in p]) + 0.25 * mean([l_ood(r) for _, r in background])
    sct = mean([-each.log() * (1 - each) for each in p]) + 0.25 * mean([l_ood(r) * p[n] for n, r in background])
    assert_same(losses.locoop(logits, regions, labels, top_k, 0.25), locoop, inputs)
    assert_same(losses.sct(logits, regions, labels, top_k, 0.25), sct, inputs)


def test_no_background_leaves_cross_entropy():
    logits, labels = torch.tensor([[2.0, 0.0]]), torch.tensor([0])
    loss = losses.locoop(logits, logits[:, None], labels, 1, 0.25)
    assert loss.item() == pytest.approx(math.log(1 + math.exp(-2)))


def test_a_pair_adds_logits_and_both_get_the_gradient():
    inputs, _, regions, _ = random_logits(0)
    foreground, only_partner = regions[0], regions[1, :1]
    expected = mean([l_ood(region + only_partner[0]) for region in foreground])
    assert_same(losses.pair_reg(foreground, only_partner, torch.Generator()), expected, inputs)


@seeds
@pytest.mark.parametrize("epsilon", [0, 0.4, 1])
def test_alk_and_pair_reg(seed, epsilon):
    inputs, logits, regions, _ = random_logits(seed)
    foreground, background = [], []
    for n, (whole, parts) in enumerate(zip(logits, regions, strict=True)):
        kl = [sum(p * (p / q).log() for p, q in zip(softmax(whole), softmax(part), strict=True)) for part in parts]
        order, count = sorted(range(10), key=kl.__getitem__), int(10 * epsilon)
        assert losses.alk(logits, regions, epsilon)[0][n].tolist() == order[:count]
        foreground += [parts[index] for index in order[:count]]
        background += [parts[index] for index in order[count:]]
    pool = background or foreground
    back = 0.6 * mean([l_ood(region) for region in background])
    assert_same(losses.apt(logits, regions, epsilon, 0.6, 0, torch.Generator()), back + 0 * inputs.sum(), inputs)

    # Partners are uniform over the pool, so many draws average to the mean over all pairs.
    pairs = torch.tensor(
        [[l_ood((region + other).detach()) for other in pool] for region in foreground] or [[0.0, 0.0]]
    )
    generator = torch.Generator().manual_seed(seed)
    draws = torch.stack([losses.apt(logits, regions, epsilon, 0, 1, generator) for _ in range(400)]).detach()
    spread = pairs.var(dim=1, correction=0).sum().sqrt() / len(pairs)  # of one draw, if each region has its own partner
    assert abs(draws.mean() - pairs.mean()) <= 4 * spread / 20 and abs(draws.std() - spread) <= 0.2 * spread
    direct = back + 0.2 * mean([l_ood(region) for region in foreground])
    assert_same(losses.direct_foreground(logits, regions, epsilon, 0.6, 0.2), direct, inputs)


@seeds
def test_outlier_exposure_and_energy(seed):
    inputs, id_logits, regions, _ = random_logits(seed)
    aux = regions[0]
    assert_same(losses.outlier_exposure(aux), mean([-softmax(row).log().mean() for row in aux]), inputs)
    inside = mean([(-row.exp().sum().log() + 5).clamp(min=0) ** 2 for row in id_logits])
    outside = mean([(-3 + row.exp().sum().log()).clamp(min=0) ** 2 for row in aux])
    assert_same(losses.energy_exposure(id_logits, aux, -5, -3), inside + outside, inputs)


@seeds
def test_idlike(seed):
    inputs, directions, crops, _ = random_logits(seed)
    ranked = [sorted(own, key=lambda crop: -(crop @ to).item()) for own, to in zip(crops, directions, strict=True)]
    inliers, outliers = losses.split_crops(crops, directions, 2)
    assert torch.equal(inliers, torch.stack([crop for own in ranked for crop in own[:2]]))
    assert torch.equal(outliers, torch.stack([crop for own in ranked for crop in own[-2:]]))
    shares = [softmax(row)[:4].sum() for row in outliers]
    assert_same(
        losses.idlike_outlier(outliers[:, :4], outliers[:, 4:]), mean([share.log() for share in shares]), inputs
    )
    torch.testing.assert_close(scores.idlike(outliers[:, :4] / 100, outliers[:, 4:] / 100, 100), torch.stack(shares))
    prompts = crops[0] / crops[0].norm(dim=1, keepdim=True)
    spread = mean([(a @ b).clamp(min=0) for a, b in itertools.combinations(prompts, 2)])
    assert_same(losses.idlike_diversity(prompts), spread, inputs)


@seeds
@pytest.mark.parametrize("temperature", [0.5, 1])
def test_glmcm(seed, temperature):
    _, cosines, regions, _ = random_logits(seed)
    best = [[softmax(row / temperature).max() for row in (cosines[n], *regions[n])] for n in range(3)]
    expected = torch.stack([each[0] + max(each[1:]) for each in best])
    torch.testing.assert_close(scores.glmcm(cosines, regions, temperature), expected)


@pytest.mark.parametrize("seed", range(30))
def test_metrics_with_ties(seed):
    generator = np.random.default_rng(seed)
    inside = generator.normal(1, 1, generator.choice([1, 19, 20, 100, 157])).round(seed % 3)
    outside = generator.normal(0, 1, generator.integers(1, 90)).round(seed % 3)
    ours = ood_metrics(inside, outside)
    threshold = max(value for value in inside if 20 * (inside >= value).sum() >= 19 * len(inside))
    assert ours["fpr95"] == pytest.approx(100 * (outside >= threshold).mean())
    assert ours["auroc"] == pytest.approx(100 * np.mean([(a > b) + (a == b) / 2 for a in inside for b in outside]))
    rejected, caught, _ = roc_curve(
        [0] * len(inside) + [1] * len(outside), [*-inside, *-outside], drop_intermediate=False
    )
    assert ours["fpr95_ood_positive"] == pytest.approx(100 * rejected[np.argmax(caught >= 0.95)])  # OpenOOD's reading
    precisions = [(inside >= a).sum() / ((inside >= a).sum() + (outside >= a).sum()) for a in inside]
    assert ours["aupr"] == pytest.approx(100 * np.mean(precisions))


def test_id_is_the_positive_class():
    generator = np.random.default_rng(0)
    metrics = ood_metrics(generator.normal(2, 1, 100_000), generator.normal(0, 0.5, 100_000))
    assert (metrics["fpr95"], metrics["fpr95_ood_positive"]) == pytest.approx((23.9, 11.9), abs=1)
