"""Tiny models, drawn photos and shortcuts for the tests."""

import csv
import json
import math
import os
import shlex
import subprocess
import sys
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from clip.model import CLIP, convert_weights
from PIL import Image
from safetensors.torch import save_file
from timm.models.vision_transformer import VisionTransformer

from apt_ood import runs
from apt_ood.clip.weights import HUB_FILE

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
CLASSES = ["cat", "dog", "sea_lion"]
SMALL_DETECTOR = shlex.split(
    """--trunk resnet10t --trunk-weights none --size 64 --fpn-width 8 --head-width 16 --proposals 16 --rois 16
    --lr 0.001 --batch-size 3 --steps 12 --detector-steps 2 --prompt-steps 3 --queue 2 --prompt-queue 3
    --save-every 1"""
)

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference data in ../shared")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def random_clip(seed=0, resnet=False):
    """Stock CLIP, small, with biases and norms that are not at their neutral values."""
    torch.manual_seed(seed)
    vision = (64, (1, 1, 1, 1), 8, None) if resnet else (32, 2, 128, 8)
    model = CLIP(64, *vision, 77, 49408, 128, 2, 2)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor += 0.1 * torch.rand_like(tensor) if "running_var" in name else 0.05 * torch.randn_like(tensor)
        model.logit_scale.fill_(math.log(100))
    convert_weights(model)
    return model.float().eval().requires_grad_(False)


def save_clip(model, path, quick_gelu=True):
    save_file(model.state_dict(), path)
    path.with_name("open_clip_config.json").write_text(json.dumps({"model_cfg": {"quick_gelu": quick_gelu}}))
    return path


def random_siglip():
    """timm's image tower, and a text tower on torch's own layers."""
    torch.manual_seed(0)
    activation = partial(torch.nn.GELU, "tanh")
    options = {"class_token": False, "global_pool": "map", "num_classes": 0, "act_layer": activation}
    image = VisionTransformer(32, 8, embed_dim=64, depth=4, num_heads=1, **options)
    image.attn_pool.mlp.act = activation()
    text = torch.nn.TransformerEncoderLayer(64, 1, 256, 0, F.gelu, 1e-6, batch_first=True, norm_first=True)
    text.activation, text.activation_relu_or_gelu = activation(), 0
    for tensor in (*image.parameters(), *text.parameters()):
        tensor.data += 0.1 * torch.randn_like(tensor)
    return image.eval().requires_grad_(False), text.eval().requires_grad_(False)


def save_siglip(folder):
    """In open_clip's format, with a tokenizer of whole words."""
    image, text = random_siglip()
    state = {f"visual.trunk.{name}": tensor for name, tensor in image.state_dict().items()}
    for name, tensor in text.state_dict().items():
        for own, theirs in {"self_attn": "attn", "linear1": "mlp.c_fc", "linear2": "mlp.c_proj", "norm": "ln_"}.items():
            name = name.replace(own, theirs)
        state[f"text.transformer.resblocks.0.{name}"] = tensor
    words = ["<pad>", "<unk>", "a", "photo", "of", "cat", "dog", "sea", "lion"]
    shapes = {"token_embedding.weight": (len(words), 64), "positional_embedding": (8, 64), "ln_final.weight": (64,)}
    shapes |= {"ln_final.bias": (64,), "text_projection.weight": (64, 64), "text_projection.bias": (64,)}
    save_file(state | {f"text.{name}": torch.randn(shape) for name, shape in shapes.items()}, folder / HUB_FILE)
    model = {"type": "WordLevel", "vocab": {word: index for index, word in enumerate(words)}, "unk_token": "<unk>"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def draw_photo(path, kind="", size=(40, 40)):
    """A colour that depends on `kind`, under a texture that depends on the file's last names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    colour = np.random.default_rng(zlib.crc32(kind.encode())).uniform(70, 185, 3)
    tile = np.random.default_rng(zlib.crc32(os.fsencode("/".join(path.parts[-3:])))).uniform(-120, 120, (5, 5, 3))
    texture = np.tile(tile.repeat(2, axis=0).repeat(2, axis=1), (20, 20, 1))[: size[1], : size[0]]
    Image.fromarray((colour + texture).clip(0, 255).astype(np.uint8)).save(path, "PNG")
    return path


def draw_classes(folder, labels, count, suffix=".png"):
    for label in labels:
        for index in range(count):
            draw_photo(folder / label / f"{label}_{index}{suffix}", label)
    return folder


def call(script, *flags):
    """A script's main() in this process."""
    return script.main([str(flag) for flag in flags])


def command(script, *flags):
    return [sys.executable, str(ROOT / script), *map(str, flags)]


def launch(script, *flags, **options):
    """A script as users run it."""
    return subprocess.run(command(script, *flags), capture_output=True, text=True, timeout=300, **options)


def context_of(run):
    return runs.read_run(run).prompt_state["ctx"]


def read_csv(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(path.read_text())


def read_log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def torchrun(script, *flags):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    arguments = [*launcher, "--local-addr=127.0.0.1", "--", ROOT / script, *flags]
    subprocess.run(list(map(str, arguments)), env=environment, check=True, timeout=300)
