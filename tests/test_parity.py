"""Real ViT-B/16 against what the published LoCoOp and SCT code gives."""

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_cuda, needs_shared

import losses
from apt_ood.clip.backbone import load_backbone
from apt_ood.data.decoding import decode
from apt_ood.data.features import FeatureSource
from apt_ood.data.photos import CENTRE, make_view
from apt_ood.scoring import scores
from prompt_learner import PromptLearner

pytestmark = needs_shared
IMAGES = [SHARED / f"parity/image{index}.png" for index in range(4)]


@pytest.fixture(scope="module")
def expected():
    return dict(np.load(SHARED / "parity/expected.npz"))


@pytest.fixture(scope="module")
def real():
    return load_backbone("ViT-B/16", "cpu", "float32")


def encode(backbone):
    pixels = np.stack([make_view(decode(path.read_bytes()), b"", CENTRE, 224) for path in IMAGES])
    return backbone.image(torch.from_numpy(pixels).to(backbone.device))


@pytest.fixture(scope="module")
def features(real):
    return encode(real)


def prompt_of(backbone, expected, position="end"):
    prompt = PromptLearner(backbone.text, list(expected["class_names"]), class_position=position)
    prompt.load_state_dict({"ctx": torch.from_numpy(expected["ctx"])})
    return prompt


def loss_and_gradient_error(backbone, features, expected, method):
    prompt = prompt_of(backbone, expected)
    logits = backbone.logit_scale * features @ prompt().T
    labels = torch.from_numpy(expected["labels"]).to(backbone.device)
    settings = int(expected["top_k"]), float(expected["ood_weight"])
    loss = getattr(losses, method)(logits[:, 0], logits[:, 1:], labels, *settings)
    loss.backward()
    gradient = expected[f"{method}_grad"]
    error = np.linalg.norm(prompt.ctx.grad.cpu().numpy() - gradient) / np.linalg.norm(gradient)
    return abs(loss.item() - expected[f"{method}_loss"]), error


@pytest.mark.parametrize("position", ["end", "middle", "front"])
def test_text_features(real, expected, position):
    text = prompt_of(real, expected, position)().detach()
    np.testing.assert_allclose(text, expected[f"text_features_{position}"], atol=1e-5)


def test_logits(real, features, expected):
    logits = real.logit_scale * features @ prompt_of(real, expected)().detach().T
    np.testing.assert_allclose(logits[:, 0], expected["global_logits"], atol=1e-3, rtol=0)
    np.testing.assert_allclose(logits[:, 1:], expected["local_logits"], atol=1e-3, rtol=0)


def test_scores_through_the_float16_features(real, expected):
    batch, *_ = FeatureSource(real).centre_views(list(map(str, IMAGES)), "")
    cosines = batch.features @ prompt_of(real, expected)().detach().T
    np.testing.assert_allclose(scores.mcm(cosines[:, 0], 1), expected["mcm"], atol=1e-5)
    np.testing.assert_allclose(scores.glmcm(cosines[:, 0], cosines[:, 1:], 1), expected["glmcm"], atol=1e-5)


@pytest.mark.parametrize("method", ["locoop", "sct"])
def test_loss_and_gradient(real, features, expected, method):
    assert max(loss_and_gradient_error(real, features, expected, method)) < 1e-3


@pytest.mark.parametrize(
    ("device", "precision", "tolerance"),
    [
        ("cpu", "float16", 5e-2),
        pytest.param("cuda", "float16", 5e-2, marks=needs_cuda),
        pytest.param("cuda", "float32", 1e-3, marks=needs_cuda),
    ],
)
def test_other_devices_and_precisions(features, expected, device, precision, tolerance):
    backbone = load_backbone("ViT-B/16", device, precision)
    features = encode(backbone) if device == "cuda" else features  # a CPU takes long over float16 photos
    assert max(loss_and_gradient_error(backbone, features, expected, "sct")) < tolerance
