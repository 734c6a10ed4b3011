"""The run folder: what training writes, and what scoring reads. docs/files.md describes the format."""

import ast
import hashlib
import io
import json
import os
import platform
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import Tensor

from apt_ood import files, processes
from apt_ood.errors import InputError, first_few

FORMAT = 2  # of run.json and the .pt files. Format 1 lacks the entries that have a default here.
SETTINGS, PROGRESS, LOG = "run.json", "progress.pt", "log.jsonl"
LOCK = ".lock"
ONLY_RECORDED = ("flags", "code", "precision", "backbone")  # of the settings; the flags are compared one by one
SHORT = 8  # digits of a digest that people read
PROMPT, DETECTOR = "prompt.pt", "detector.pt"  # a finished run has one of them
CROPS = "crops.json"  # marks a detector of boxes' crops, whose runs lie in folders beside it
LIBRARIES = ("torch", "numpy", "pillow")

Stateful = torch.nn.Module | torch.optim.Optimizer


class AnotherRun(InputError):
    pass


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
    negative_words: dict[str, Any] = field(default_factory=dict)  # what negative_words.fit() gives
    open_set: dict[str, Any] = field(default_factory=dict)  # score -> OpenSet.state(), the default first
    second_encoder: str = "none"
    second_digest: str | None = None
    train_paths: list[str] = field(default_factory=list)
    train_labels: Tensor = field(default_factory=lambda: torch.empty(0))
    train_embeddings: dict[str, Tensor] = field(default_factory=dict)  # by encoder, float16: for the nearest photo
    left_out: dict[str, Tensor] = field(default_factory=dict)  # open_set.LeftOut of the default score
    rows_per_class: int = 1
    prompt_kind: str = "Prompt"  # a class of scoring/prompt.py
    patch_map: Tensor | None = None  # GalLoP's
    activation: str = "quickgelu"
    precision: str = "float16"  # which gives what 0.1 chose: that on CUDA, and float32 on a CPU
    origin: dict[str, Any] = field(default_factory=dict)  # short digests of the code and of the folders trained on


def save(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # torch would report a full disk as an internal error
    torch.save({"format": FORMAT, **contents}, buffer)
    with files.atomic(path, binary=True, in_run=True) as file:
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
    if found not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {found}, and this release reads up to {FORMAT}. Upgrade to open it.")


def read_record(path: Path) -> dict[str, Any]:
    record = files.read_json(path)
    if not (isinstance(record, dict) and "format" in record):
        raise InputError(f"{path} is not a file of this program. Move it, or choose another folder.")
    check_format(path, record["format"])
    return record


def folder_of(path: Path) -> Path:
    return path.parent if path.name == PROMPT else path


def read_run(path: Path) -> Run:
    folder = folder_of(path)
    if (folder / PROMPT).is_file():
        return Run(**{name: value for name, value in load(folder / PROMPT).items() if name in Run.__annotations__})
    if (folder / SETTINGS).is_file():
        raise InputError(f"{folder} has not finished training. Run its train_apt.py command again to resume it.")
    raise InputError(f"{path} is not a run: it has no {PROMPT}. Give the --output folder of train_apt.py.")


def started_settings(folder: Path) -> dict[str, Any] | None:
    """Those of the run in `folder`, if it has got as far as a checkpoint."""
    if not (folder / SETTINGS).exists():
        if folder.exists() and any(not name.startswith(".") for name in os.listdir(folder)):
            raise InputError(f"--output {folder} holds other files. Choose a new or empty folder.")
        return None
    settings = read_record(folder / SETTINGS)["settings"]
    return settings if any((folder / name).exists() for name in (PROGRESS, PROMPT, DETECTOR)) else None


def backbone_of(folder: Path, backbone: str | None, activation: str | None) -> dict[str, Any]:
    """Arguments of load_backbone() with which a started run finds its own weights again."""
    if not (settings := processes.on_first(lambda: started_settings(folder))):
        return {"activation": activation}
    own = {"digest": settings["backbone_weights"], "stored_precision": settings.get("precision", Run.precision)}
    if settings.get("backbone", "").startswith(f"{backbone}@"):  # a hub model, at the commit that it had then
        own["backbone"] = settings["backbone"]
    return own | {"activation": activation or settings.get("activation", Run.activation)}


@contextmanager
def claim(
    folder: Path, settings: dict[str, Any], defaults: dict[str, Any], lists: dict[str, list[str]]
) -> Iterator[bool]:
    """Hold `folder` for this run, which may be new or stopped. Gives False if it has already finished.

    `settings` are its "flags" and digests of its inputs. `defaults` has each flag that matters to the result.
    """

    def is_finished() -> bool:
        if (stored := started_settings(folder)) and (changes := differences(stored, settings, defaults)):
            raise AnotherRun(f"{folder} holds another run ({first_few(changes)}). Choose another --output.")
        return (folder / PROMPT).exists() or (folder / DETECTOR).exists()

    def start() -> bool:
        if is_finished():
            return False
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(folder / LOCK, timeout=0))
        except filelock.Timeout:
            raise InputError(f"another training is writing to {folder}. Wait, or choose another --output.") from None
        if not started_settings(folder):
            versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
            files.write_json(folder / SETTINGS, {"format": FORMAT, "settings": settings, "versions": versions}, True)
            for name, lines in lists.items():
                files.write_lines(folder / name, lines, in_run=True)
        return not is_finished()  # the other training may have ended just before the lock was free

    with ExitStack() as stack:
        if not (is_open := processes.on_first(start)):
            print(f"{folder} has already finished with these flags.")
        yield is_open
        if is_open and processes.is_first():
            (folder / LOCK).unlink(missing_ok=True)  # safe now: whoever comes next finds the run finished


@cache
def code_digest(*sources: Path | str) -> str:
    """Of the code that trains: scripts by path, and the package's by pattern. Comments and flags do not count."""
    package = Path(__file__).parent
    paths = chain(*([each] if isinstance(each, Path) else sorted(package.glob(each)) for each in sources))
    statements = (node for path in paths for node in ast.parse(path.read_bytes()).body)
    return digest([ast.unparse(node) for node in statements if getattr(node, "name", "") != "new_parser"])[:SHORT]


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
    inputs = [name for name in wanted if name not in ONLY_RECORDED and stored.get(name, wanted[name]) != wanted[name]]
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
        files.write_lines(folder / LOG, map(json.dumps, log), in_run=True)
        save(folder / PROGRESS, {"log": log} | {name: part.state_dict() for name, part in parts.items()})

    processes.on_first(write)


def read_log(folder: Path) -> list[dict[str, Any]]:
    """For plots, so a log that is gone or damaged counts as empty."""
    try:
        return [json.loads(line) for line in (folder / LOG).read_bytes().splitlines()]
    except (OSError, ValueError):
        return []


def finish(path: Path, contents: dict[str, Any]) -> None:
    if processes.is_first():
        save(path, contents)
        path.with_name(PROGRESS).unlink(missing_ok=True)
        files.remove_leftovers(path.parent, PROGRESS)
