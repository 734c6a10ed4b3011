import os

import huggingface_hub.constants
import pytest
import torch
from helpers import CLASSES, call, draw_classes, random_clip, save_clip, save_siglip

import train_apt
from apt_ood import processes
from apt_ood.clip.backbone import load_backbone

if "PYTEST_XDIST_WORKER" in os.environ:  # a core for each worker, and for what it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(scope="session", autouse=True)
def word_cache(tmp_path_factory):
    """The word features go to a folder of the tests' own; downloaded weights stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def cpu_by_default():
    """The tolerances are float32's, so only a test that names CUDA runs on it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(processes, "default_device", lambda: "cpu")
        yield


@pytest.fixture(scope="session")
def stock():
    return random_clip()


@pytest.fixture(scope="session")
def weights(stock, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_clip(stock, path)
    return path


@pytest.fixture(scope="session")
def other_weights(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "other.safetensors"
    save_clip(random_clip(seed=1), path)
    return path


@pytest.fixture(scope="session")
def second(tmp_path_factory):
    return save_siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def tiny(weights):
    return load_backbone(str(weights), "cpu")


@pytest.fixture(scope="session")
def model(weights):
    return ["--backbone", weights, "--device", "cpu"]


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    draw_classes(root / "train", CLASSES, 4)
    draw_classes(root / "val", CLASSES, 7)
    draw_classes(root / "aux", ["fern", "kite", "mug"], 3)
    draw_classes(root / "far", ["sand"], 5)
    draw_classes(root / "near", ["fox", "wolf"], 3)
    return root


@pytest.fixture(scope="session")
def training(data, model):
    """Flags of a short APT run, without --output."""
    sizes = ["--epochs", 3, "--batch-size", 5, "--aux-batch-size", 7]
    return ["--train", data / "train", "--aux", data / "aux", *sizes, *model]


@pytest.fixture(scope="session")
def run(training, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    call(train_apt, *training, "--output", folder)
    return folder


@pytest.fixture(scope="session")
def test_sets(data):
    return ["--id", data / "val", "--ood", data / "far", data / "near"]
