"""--backbone hf-hub:, against open_clip itself, with random weights in a hub cache of the test's own."""

import json

import huggingface_hub
import numpy as np
import open_clip
import pytest
import torch
from helpers import call, draw_photo
from PIL import Image
from safetensors.torch import save_file

import train_apt
from apt_ood import Predictor, runs
from apt_ood.clip.backbone import load_backbone
from apt_ood.clip.weights import OPENAI_PIXELS
from apt_ood.data.features import FeatureSource
from apt_ood.errors import InputError

VIT = {"image_size": 32, "layers": 2, "width": 128, "patch_size": 8}
RESNET = {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "patch_size": None}
TEXT = {"context_length": 77, "vocab_size": 49408, "width": 128, "heads": 2, "layers": 2}
HALF = {"mean": [0.5, 0.5, 0.5], "std": [0.5, 0.4, 0.3]}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    def offline(*args, **options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)

    def write(commit="a", pixels=None, file="open_clip_model.safetensors", **changes):
        repository, settings = (
            tmp_path / "hub/models--owner--name",
            {"embed_dim": 64, "vision_cfg": VIT, "text_cfg": TEXT},
        )
        folder = repository / "snapshots" / (commit * 40)
        folder.mkdir(parents=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit * 40)
        config = {"model_cfg": settings | changes, "preprocess_cfg": pixels or {}}
        (folder / "open_clip_config.json").write_text(json.dumps(config))
        if file:
            torch.manual_seed(ord(commit))
            model = open_clip.CLIP(**settings | changes).eval().requires_grad_(False)
            (save_file if file.endswith("safetensors") else torch.save)(model.state_dict(), folder / file)
            return model

    return write


@pytest.mark.parametrize(
    "options",
    [{}, {"quick_gelu": True, "pixels": HALF}, {"vision_cfg": RESNET, "file": "open_clip_pytorch_model.bin"}],
    ids=["gelu", "quickgelu and other pixels", "resnet"],
)
def test_features_equal_open_clips(publish, tmp_path, options):
    theirs, ours = publish(**options), load_backbone("hf-hub:owner/name", "cpu")
    path = draw_photo(tmp_path / "photo.png", size=(90, 70))
    transform = open_clip.image_transform(ours.image.resolution, False, **options.get("pixels", {}))
    expected = theirs.encode_image(transform(Image.open(path))[None], normalize=True)
    np.testing.assert_allclose(FeatureSource(ours).descriptors([str(path)])["clip"], expected, atol=3e-4)
    texts = ["a photo of a cat.", "sea lion"]
    np.testing.assert_allclose(ours.text.encode(texts), theirs.encode_text(open_clip.tokenize(texts), True), atol=1e-5)


def test_a_run_keeps_its_commit(publish, data, tmp_path, capsys):
    flags = ["--train", data / "train", "--backbone=hf-hub:owner/name", "--epochs=1", "--second-encoder=none"]
    publish()
    call(train_apt, *flags, "--output", tmp_path / "run")
    before = Predictor(tmp_path / "run").predict(data / "far")
    publish("b")
    call(train_apt, *flags, "--output", tmp_path / "run")
    assert "already finished" in capsys.readouterr().out
    assert Predictor(tmp_path / "run").predict(data / "far") == before
    assert load_backbone("hf-hub:owner/name").digest != runs.read_run(tmp_path / "run").backbone_digest


def test_a_run_of_0_1_keeps_openais_pixel_statistics(publish):
    publish()
    plain = load_backbone("hf-hub:owner/name")
    config = json.loads(plain.path.with_name("open_clip_config.json").read_text())
    plain.path.with_name("open_clip_config.json").write_text(json.dumps(config | {"preprocess_cfg": HALF}))
    new, stored = load_backbone(str(plain.path)), load_backbone(str(plain.path), digest=plain.digest)
    assert new.key != plain.key == stored.key and new.pixels != OPENAI_PIXELS == stored.pixels


@pytest.mark.parametrize(
    ("name", "reason"),
    [("ViT-H-14", "head_width = 80"), ("convnext_base", "timm_model_name"), ("ViT-B-16-SigLIP", "init_logit_bias")],
)
def test_another_architecture_is_named_before_its_weights_are_needed(publish, name, reason):
    publish(file=None, **open_clip.get_model_config(name))
    with pytest.raises(InputError, match=f"another architecture .*{reason}"):
        load_backbone("hf-hub:owner/name")


@pytest.mark.parametrize("name", ["ViT-B-32", "ViT-B-16-quickgelu", "ViT-L-14", "ViT-L-14-336", "RN50"])
def test_openais_architectures_are_accepted(publish, name):
    publish(file=None, **open_clip.get_model_config(name))
    with pytest.raises(InputError, match="could not download .*open_clip_pytorch_model.bin"):
        load_backbone("hf-hub:owner/name")
