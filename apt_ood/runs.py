"""The run folder: what training writes, and what scoring reads. docs/files.md describes the format."""

import hashlib
import io
import json
import os
import platform
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from apt_ood import files, processes
from apt_ood.errors import InputError, first_few

FORMAT = 1
SETTINGS, PROGRESS, LOG = "run.json", "progress.pt", "log.jsonl"
PROMPT, DETECTOR = "prompt.pt", "detector.pt"  # a finished run has one of them
LIBRARIES = ("torch", "numpy", "pillow")

Stateful = torch.nn.Module | torch.optim.Optimizer


@dataclass
class Run:
    """What prompt.pt holds: all that scoring needs, as tensors and plain values."""

    backbone: str
    backbone_digest: str
    labels: list[str]  # the class folders
    class_names: list[str]
    prompt_state: dict[str, Tensor]
    text_features: Tensor  # Prompt.rows, so that scoring need not run the text encoder
    flags: dict[str, Any]
    train_digests: list[str]
    negative_words: dict[str, Any]  # what negative_words.fit() gives
    rows_per_class: int = 1


def save(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch would report a full disk as an internal error
    torch.save({"format": FORMAT, **contents}, buffer)
    with files.atomic(path, binary=True) as file:
        file.write(buffer.getbuffer())


def load(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not verify the checksums
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
        contents["format"]
    except OSError:
        raise
    except Exception:  # a damaged pickle can raise anything
        raise InputError(f"{path} is damaged, or is not a file of this program. Restore it, or train again.") from None
    check_format(path, contents.pop("format"))
    return contents


def check_format(path: Path, found: object) -> None:
    if found != FORMAT:
        raise InputError(f"{path} has format {found}, and this release reads format {FORMAT}. Upgrade to open it.")


def folder_of(path: Path) -> Path:
    return path.parent if path.name == PROMPT else path


def read_run(path: Path) -> Run:
    folder = folder_of(path)
    if (folder / PROMPT).is_file():
        return Run(**{name: value for name, value in load(folder / PROMPT).items() if name in Run.__annotations__})
    if (folder / SETTINGS).is_file():
        raise InputError(f"{folder} has not finished training. Run its train_apt.py command again to resume it.")
    raise InputError(f"{path} is not a run: it has no {PROMPT}. Give the --output folder of train_apt.py.")


def claim(folder: Path, settings: dict[str, Any], defaults: dict[str, Any], photo_lists: dict[str, list[str]]) -> bool:
    """Start a run in `folder`, or check that the run in it is this one. False if it has already finished.

    `settings` are its "flags" and digests of its inputs. `defaults` has each flag that matters to the result.
    """

    def is_finished() -> bool:
        files.prepare_folder(folder)
        finished = (folder / PROMPT).exists() or (folder / DETECTOR).exists()
        if (folder / SETTINGS).exists():
            stored = files.read_json(folder / SETTINGS)
            check_format(folder / SETTINGS, stored.get("format"))
            if finished or (folder / PROGRESS).exists():
                if changes := differences(stored["settings"], settings, defaults):
                    raise InputError(f"{folder} holds another run ({first_few(changes)}). Choose another --output.")
                return finished
        elif any(not name.startswith(".") for name in os.listdir(folder)):
            raise InputError(f"--output {folder} holds other files. Choose a new or empty folder.")
        versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
        files.write_json(folder / SETTINGS, {"format": FORMAT, "settings": settings, "versions": versions})
        for name, lines in photo_lists.items():
            files.write_lines(folder / name, lines)
        return False

    if finished := processes.on_first(is_finished):
        print(f"{folder} has already finished with these flags.")
    return not finished


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


def plain_flags(flags: dict[str, Any], left_out: Sequence[str]) -> dict[str, Any]:
    """As they come back from run.json."""
    kept = {name: value for name, value in flags.items() if name not in left_out}
    return json.loads(json.dumps(kept, default=os.path.abspath))


def differences(stored: dict[str, Any], wanted: dict[str, Any], defaults: dict[str, Any]) -> list[str]:
    """A flag that came after the stored run counts as its default. A digest that came after it cannot be compared."""
    flags = defaults | stored["flags"]
    changed = [name for name in defaults if flags[name] != wanted["flags"][name]]
    inputs = [name for name in wanted if name != "flags" and stored.get(name, wanted[name]) != wanted[name]]
    changes = [f"--{name.replace('_', '-')} was {flags[name]}" for name in changed]
    return changes or [f"other {name.replace('_', ' ')}" for name in inputs]


def resume(folder: Path, **parts: Stateful) -> list[dict[str, Any]]:
    """Restore what save_progress() stored, in every process, and return the log: empty for a new run."""
    saved = processes.on_first(lambda: (folder / PROGRESS).exists() and load(folder / PROGRESS))
    if not saved:
        return []
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    return saved["log"]


def save_progress(folder: Path, log: list[dict[str, Any]], **parts: Stateful) -> None:
    def write() -> None:
        files.write_lines(folder / LOG, map(json.dumps, log))
        save(folder / PROGRESS, {"log": log} | {name: part.state_dict() for name, part in parts.items()})

    processes.on_first(write)


def finish(path: Path, contents: dict[str, Any]) -> None:
    if processes.is_first():
        save(path, contents)
        path.with_name(PROGRESS).unlink(missing_ok=True)
