"""Devices, and work split over the processes of torchrun. With one process, everything here is the identity."""

import atexit
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import compress
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor
from tqdm import tqdm

from apt_ood import cli
from apt_ood.errors import InputError, warn

T = TypeVar("T")
OLDER_TORCH = "https://download.pytorch.org/whl/cu126"  # for drivers from 525, and cards from Maxwell


def start() -> None:
    if "RANK" in os.environ and "MASTER_ADDR" in os.environ and not distributed.is_initialized():
        distributed.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        atexit.register(distributed.destroy_process_group)
        if not is_first():
            sys.stdout = open(os.devnull, "w")  # noqa: SIM115


def devices() -> list[str]:
    """device_count() also counts GPUs that this torch cannot use."""
    return ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count() * torch.cuda.is_available()))]


def unusable_gpu() -> str | None:
    """Why there is a GPU that this torch cannot use, and the remedy."""
    if torch.cuda.device_count() and not torch.cuda.is_available():
        problem = (
            f"torch {torch.__version__} is built for CUDA {torch.version.cuda}, which the GPU's driver is too old for"
        )
    elif torch.cuda.is_available() and torch.cuda.get_device_capability() < oldest_supported():
        problem = f"torch {torch.__version__} has no code for a card as old as the {torch.cuda.get_device_name()}"
    else:
        return None
    return f"{problem}. Run: pip install --force-reinstall torch torchvision --index-url {OLDER_TORCH}"


def oldest_supported() -> tuple[int, int]:
    numbers = [int(match[1]) for name in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", name))]
    return divmod(min(numbers, default=0), 10)


@cache  # so that a preset warns once
def default_device() -> str:
    if problem := unusable_gpu():
        warn(f"running on the CPU, as {problem}")
    return "cuda" if torch.cuda.is_available() and not problem else "cpu"


def pick_device(name: str | None) -> torch.device:
    if (name := name or default_device()) == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"  # torchrun starts one process for each GPU
    if name != "cpu" and (problem := unusable_gpu()):
        raise InputError(f"--device {name} cannot be used: {problem}")
    if name not in devices():
        raise InputError(f"--device {name} is not on this machine, which has {', '.join(devices())}.")
    if name != "cpu":
        torch.cuda.set_device(name)
    return torch.device(name)


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_first() -> bool:
    return rank() == 0


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A bar in a command's first process, on a terminal only."""
    return tqdm(items, disable=None if cli.in_command and is_first() else True, **options)


def my_share(items: Sequence[T]) -> Sequence[T]:
    """Shares are consecutive, so gathering them restores the order."""
    return items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()]


def gather(value: T) -> list[T]:
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    distributed.all_gather_object(values, value)
    return values


def gather_rows(rows: Tensor, lengths: list[int]) -> Tensor:
    """All processes' rows, given how many each has."""
    if count() == 1 or not any(lengths):
        return rows
    padded = torch.cat([rows, rows.new_zeros(max(lengths) - len(rows), *rows.shape[1:])])
    shares = [torch.empty_like(padded) for _ in lengths]
    distributed.all_gather(shares, padded)
    return torch.cat([share[:length] for share, length in zip(shares, lengths, strict=True)])


def from_first(tensor: Tensor) -> Tensor:
    """The first process's values, in place."""
    if count() > 1:
        distributed.broadcast(tensor, src=0)
    return tensor


def take_first_gradients(module: torch.nn.Module) -> None:
    """Where every process computes the whole gradient: taking the first's keeps their rounding from drifting apart."""
    for parameter in module.parameters():
        if parameter.grad is not None:
            from_first(parameter.grad)


def add_gradients(parameters: Sequence[Tensor]) -> None:
    """Where every process computes a part of the gradient. A parameter that none of them used keeps no gradient."""
    if count() > 1:
        anywhere = map(any, zip(*gather([parameter.grad is not None for parameter in parameters]), strict=True))
        used = list(compress(parameters, anywhere))
        total = torch.cat([(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in used])
        distributed.all_reduce(total)
        for parameter, gradient in zip(used, total.split([each.numel() for each in used]), strict=True):
            parameter.grad = gradient.view(parameter.shape)


def on_first(function: Callable[[], T]) -> T:
    """Call it in the first process, which owns the output folder, and give all of them its result or its error."""
    outcome: Any = None
    if is_first():
        try:
            outcome = function()
        except (InputError, OSError) as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
