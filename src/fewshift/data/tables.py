"""Parsing CSV files, workbooks and JSON into rows of text."""

import csv
import json
import os
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from fewshift.data.columns import Columns, normalize_column_name
from fewshift.utils.csv_cells import ENCODING, format_cell, is_utf8, unescape_cell
from fewshift.utils.errors import InputError
from fewshift.utils.limits import MAX_LABEL_FILE_BYTES

_MAX_HEADER_LINE = 50

Key = TypeVar("Key")
JsonObjects = list[tuple[int, dict[str, Any]]]  # each with its line number or position


class Record(NamedTuple):
    line: int  # the first, counted from 1
    cells: list[str]


class Table(NamedTuple):
    """Every record has as many cells as `header`."""

    origin: str  # its name in messages
    header: list[str]
    records: list[Record]

    @classmethod
    def from_records(cls, origin: str, header: list[str], records: Iterable[Record]) -> "Table":
        """Pad short records, and drop the header rows that concatenated files repeat."""
        keys, kept = list(map(normalize_column_name, header)), []
        for line, cells in records:
            if any(cells[len(header) :]):
                raise InputError(
                    f"{origin}, line {line} has more cells than the header. "
                    "Put double quotes around any name that contains the separator."
                )
            if list(map(normalize_column_name, cells[:2])) != keys[:2]:
                kept.append(Record(line, (cells + [""] * len(header))[: len(header)]))
        return cls(origin, header, kept)

    @classmethod
    def from_objects(cls, origin: str, objects: JsonObjects) -> "Table":
        header = list(dict.fromkeys(key for _, fields in objects for key in fields))
        records = [
            Record(line, [format_cell(fields.get(key)) for key in header])
            for line, fields in objects
        ]
        return cls(origin, header, records)

    def get_column(self, index: int) -> list[str]:
        return [record.cells[index] for record in self.records]


class CsvLayout(NamedTuple):
    header_index: int  # among the file's lines
    separator: str


def read_lines(file: str) -> list[str]:
    _require_size_limit(file, os.path.getsize(file))
    try:
        # A file name need not be UTF-8 on Linux. Invalid bytes in other cells are refused later.
        with open(file, encoding=ENCODING, errors="surrogateescape", newline="") as text:
            lines = [line.replace("\0", "") for line in text]  # fixed-width exports pad with NUL
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    if lines and lines[0].startswith(("\udcff\udcfe", "\udcfe\udcff")):  # UTF-16's byte-order mark
        raise make_encoding_error(file)
    return [line.removeprefix("\ufeff") for line in lines]  # concatenated files repeat it


def detect_csv_layout(file: str, lines: list[str], columns: Columns) -> CsvLayout | None:
    """Return None for a text file with no header, unless its extension requires one."""
    candidates = [
        (CsvLayout(index, separator), line.split(separator))
        for index, line in enumerate(lines[:_MAX_HEADER_LINE])
        for separator in ",;\t|"
    ]
    if layout := _select_header(candidates, columns):
        return layout
    if lines and not is_utf8(lines[0].split()[0] if lines[0].strip() else ""):
        raise make_encoding_error(file)
    if file.lower().endswith((".csv", ".tsv")):
        raise _make_header_error(file)
    return None


def parse_csv(file: str, lines: list[str], layout: CsvLayout) -> Table:
    (_, header), *records = _parse_csv_records(file, lines, layout)
    return Table.from_records(file, header, records)


def parse_json(file: str, lines: list[str], one_per_line: bool) -> JsonObjects:
    def parse_document(text: str, origin: str) -> Any:
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin} is not valid JSON: {error}") from error

    if one_per_line:
        texts = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
        objects = [(n, parse_document(text, f"{file}, line {n}")) for n, text in texts]
    else:
        document = parse_document("".join(lines), file)
        objects = list(enumerate(document if isinstance(document, list) else [None], start=1))
    if not all(isinstance(fields, dict) for _, fields in objects):
        raise InputError(f"{file} should hold one JSON object for each image.")
    return objects


def read_workbook(file: str, columns: Columns) -> Table:
    tables = {}
    for name, records in _read_sheets(file).items():
        candidates = list(enumerate(cells for _, cells in records[:_MAX_HEADER_LINE]))
        if (start := _select_header(candidates, columns)) is not None:
            header = records[start].cells
            body = [Record(line, cells[: len(header)]) for line, cells in records[start + 1 :]]
            tables[name] = Table.from_records(file, header, body)
    if len(tables) > 1:
        raise InputError(f"{file} lists images in the sheets {', '.join(tables)}. Keep only one.")
    if not tables:
        raise _make_header_error(file)
    return next(iter(tables.values()))


def make_encoding_error(file: str) -> InputError:
    return InputError(f"{file} is not UTF-8 text. Save it as 'CSV UTF-8'.")


def _make_header_error(file: str) -> InputError:
    return InputError(
        f"{file} has no header row with a column such as path, file_name or image_id. "
        "Add one, or name the column with --path-column."
    )


def _require_size_limit(file: str, size: int) -> None:
    if size > MAX_LABEL_FILE_BYTES:
        raise InputError(
            f"{file} holds {size // 10**6:,} MB; the limit for a list of images is "
            f"{MAX_LABEL_FILE_BYTES // 10**6} MB."
        )


def _select_header(candidates: Sequence[tuple[Key, Sequence[str]]], columns: Columns) -> Key | None:
    """Return the first candidate with the top score, which a title such as 'Image' lacks."""
    best = max(candidates, key=lambda candidate: columns.score_header(candidate[1]), default=None)
    return best[0] if best and columns.score_header(best[1]) else None


def _parse_csv_records(file: str, lines: list[str], layout: CsvLayout) -> Iterator[Record]:
    start = layout.header_index
    trimmed = (re.sub(r'(?<=") +(?=[\r\n]*$)', "", line) for line in lines[start:])
    # Without `strict`, an unclosed quote would silently consume every later row.
    reader = csv.reader(trimmed, delimiter=layout.separator, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for record in reader:
            if any(cells := [unescape_cell(cell.strip()) for cell in record]):
                yield Record(line, cells)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{file}, line {line}: {error}. Check its double quotes.") from error


def _read_sheets(file: str) -> dict[str, list[Record]]:
    import openpyxl

    try:
        with zipfile.ZipFile(file) as archive:
            _require_size_limit(file, sum(part.file_size for part in archive.infolist()))
        sheets = {}
        with open(file, "rb") as data, warnings.catch_warnings(action="ignore"):  # about styles
            for sheet in openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some programs store wrong dimensions
                rows = ([*map(format_cell, row)] for row in sheet.iter_rows(values_only=True))
                numbered = enumerate(rows, start=1)
                sheets[sheet.title] = [Record(n, cells) for n, cells in numbered if any(cells)]
    except InputError:
        raise
    except Exception as error:  # openpyxl raises many exception types for a damaged file
        raise InputError(f"{file} is not a readable workbook: {error}") from error
    return sheets
