"""The benchmark must compare equal work. Nothing here asserts a time."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import call, random_clip, save_clip
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from apt_ood.clip import products
from apt_ood.clip.backbone import build_backbone
from apt_ood.clip.precision import Precision
from apt_ood.data.features import FeatureSource
from apt_ood.errors import InputError
from prompt_learner import PromptLearner
from tools import baselines, benchmark, workloads


@pytest.mark.parametrize("resnet", [False, True])
def test_the_baseline_computes_what_we_do(tmp_path, resnet):
    save_clip(random_clip(resnet=resnet), tmp_path / "clip.safetensors")
    args = benchmark.parse_args([f"--backbone={tmp_path / 'clip.safetensors'}", "--device=cpu"])
    backbone, stock, paths = workloads.ours(args), baselines.StockModel(args, 5), workloads.photo_files(tmp_path, 3)
    prompt = PromptLearner(backbone.text, workloads.class_names(5))
    prompt.load_state_dict({"ctx": stock.context})
    torch.testing.assert_close(prompt(), stock.text(), atol=1e-5, rtol=0)
    (batch,) = FeatureSource(backbone).centre_views(paths, "")
    torch.testing.assert_close(batch.features, stock.features(stock.load(paths, False)), atol=1e-3, rtol=0)


def test_the_operation_count_is_torchs(weights, monkeypatch):
    monkeypatch.setattr(products, "uses_onednn", lambda weight: False)  # torch does not count oneDNN's operator
    backbone = build_backbone.__wrapped__("", weights, torch.device("cpu"), Precision(torch.float32), None)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        backbone.image(torch.zeros(1, 32, 32, 3, dtype=torch.uint8))
    assert 0.93 < workloads.image_flops(backbone) / counter.get_total_flops() <= 1


def test_every_row_is_measured(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))  # saves the imports
    monkeypatch.setattr(workloads, "REGION_WIDTH", 8)
    monkeypatch.setattr(workloads, "MATRIX_SHAPES", [(8, 8, 8)])
    monkeypatch.setattr(benchmark, "RUNTIMES", {"onnxruntime": "ONNX Runtime"})
    monkeypatch.setattr(baselines, "save_random_clip", lambda path: save_file(random_clip().state_dict(), path))
    call(
        benchmark,
        "--random-weights",
        "--device=cpu",
        "--classes",
        3,
        6,
        "--baseline-classes",
        3,
        "--photos",
        4,
        "--repeats",
        1,
    )
    rows = capsys.readouterr().out.splitlines()[3:]
    assert len(rows) == 13 and [row.endswith("x") for row in rows].count(True) == 6


def test_a_device_that_disagrees_with_the_cpu_is_found(model, monkeypatch):
    monkeypatch.setattr(benchmark, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(products, "MARGIN", 0.05)  # which clips nearly everything
    with pytest.raises(InputError, match="a cosine is below"):
        call(benchmark, *model, "--precision", "int8")
    build_backbone.cache_clear()
