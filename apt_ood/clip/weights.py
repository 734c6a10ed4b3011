"""Find CLIP's weights, and read the tensors of other programs' files without running anything in them.

torch.load(weights_only=True) refuses OpenAI's TorchScript archives and Dassl's checkpoints, which pickle a scheduler.
Here every class or function that a file names becomes an empty shell, apart from the few that rebuild a tensor.
"""

import pickle
import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from apt_ood.errors import InputError

PIXEL_MEAN = (0.48145466, 0.4578275, 0.40821073)
PIXEL_STD = (0.26862954, 0.26130258, 0.27577711)
OPENAI_PIXELS = PIXEL_MEAN, PIXEL_STD
HUB_PREFIX, CONFIG_FILE = "hf-hub:", "open_clip_config.json"
HUB_FILE = "open_clip_model.safetensors"  # OpenAI's weights under OpenAI's names
HUB = {  # name -> repository and pinned revision
    "ViT-B/16": ("timm/vit_base_patch16_clip_224.openai", "977e3dd0ec55ab8da155f2fbeb6b5f54948b6e3d"),
    "ViT-B/32": ("timm/vit_base_patch32_clip_224.openai", "a6f597a30f7b82c51704746581f9a4e41421e878"),
    "ViT-L/14": ("timm/vit_large_patch14_clip_224.openai", "18d0535469bb561bf468d76c1d73aa35156c922b"),
    "RN50": ("timm/resnet50_clip.openai", "ec3d92cf63a5f9d591f0d611b736895966c73076"),
}
DIGESTS = {  # Backbone.digest of those revisions
    "ViT-B/16": "6311e55b77a874a83ce7165b86d60fa873a4c468673f23991a3c926c33dad485",
    "ViT-B/32": "5c8cf89a6e0ac5582b5752af4238de38f723d5f6be4d4a35ce05cab9e8413841",
    "ViT-L/14": "5f7906d39bbac2f46f471cf32c7d3f1b2e23ba2fbede878e154fb5e028e34721",
    "RN50": "c79c78c6bb8a5adf8de948a1501eb8f887602f1fed5be25fb73a81c48dbd12eb",
}

PixelStatistics = tuple[tuple[float, ...], tuple[float, ...]]  # each colour's mean, and its deviation


def stock_clip() -> Any:
    """OpenAI's package. It imports torchvision, which takes longer than judging a photo, so it waits until needed."""
    with warnings.catch_warnings(action="ignore"):  # clip-anytorch imports pkg_resources, which is deprecated
        import clip
    return clip


def hub_file(repository: str, name: str, revision: str) -> Path:
    if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name, revision=revision), str):
        return Path(cached)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:  # the hub's client raises its HTTP library's errors as well as its own
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, name), str):
            return Path(cached)  # a run checks that these are its weights
        url = f"https://huggingface.co/{repository}/resolve/{revision}/{name}"
        raise InputError(f"could not download {url} ({type(error).__name__}). See docs/files.md, Weights.") from None


def is_on_hub(name: str) -> bool:
    return name in HUB or name.startswith(HUB_PREFIX)


def pinned(name: str) -> tuple[str, Path]:
    """hf-hub:OWNER/NAME[@REVISION] -> that name with its commit, and its configuration: the weights can wait."""
    repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
    try:
        config = hub_file(repository, CONFIG_FILE, revision or "main")
    except (InputError, ValueError) as error:  # ValueError: not a repository's name
        raise InputError(f"--backbone {name} must be a hub model in open_clip's format: {error}") from None
    return f"{HUB_PREFIX}{repository}@{config.parent.name}", config


def weights_file(name: str, digest: str | None = None) -> Path:
    """`digest` is a stored run's. Release 0.1 pinned nothing, so its runs may need what it downloaded."""
    if name.startswith(HUB_PREFIX):
        repository, _, revision = name.removeprefix(HUB_PREFIX).partition("@")
        with suppress(InputError):
            return hub_file(repository, HUB_FILE, revision or "main")
        return hub_file(repository, "open_clip_pytorch_model.bin", revision or "main")
    if name in HUB:
        repository, revision = HUB[name]
        return hub_file(repository, HUB_FILE, revision if digest in (None, DIGESTS[name]) else "main")
    if not Path(name).is_file():
        raise InputError(f"--backbone {name} is not a file, {HUB_PREFIX}OWNER/NAME or one of {', '.join(HUB)}.")
    return Path(name)


def stated_activation(path: Path, digest: str) -> str | None:
    """Tensor names do not tell it. Without a configuration, it shows in OpenAI's weights or a TorchScript archive."""
    if digest in DIGESTS.values():
        return "quickgelu"
    if path.suffix != ".safetensors":
        with zipfile.ZipFile(path) as archive:
            if any(b"QuickGELU" in archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl")):
                return "quickgelu"
    return None


class _Shell(dict):
    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.folder = archive, archive.namelist()[0].partition("/")[0]
        super().__init__(archive.open(f"{self.folder}/data.pkl"))

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: storage.as_strided(size, stride, offset)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        return type("Shell", (_Shell,), {})

    def persistent_load(self, storage: Any) -> Tensor:
        _, dtype, key, *_ = storage
        data = bytearray(self.archive.read(f"{self.folder}/data/{key}"))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


def _named_tensors(node: object, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(node, Tensor):
        yield name.removeprefix("."), node
    elif isinstance(node, dict) and id(node) not in seen:
        seen.add(id(node))
        for key, child in node.items():
            yield from _named_tensors(child, f"{name}.{key}", seen)


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file's nested dicts and modules, under its dotted name."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with zipfile.ZipFile(path) as archive:
            return dict(_named_tensors(_TensorUnpickler(archive).load(), "", set()))
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path} is damaged, or neither safetensors nor of torch 1.6 on ({error}). Copy it again."
        ) from None
