"""Image features on disk, keyed on the weights, the precision, the photo's content and the view.

It is one SQLite file: transactions make it safe against kills and other runs, and its page limit is the size cap.
A cache is never needed, so when it cannot be read or written the run goes on without it.
"""

import math
import os
import sqlite3
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from apt_ood.errors import warn

VERSION = 2  # of the table, and of what a view and its features are
PAGE_BYTES = 16384


class FeatureCache:
    def __init__(self, folder: Path, max_gb: float) -> None:
        with suppress(OSError):  # reported when the first entry is looked for
            folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"features-v{VERSION}.sqlite"
        self.max_pages = max(3, int(max_gb * 1e9 / PAGE_BYTES))
        self.lock = threading.RLock()
        self.connection: sqlite3.Connection | None = None
        self.readable = self.writable = True
        self.rebuilt = False

    def _connect(self) -> sqlite3.Connection:
        if self.connection is None:
            self.connection = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
            self.connection.executescript(
                f"""PRAGMA page_size = {PAGE_BYTES};
                PRAGMA synchronous = OFF;
                PRAGMA max_page_count = {self.max_pages};
                CREATE TABLE IF NOT EXISTS features (key TEXT PRIMARY KEY, checksum INTEGER, data BLOB);"""
            )
        return self.connection

    @contextmanager
    def _guarded(self, writing: bool) -> Iterator[None]:
        with self.lock:
            try:
                yield
            except (sqlite3.DatabaseError, ValueError) as error:  # ValueError: its message quotes a garbled schema
                code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
                if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR) and not self.rebuilt:
                    warn(f"the cache {self.path} is damaged, and is being rebuilt.")
                    self.close()
                    self.path.unlink(missing_ok=True)
                    self.rebuilt = True
                    return
                if self.writable:
                    warn(f"the cache {self.path} takes nothing new ({error}). See --cache and --cache-gb.")
                self.writable, self.readable = False, self.readable and writing

    def get(self, key: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """float16, or None if the entry is absent, damaged or too short: a global feature without its regions."""
        entry = None
        with self._guarded(writing=False):
            if self.readable:
                query = "SELECT checksum, CAST(data AS BLOB) FROM features WHERE key = ?"
                entry = self._connect().execute(query, (key,)).fetchone()
        if entry is None or entry[0] != checksum(key, entry[1] or b""):
            return None
        values, size = np.frombuffer(entry[1], dtype=np.float16), math.prod(shape)
        return (values if -1 in shape else values[:size]).reshape(shape) if len(values) >= size else None

    def put(self, arrays: dict[str, np.ndarray]) -> None:
        finite = {key: values.tobytes() for key, values in arrays.items() if np.isfinite(values).all()}
        entries = [(key, checksum(key, data), data) for key, data in finite.items()]
        with self._guarded(writing=True):
            if self.writable:
                with self._connect() as transaction:
                    transaction.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", entries)

    def close(self) -> None:
        with self.lock:
            if self.connection is not None:
                self.connection.close()
            self.connection = None


def checksum(key: str, data: bytes) -> int:
    return zlib.crc32(data, zlib.crc32(key.encode()))


def user_cache() -> FeatureCache:
    """For what follows from the weights alone, and holds nothing of the user's."""
    return FeatureCache(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "apt-ood", max_gb=1)
