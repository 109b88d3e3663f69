"""The content digest that identifies an image, and lookup of files by digest."""

import hashlib
import re
from collections.abc import Callable, Iterable
from functools import cached_property

from fewshift.data.decoding import DecodeError, read_file
from fewshift.utils.parallel import map_in_threads

DIGEST_BYTES = 16
# The prefix keeps a spreadsheet from parsing a digest as a number.
_CELL = re.compile(rf"sha256-([0-9a-f]{{{2 * DIGEST_BYTES}}})")


def hash_content(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[: 2 * DIGEST_BYTES]


def hash_image_file(path: str) -> str:
    """Return the file's digest, or an empty string if it cannot be read."""
    try:
        return hash_content(read_file(path))
    except DecodeError:
        return ""


def format_digest_cell(digest: str) -> str:
    return digest and f"sha256-{digest}"


def parse_digest_cell(cell: str) -> str:
    """Return an empty string for any other content, such as another tool's checksum."""
    match = _CELL.fullmatch(cell.lower())
    return match[1] if match else ""


class ImageIndex:
    """A set of image files. They are listed and hashed only when a lookup needs it."""

    def __init__(self, list_paths: Callable[[], Iterable[str]]) -> None:
        self._list_paths = list_paths

    def find_digest(self, digest: str) -> str | None:
        return self._path_by_digest.get(digest)

    def find_content(self, path: str) -> str | None:
        """Return the indexed path that is `path`, or that has the same content."""
        return path if path in self._paths else self.find_digest(hash_image_file(path))

    @cached_property
    def _paths(self) -> dict[str, None]:
        return dict.fromkeys(self._list_paths())

    @cached_property
    def _path_by_digest(self) -> dict[str, str]:
        paths = list(reversed(self._paths))  # so that the first of identical files is kept
        digests = map_in_threads(hash_image_file, paths)
        return {digest: path for digest, path in zip(digests, paths, strict=True) if digest}
