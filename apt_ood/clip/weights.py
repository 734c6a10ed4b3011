"""Find CLIP's weights, and read the tensors of other programs' files without running anything in them.

torch.load(weights_only=True) refuses OpenAI's TorchScript archives and Dassl's checkpoints, which pickle a scheduler.
Here every class or function that a file names becomes an empty shell, apart from the few that rebuild a tensor.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from torch import Tensor

from apt_ood.errors import InputError

HUB_FILE = "open_clip_model.safetensors"  # OpenAI's weights under OpenAI's names
HUB_REPOSITORIES = {
    "ViT-B/16": "timm/vit_base_patch16_clip_224.openai",
    "ViT-B/32": "timm/vit_base_patch32_clip_224.openai",
    "ViT-L/14": "timm/vit_large_patch14_clip_224.openai",
    "RN50": "timm/resnet50_clip.openai",
}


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
