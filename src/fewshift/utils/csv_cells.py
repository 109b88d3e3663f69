"""CSV cells that stay text in a spreadsheet, and that round-trip."""

import csv
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

# Without a byte-order mark, Excel decodes UTF-8 as the local code page.
ENCODING = "utf-8-sig"

# A spreadsheet that expects another separator starts a new cell inside a comma-separated one.
_CELL_START = r"(^|[;\t\r\n])"
_FORMULA = r"""(?=['" \t\r]*[=+\-@])"""
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# UTF-8 cannot encode a lone surrogate, and readers strip the whitespace around a cell.
_NEEDS_ESCAPE = re.compile(rf"{_NOT_UTF8.pattern}|^\s|\s\Z")


def escape_cell(text: str) -> str:
    """Prefix `text` so that a spreadsheet does not evaluate it. `unescape_cell` is the inverse."""
    return re.sub(_CELL_START + _FORMULA, r"\1'", text)


def unescape_cell(text: str) -> str:
    return re.sub(f"{_CELL_START}'{_FORMULA}", r"\1", text)


def is_utf8(text: str) -> bool:
    """`surrogateescape` decodes each invalid byte to a lone surrogate."""
    return not _NOT_UTF8.search(text)


def format_cell(value: object) -> str:
    """Convert a value of a workbook, a JSON object or a data frame to its text in a CSV file."""
    if isinstance(value, list) and len(value) <= 1:
        return format_cell(value[0] if value else None)
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        return json.dumps(list(map(str, value)))  # so that it is recognised as several labels
    if isinstance(value, list | dict):
        return json.dumps(value, default=str)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return unescape_cell(str(value).strip())


def encode_path(path: str, relative_to_file: Path | None = None) -> str:
    """Return `path` with invalid bytes and outer whitespace percent-encoded."""
    file = relative_to_file and relative_to_file.absolute()
    if file and os.path.splitdrive(path)[0] == os.path.splitdrive(file)[0]:
        path = os.path.relpath(path, file.parent).replace(os.sep, "/")
    if not _NEEDS_ESCAPE.search(path):
        return path
    return _NEEDS_ESCAPE.sub(lambda match: quote(os.fsencode(match[0])), path.replace("%", "%25"))


def decode_path(cell: str) -> str:
    """The inverse of `encode_path`, for an absolute path."""
    return cell if os.path.exists(cell) else unquote(cell, errors="surrogateescape")


def write_row(file: IO[str], cells: Iterable[str], separator: str = ",") -> None:
    write_escaped_row(file, [escape_cell(cell) for cell in cells], separator)


def write_escaped_row(file: IO[str], escaped: Sequence[str], separator: str) -> None:
    has_other_separator = any(re.search(r"[;\t\r]", cell) for cell in escaped)
    quoting = csv.QUOTE_ALL if has_other_separator else csv.QUOTE_MINIMAL
    writer = csv.writer(file, delimiter=separator, lineterminator="\n", quoting=quoting)  # type: ignore[arg-type]
    writer.writerow(escaped)
