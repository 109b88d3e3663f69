"""Identify the published split lists (Saito et al., 2019) by content hash."""

import hashlib
from functools import cache
from importlib.resources import files
from pathlib import Path


def is_published(file: Path) -> bool:
    return f"{_compute_digest(file)} {file.name}" in _load_published_digests()


def _compute_digest(file: Path) -> str:
    """Hash a split list, ignoring line endings, whitespace, empty lines and line order."""
    rows = filter(None, (line.split() for line in file.read_text("utf-8-sig").splitlines()))
    return hashlib.sha256("\n".join(sorted(map(" ".join, rows))).encode()).hexdigest()[:12]


@cache
def _load_published_digests() -> set[str]:
    return set(files(__package__).joinpath("lists.txt").read_text("utf-8").splitlines())
