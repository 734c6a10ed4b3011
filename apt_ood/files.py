"""Writing files: whole or not at all, never over a user's or into an input, and with users' text kept as text."""

import csv
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from apt_ood.errors import InputError

LEDGER = ".apt-ood-outputs"  # in each output folder: a line of digest and name for every file written there
# Release 0.1 kept no ledger. Its tables and plots are known by how they begin.
EARLY_SPLIT, EARLY_RECORD = b"# Results\n\n- Photos\\: train ", b'{\n "format": 1,\n "inputs": "'
EARLY_TABLES = (
    *(b"path,prediction,score,known,error\r\n", b"path,class,reason,detail\r\n", b"run,set,path,left,top,right,"),
    *(b"run,set,path,label,prediction,mcm,glmcm", b"method,score,source,runs,ood,fpr95,", b'[\n {\n  "run": "'),
    *(b"# Results\n\n| Method | Score | Runs |", b"% FPR95 / AUROC in percent", EARLY_RECORD),
)
EARLY_PLOT = re.compile(rb"(histograms|roc|sweep|fig[26]|\d+-.*)\.png .*Matplotlib.*pHYs\0\0\x10\xeb", re.DOTALL)


def _sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_ours(path: Path) -> bool:
    """Whether we wrote this file, and nobody has changed it since."""
    if not path.is_file():
        return False
    ledger, ending = path.with_name(LEDGER), f" {json.dumps(path.name)}"
    lines = ledger.read_text(errors="replace").splitlines() if ledger.exists() else []
    if entries := [line for line in lines if line.endswith(ending)]:
        return _sha256(path) + ending in entries
    # A list of 0.1 is known by what was written beside it.
    if path.name in ("train.txt", "calibration.txt", "test.txt", "names.txt") and is_early(
        path.with_name("report.md"), EARLY_SPLIT
    ):
        return True
    if path.suffix.lower() == ".txt":
        record = path.with_suffix(".inputs.json")
        return is_early(record, EARLY_RECORD) and json.dumps(record.name) not in "".join(lines)
    return is_early(path, *EARLY_TABLES)


def is_early(path: Path, *beginnings: bytes) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        start = file.read(200)
    return start.startswith(beginnings) or bool(EARLY_PLOT.match(os.fsencode(path.name) + b" " + start))


def check_replaceable(path: Path) -> None:
    if os.path.lexists(path) and not is_ours(path):
        raise InputError(f"{path} is not as this program wrote it, so it stays. Move it, or choose another output.")


def keep_apart(outputs: Iterable[Path | None], inputs: Iterable[str | Path | None]) -> None:
    """No output may be an input or lie in one, where it would count as a photo next time."""
    sources = [Path(source) for source in inputs if source]
    sources += [child for folder in sources if folder.is_dir() for child in folder.iterdir() if child.is_symlink()]
    real_sources = {source.resolve(): source for source in sources}
    for output in filter(None, outputs):
        for place in real_sources.keys() & {output.resolve(), *output.resolve().parents}:
            raise InputError(f"{output} would be written into the input {real_sources[place]}. Choose a place outside.")


def prepare(outputs: Sequence[Path], inputs: Iterable[str | Path | None] = (), cache: Path | None = None) -> None:
    """Find now, rather than after the work, whatever would stop these files from being written."""
    keep_apart([*outputs, cache], inputs)
    for path in outputs:
        check_replaceable(path)
    for folder in {path.parent for path in outputs}:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise InputError(f"{folder} is read-only. Choose another --output.")


def remove_leftovers(folder: Path, name: str) -> None:
    """The temporary files of a process that was killed while it wrote `name`."""
    for path in folder.glob(f".{glob.escape(name)}.*.tmp"):
        if (process := path.suffixes[-2][1:]).isdigit() and not Path("/proc", process).exists():
            path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path, binary: bool = False, in_run: bool = False) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is complete, so a kill or a full disk loses nothing.

    A run's own files need no ledger: runs.claim() takes only a folder that is empty or is that run.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(path.parent, path.name)
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    text: dict[str, Any] = {"encoding": "utf-8", "errors": "surrogateescape", "newline": ""}
    try:
        with open(temporary, "wb") if binary else open(temporary, "w", **text) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not in_run:
            digest = _sha256(temporary)
            if path.is_file() and _sha256(path) == digest and not is_ours(path):
                return
            check_replaceable(path)
            with open(path.with_name(LEDGER), "a") as ledger:
                ledger.write(f"{digest} {json.dumps(path.name)}\n")
        os.replace(temporary, path)
    except OSError as error:
        raise InputError(f"could not write {path} ({error.strerror}). Put that right and run again.") from None
    finally:
        temporary.unlink(missing_ok=True)


def write_bytes(path: Path, data: bytes) -> None:
    if not (path.is_file() and path.read_bytes() == data):
        with atomic(path, binary=True) as file:
            file.write(data)


def write_lines(path: Path, lines: Iterable[str], in_run: bool = False) -> None:
    with atomic(path, in_run=in_run) as file:
        file.writelines(f"{line}\n" for line in lines)


def write_json(path: Path, value: object, in_run: bool = False) -> None:
    write_lines(path, [json.dumps(value, indent=1)], in_run)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or delete it and make it again.") from None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with atomic(path) as file:
        writer = csv.writer(file)
        writer.writerow(map(as_text_cell, header))
        writer.writerows(map(as_text_cell, row) for row in rows)


def as_text_cell(cell: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
