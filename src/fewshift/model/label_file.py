"""`labels.csv` in a run's directory, to which the app saves each answer."""

import csv
import io
import os
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fewshift.data.digests import format_digest_cell, hash_image_file
from fewshift.data.findings import Finding
from fewshift.data.label_files import Entry, to_listing
from fewshift.data.listing import Lister, to_absolute_path
from fewshift.data.names import LabelSpace, casefold_name
from fewshift.data.rows import NOTE_MARKERS, NOTE_SEPARATOR, Listing, Row
from fewshift.data.tables import CsvLayout, Table, detect_csv_layout, parse_csv, read_lines
from fewshift.model.fitted_labels import FittedLabels
from fewshift.model.record import RunRecord
from fewshift.utils.csv_cells import ENCODING, encode_path, escape_cell, write_escaped_row
from fewshift.utils.errors import InputError, format_count
from fewshift.utils.files import open_atomically

LABELS_FILE = "labels.csv"
_COLUMNS = ("path", "label", "picked", "note", "digest")


class _Line(NamedTuple):
    """One record, and the blank lines that follow it."""

    text: str
    trailer: str = ""


class LabelFile:
    """A save changes only the cells of the answered image. All other text stays as it is."""

    def __init__(self, directory: Path, lister: Lister) -> None:
        self.path = directory / LABELS_FILE
        if self.path.is_symlink() or (self.path.exists() and not self.path.is_file()):
            raise InputError(f"{self.path} is not a plain file. Move it.")
        self._stamp, file = self._read_stamp(), to_absolute_path(self.path)
        lines = read_lines(file) if self._stamp else []
        lines = lines if "".join(lines).strip() else [",".join(_COLUMNS)]
        lines[-1] += "" if lines[-1].endswith(("\n", "\r")) else "\n"
        self._layout = detect_csv_layout(file, lines, lister.columns) or CsvLayout(0, ",")
        table = parse_csv(file, lines, self._layout)
        self._table = table._replace(origin=str(self.path))
        self.entries = [
            entry if entry.row.digest or entry.error else _add_digest(entry)
            for entry in lister.reader.resolve_entries(table, os.path.dirname(file), labeled=True)
        ]
        self._header = [*table.header]
        self._header += [
            name for name in _COLUMNS if not lister.columns.list_matches(name, table.header)
        ]
        self._indices = {n: lister.columns.list_matches(n, self._header)[0] for n in _COLUMNS}
        self._preamble, self._original = self._split_lines(lines, table)
        self._lines = dict(self._original)  # by line number, or by digest for an appended row
        self._answered_lines = {entry.line for entry in self.entries if entry.row.answered}
        self._line_numbers = defaultdict(list)
        for entry in self.entries:
            self._line_numbers[entry.row.digest].append(entry.line)

    def to_listing(self) -> Listing:
        """Return the rows as they were when the file was opened. A missing image is not fatal."""
        return to_listing(self._table, self.entries, strict=False)

    def save(self, changes: Mapping[str, Row | None]) -> None:
        """Write an answer for each digest, atomically. None restores the image's original rows."""
        if self._read_stamp() != self._stamp:
            raise InputError(
                f"Another program has changed {self.path}, so nothing more is written to it. "
                "Start `fewshift label` again, and it will read those changes."
            )
        lines = dict(self._lines)
        for digest, row in changes.items():
            for number in self._line_numbers[digest]:
                lines[number] = self._original[number]
            if row:
                lines |= self._format_answer(digest, row)
            else:
                lines.pop(digest, None)
        with open_atomically(
            self.path, "w", "try again", newline="", encoding=ENCODING, errors="surrogateescape"
        ) as file:
            file.write(self._preamble + "".join(n.text + n.trailer for n in lines.values()))
        self._lines, self._stamp = lines, self._read_stamp()

    def _split_lines(self, lines: list[str], table: Table) -> tuple[str, dict[int | str, _Line]]:
        """Return the text up to the first record, and each record by its line number."""
        starts = [*(record.line - 1 for record in table.records), len(lines)]
        preamble = lines[: starts[0]]
        if self._header != table.header:
            preamble[self._layout.header_index] = self._format_cells(
                [*map(escape_cell, self._header)]
            )
        records: dict[int | str, _Line] = {}
        for record, start, end in zip(table.records, starts, starts[1:], strict=False):
            # A record continues on the next line while a quote is open.
            ends = (
                i + 1
                for i in range(start, end)
                if "".join(lines[start : i + 1]).count('"') % 2 == 0
            )
            own_end = next(ends, start + 1)
            text, trailer = "".join(lines[start:own_end]), "".join(lines[own_end:end])
            records[record.line] = _Line(text, trailer)
        return "".join(preamble), records

    def _format_answer(self, digest: str, row: Row) -> dict[int | str, _Line]:
        """Update the image's rows that hold an answer, or else its first row, or else a new one."""
        numbers = self._line_numbers[digest]
        answered = [number for number in numbers if number in self._answered_lines]
        keys: list[int | str] = [*(answered or numbers[:1])] or [digest]
        updated = {}
        for key in keys:
            original = self._original.get(key, _Line(""))
            cells = self._split_cells(original.text)
            notes = cells[self._indices["note"]].split(NOTE_SEPARATOR)
            comment = NOTE_SEPARATOR.join(n for n in notes if casefold_name(n) not in NOTE_MARKERS)
            values = {
                "path": cells[self._indices["path"]]
                or escape_cell(encode_path(row.path, self.path)),
                "label": escape_cell(row.label),
                "picked": escape_cell(row.picked),
                "note": f"{NOTE_SEPARATOR} ".join(filter(None, [comment.strip(), row.note])),
                "digest": format_digest_cell(digest),
            }
            for name, value in values.items():
                cells[self._indices[name]] = value
            updated[key] = _Line(self._format_cells(cells), original.trailer)
        return updated

    def _split_cells(self, text: str) -> list[str]:
        """Return a cell for each column, as the user typed it: a number or formula stays one."""
        reader = csv.reader(
            [text.rstrip()], delimiter=self._layout.separator, skipinitialspace=True
        )
        return (next(reader) + [""] * len(self._header))[: len(self._header)]

    def _format_cells(self, cells: list[str]) -> str:
        write_escaped_row(text := io.StringIO(), cells, self._layout.separator)
        return text.getvalue()

    def _read_stamp(self) -> tuple[int, int] | None:
        if not self.path.exists():
            return None
        status = os.stat(self.path)
        return status.st_mtime_ns, status.st_size


def _add_digest(entry: Entry) -> Entry:
    return entry._replace(row=replace(entry.row, digest=hash_image_file(entry.row.path)))


def check_unused_labels(
    directory: Path, lister: Lister, record: RunRecord, label_space: LabelSpace | None = None
) -> Iterator[Finding]:
    """Report the labels in `directory` that the run of `record` lacks, or has another class for."""
    if not (file := directory / LABELS_FILE).exists():
        return
    try:
        entries = LabelFile(directory, lister).entries
    except InputError as error:
        yield Finding("unused_labels", f"This fit leaves out {file}", [str(error).rstrip(".")])
        return
    fitted = FittedLabels(record, label_space)
    rows = [e.row for e in entries if not e.error or fitted.has_image(e.row)]
    if unused := [row for row in fitted.list_unfitted(rows) if row.label]:
        message = f"This fit leaves out {format_count(len(unused), 'label')} that {file} holds"
        flag = f"--labeled {shlex.quote(str(file))}"
        yield Finding("unused_labels", f"{message}. To use them, add {flag}")
