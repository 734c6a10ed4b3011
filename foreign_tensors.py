"""Read the tensors of other programs' torch files without running anything in them.

torch.load(weights_only=True) refuses OpenAI's TorchScript archives and Dassl's checkpoints, which pickle a scheduler.
Here every class or function that a file names becomes an empty shell, apart from the few that rebuild a tensor.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cli import InputError

STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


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
        if module == "torch" and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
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
        with zipfile.ZipFile(path) as archive:
            return dict(_named_tensors(_TensorUnpickler(archive).load(), "", set()))
    except OSError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is damaged, or not a file of torch 1.6 or later ({error}). Copy it again.") from None
