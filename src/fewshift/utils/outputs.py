"""Detecting whether a file that fewshift wrote has been edited since."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from fewshift.utils.cache import get_cache_root


def record_output(path: Path) -> None:
    """Store the digest of `path`. If that fails, the file will count as edited."""
    with suppress(OSError):
        (digest_path := _get_digest_path(path)).parent.mkdir(parents=True, exist_ok=True)
        digest_path.write_text(hash_file(path))


def is_unchanged_output(path: Path) -> bool:
    with suppress(OSError):
        return _get_digest_path(path).read_text() == hash_file(path)
    return False


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _get_digest_path(path: Path) -> Path:
    name = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:32]
    return get_cache_root() / "fewshift-outputs" / name
