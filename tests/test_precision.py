"""8 and 16 bits: near float32, the same with and without the private operators, and only where they are native."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT, SHARED, call, needs_shared, read_json

import train_apt
from apt_ood.clip import precision, products
from apt_ood.clip.backbone import load_backbone
from apt_ood.clip.precision import pick_precision
from apt_ood.clip.products import Int8NormedLinear, Norm
from apt_ood.data import photos
from apt_ood.errors import InputError
from apt_ood.processes import default_device, pick_device
from apt_ood.scoring.predictor import Predictor

needs_int8 = pytest.mark.skipif(not precision.has_int8(), reason="needs a processor with AVX-512 VNNI")


@pytest.mark.parametrize("native", [pytest.param(True, marks=needs_int8), False])
@pytest.mark.parametrize("seed", range(3))
def test_an_8_bit_product_with_outlier_channels(monkeypatch, native, seed):
    monkeypatch.setattr(products, "has_int8", lambda: native)
    torch.manual_seed(seed)
    scales = torch.ones(128).index_fill(0, torch.tensor([3, 70]), 40)
    x, layer_norm = torch.randn(300, 128), Norm(scales, 5 * torch.randn(128))
    weight, bias, normed = torch.randn(64, 128) / scales, torch.randn(64), layer_norm(x)
    statistics = torch.stack([normed.amin(0), normed.amax(0), normed.mean(0)])
    ours, exact = Int8NormedLinear(layer_norm, weight, bias, torch.float32, statistics)(x), normed @ weight.T + bias
    assert 1e-3 < (ours - exact).std() / exact.std(dim=0).mean() < 0.02  # one range for all channels gives over 0.2
    assert (ours - exact).mean(dim=0).abs().max() < 0.005 * exact.std(dim=0).mean()


@needs_shared
def test_the_real_default_keeps_features_and_ignores_the_batch():
    paths = sorted((SHARED / "photos/domains").glob("*/test/*/*"))[::190]
    pixels = torch.from_numpy(
        np.stack([photos.make_view(photos.read(str(path)), b"", photos.CENTRE, 224) for path in paths])
    )
    exact = load_backbone("ViT-B/16", "cpu", "float32").image(pixels, with_regions=False)
    encoder = load_backbone("ViT-B/16", "cpu").image
    fast = encoder(pixels, with_regions=False)
    assert (exact * fast).sum(dim=-1).mean() > 0.998
    torch.testing.assert_close(encoder(pixels[5:6], with_regions=False), fast[5:6], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("AVX2", "torch.float32"),
        ("avx512_core", "torch.float32"),
        pytest.param("AVX512_CORE_VNNI", "torch.float32 int8", marks=needs_int8),
    ],
)
def test_instructions_that_are_missing_are_not_used(monkeypatch, limit, expected):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    assert str(pick_precision(None, None, "ViT-B/16", torch.device("cpu"))) == expected
    assert pick_precision(None, "bfloat16", "ViT-B/16", torch.device("cpu")).name == "float32"


def test_a_threshold_keeps_its_precision(training, second, data, tmp_path):
    call(train_apt, *training, "--second-encoder", second, "--precision", "int8", "--output", tmp_path)
    assert Predictor(tmp_path).source.backbone.precision.name == "int8"
    for name in ("float32", "int8"):
        calibrated = Predictor(tmp_path, precision=name)
        calibrated.calibrate(data / "val", 0.8)
        assert Predictor(tmp_path).predict(data / "near") == calibrated.predict(data / "near")
        assert read_json(tmp_path / "thresholds.json")["scores"]["openset"]["precision"] == name


@pytest.mark.parametrize(("available", "cause"), [(False, "driver is too old"), (True, "as old as the GTX 1080")])
def test_a_gpu_that_torch_cannot_use_is_explained(monkeypatch, capsys, available, cause):
    answers = {"device_count": 1, "is_available": available, "get_device_capability": (6, 1)}
    answers |= {"get_arch_list": ["sm_75", "sm_100", "compute_120"], "get_device_name": "GTX 1080"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    with pytest.raises(InputError, match=f"{cause}.*pip install .*cu126"):
        pick_device("cuda")
    assert default_device.__wrapped__() == "cpu" and cause in capsys.readouterr().err


def test_judging_a_photo_imports_nothing_slow():
    modules = subprocess.check_output(
        [sys.executable, "-c", "import sys, predict; print(*sys.modules)"], cwd=ROOT, text=True
    )
    assert {"torch", "clip", "torchvision", "timm", "sklearn", "scipy", "matplotlib"} & set(modules.split()) == {
        "torch"
    }
