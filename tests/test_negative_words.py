import math

import pytest
import torch
import torch.nn.functional as F
from helpers import call

import train_apt
from apt_ood import runs
from apt_ood.data.class_names import TEMPLATE
from apt_ood.scoring import negative_words
from apt_ood.scoring.vocabulary import nouns, word_features

WORDS = ("cat", *nouns()[::300])


def lse(values):
    return math.log(sum(math.exp(value) for value in values))


@pytest.mark.parametrize("counts", [(1, 1, 1), (2, 4, 8)])
def test_the_score_equals_a_plain_loop_over_the_documented_formula(tiny, counts):
    torch.manual_seed(0)
    names, words = tiny.text.encode_names(["cat", "dog", "hen"]), word_features(tiny, WORDS, TEMPLATE)
    shots = [
        F.normalize(name + 0.3 * torch.randn(count, 64), dim=-1) for name, count in zip(names, counts, strict=True)
    ]
    photo, cosines, glmcm = F.normalize(torch.randn(64), dim=0), torch.tensor([0.21, 0.2, 0.1]), 0.7

    def s(one, other):
        return 100 * float(one @ other)

    prototypes = [F.normalize(own.mean(dim=0), dim=0) for own in shots]
    known = [
        s(photo, name + 0.08 * (prototype - sum(prototypes) / 3))
        + 0.13 * sum(sorted(s(name, word) for word in words)[-50:]) / 50
        for name, prototype in zip(names, prototypes, strict=True)
    ]
    pairs = [(x, name) for name, own in zip(names, shots, strict=True) for x in own]
    unknown = [
        s(photo, word) - 1.2 * lse([0, max(s(x, word) - s(x, name) for x, name in pairs)])
        for word in words
        if max(s(word, name) for name in names) <= 98
    ]
    assert len(unknown) < len(WORDS)
    tuned = 1.5 * (21 - lse([21, 20, 10])) + 0.8 * sum(map(math.log2, counts)) / 3 * 100 * (3 * glmcm - 2)
    score = negative_words.NegativeWordScore(tiny, negative_words.fit(tiny, WORDS, names, shots))
    ours = score(photo[None], cosines[None], torch.tensor([glmcm])).item()
    assert ours == pytest.approx(lse(known) - lse(unknown) + tuned, abs=1e-3)


def test_excluded_words_leave_the_prompt_alone(training, run, tmp_path):
    (tmp_path / "words.txt").write_text('n01443537\nSea_Lion, tench;"zebra"\n')
    call(train_apt, *training, "--exclude-words", tmp_path / "words.txt", "--output", tmp_path / "run")
    whole, less = runs.read_run(run), runs.read_run(tmp_path / "run")
    gone = set(whole.negative_words["words"].split("\n")) - set(less.negative_words["words"].split("\n"))
    assert gone == {"goldfish", "sea lion", "tench", "zebra"} and torch.equal(
        whole.prompt_state["ctx"], less.prompt_state["ctx"]
    )


def test_another_template_is_not_served_from_the_cache(tiny):
    for template in ("a photo of a {}.", "a sketch of {}"):
        expected = tiny.text.encode([template.format(word) for word in WORDS])
        torch.testing.assert_close(word_features(tiny, WORDS, template), expected, atol=1e-3, rtol=0)
