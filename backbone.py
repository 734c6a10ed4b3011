"""Load OpenAI's CLIP from the Hugging Face hub or a file, onto the device and in the precision asked for."""

import hashlib
import os
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from clip.model import build_model

from cli import DEFAULT_BACKBONE, InputError
from foreign_tensors import read_tensors
from image_encoder import ImageEncoder
from text_encoder import TextEncoder

HUB_FILE = "open_clip_model.safetensors"  # OpenAI's weights under OpenAI's names
HUB_REPOSITORIES = {
    "ViT-B/16": "timm/vit_base_patch16_clip_224.openai",
    "ViT-B/32": "timm/vit_base_patch32_clip_224.openai",
    "ViT-L/14": "timm/vit_large_patch14_clip_224.openai",
    "RN50": "timm/resnet50_clip.openai",
}


@dataclass(eq=False)
class Backbone:
    name: str  # a key of HUB_REPOSITORIES, or an absolute path
    digest: str  # of the weights' values, whatever file they came in
    device: torch.device
    dtype: torch.dtype
    logit_scale: float
    image: ImageEncoder
    text: TextEncoder


def weights_file(name: str) -> Path:
    if name not in HUB_REPOSITORIES:
        if not Path(name).is_file():
            raise InputError(f"--backbone {name} is neither a file nor one of {', '.join(HUB_REPOSITORIES)}.")
        return Path(name)
    repository = HUB_REPOSITORIES[name]
    if isinstance(downloaded := huggingface_hub.try_to_load_from_cache(repository, HUB_FILE), str):
        return Path(downloaded)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, HUB_FILE))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        raise InputError(
            f"could not download {name} ({type(error).__name__}). "
            f"Get https://huggingface.co/{repository}/resolve/main/{HUB_FILE} and give the file to --backbone."
        ) from None


def load_clip(path: Path, device: torch.device) -> tuple[Any, str]:
    """A frozen float32 clip.model.CLIP, and the digest of its weights."""
    try:
        state = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else read_tensors(path)
        # On the meta device, build_model only works out the architecture: it skips the random initialisation.
        with torch.device("meta"):
            model = build_model({name: tensor.to("meta") for name, tensor in state.items()}).float()
    except (safetensors.SafetensorError, KeyError, RuntimeError, AssertionError) as error:
        raise InputError(
            f"--backbone {path} is damaged, or does not hold CLIP under OpenAI's names ({str(error)[:80]})."
        ) from None
    digest = hashlib.sha256()
    weights = {}
    for name, placeholder in sorted(model.state_dict().items()):
        tensor = state.get(name, torch.zeros(())).to(placeholder.dtype).contiguous()  # batch counters may be absent
        if tensor.is_floating_point():
            digest.update(zlib.crc32(tensor.numpy().data).to_bytes(4))  # faster than hashing all 600 MB
        # Copy out of the mapped file whatever layers.py does not copy itself, so that the file leaves memory.
        weights[name] = tensor.to(device, copy=not ("resblocks" in name and tensor.ndim == 2))
    model.load_state_dict(weights, assign=True)
    return model.requires_grad_(False), digest.hexdigest()


def pick_device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # torchrun starts one process for each GPU
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise InputError(f"--device {name} is not on this machine, which has {', '.join(available)}.")
    return torch.device(name)


@lru_cache(maxsize=1)  # a preset trains many runs in one process
def load_backbone(name: str | None = None, device_name: str | None = None, precision: str | None = None) -> Backbone:
    name = name or DEFAULT_BACKBONE
    device = pick_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dtype = getattr(torch, precision or ("float16" if device.type == "cuda" else "float32"))
    model, digest = load_clip(weights_file(name), device)
    return Backbone(
        name=name if name in HUB_REPOSITORIES else os.path.abspath(name),
        digest=digest,
        device=device,
        dtype=dtype,
        logit_scale=model.logit_scale.exp().item(),
        image=ImageEncoder(model.visual, dtype),
        text=TextEncoder(model, dtype),
    )
