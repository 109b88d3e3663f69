"""The on-disk cache: one SQLite file per entry type, and plain files for large entries.

Every entry has a CRC-32 checksum. A corrupt entry is treated as a cache miss.
"""

import hashlib
import json
import os
import shutil
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from fewshift.utils.errors import FewshiftError
from fewshift.utils.files import open_atomically, translate_write_errors
from fewshift.utils.parallel import split_chunks

# Increment whenever the same image and settings would produce different pixels or features.
_VERSION = 2
_WRITE_ERROR_HINT = "set FEWSHIFT_CACHE to another directory"
_MAX_KEYS_PER_QUERY = 500
_LOCK_TIMEOUT_SECONDS = 600  # another process may hold the write lock
_CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


def get_cache_root() -> Path:
    root = os.environ.get("FEWSHIFT_CACHE") or user_cache_path("fewshift", appauthor=False)
    return Path(root).expanduser()


def get_entry_directory() -> Path:
    """Return a subdirectory of the cache root, so that `clear_cache` never deletes user files."""
    return get_cache_root() / "fewshift-entries"


def measure_usage() -> tuple[int, int]:
    """Return the number of per-image entries and the cache's total disk usage in bytes."""
    entry_count = 0
    for file in get_entry_directory().glob("*.sqlite"):
        with suppress(sqlite3.Error), _open_database(file) as database:
            entry_count += database.execute("SELECT count(*) FROM entries").fetchone()[0]
    stats = [path.stat() for path in get_entry_directory().rglob("*")]
    byte_count = sum(max(stat.st_size, 512 * getattr(stat, "st_blocks", 0)) for stat in stats)
    return entry_count, byte_count


def clear_cache() -> None:
    if get_entry_directory().exists():
        with translate_write_errors(get_entry_directory()):
            shutil.rmtree(get_entry_directory())


class CacheTable:
    """A key-value table of per-image entries, specific to `namespace` and `config`."""

    def __init__(self, namespace: str, config: object = None) -> None:
        self._path = _get_entry_path(namespace, config).with_suffix(".sqlite")

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the entries for `keys`, omitting missing and corrupt ones."""
        hits = {}
        if keys and self._path.is_file():
            with suppress(sqlite3.Error), _open_database(self._path) as database:
                for key_chunk in split_chunks(keys, _MAX_KEYS_PER_QUERY):
                    placeholders = ",".join("?" * len(key_chunk))
                    query = f"SELECT * FROM entries WHERE key IN ({placeholders})"
                    for key, value, checksum in database.execute(query, key_chunk):
                        if isinstance(value, bytes) and checksum == _compute_checksum(key, value):
                            hits[key] = value
        return hits

    def put(self, entries: Mapping[str, bytes]) -> None:
        if not entries:
            return
        with translate_write_errors(self._path, _WRITE_ERROR_HINT):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._insert_entries(entries)
            except sqlite3.Error as error:
                if error.sqlite_errorname not in _CORRUPTION_ERRORS:
                    raise FewshiftError(
                        f"Cannot write {self._path}: {error}. "
                        f"Free some disk space, or {_WRITE_ERROR_HINT}."
                    ) from error
                self._path.unlink(missing_ok=True)
                self._insert_entries(entries)

    def _insert_entries(self, entries: Mapping[str, bytes]) -> None:
        with _open_database(self._path) as database:
            # Large pages reduce overhead. Skip fsync, because lost entries are recomputed.
            database.executescript(
                "PRAGMA page_size = 32768; PRAGMA synchronous = OFF;"
                "CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value, checksum)"
            )
            rows = [(key, value, _compute_checksum(key, value)) for key, value in entries.items()]
            database.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", rows)


class CacheFile:
    """One large entry, such as a network's weights."""

    def __init__(self, namespace: str, config: object) -> None:
        self._path = _get_entry_path(namespace, config)

    def get(self) -> bytes | None:
        with suppress(OSError), self._path.open("rb") as file:
            checksum, value = file.read(4), file.read()
            if checksum == _compute_checksum(self._path.name, value).to_bytes(4):
                return value
        return None

    def put(self, value: bytes) -> None:
        with open_atomically(self._path, hint=_WRITE_ERROR_HINT) as file:
            file.writelines([_compute_checksum(self._path.name, value).to_bytes(4), value])


def _get_entry_path(namespace: str, config: object) -> Path:
    digest = hashlib.sha256(json.dumps([_VERSION, config], sort_keys=True).encode()).hexdigest()
    return get_entry_directory() / f"{namespace}-{digest[:24]}"


@contextmanager
def _open_database(file: Path) -> Iterator[sqlite3.Connection]:
    with closing(sqlite3.connect(file, timeout=_LOCK_TIMEOUT_SECONDS)) as database, database:
        yield database


def _compute_checksum(key: str, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key.encode()))
