"""Reading a table or split list into rows whose paths are the images that were labelled."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fewshift.data import tables
from fewshift.data.columns import Columns
from fewshift.data.digests import ImageIndex, hash_image_file, parse_digest_cell
from fewshift.data.directories import list_directory
from fewshift.data.findings import Finding, is_excessive
from fewshift.data.names import casefold_name, make_key, normalize_name
from fewshift.data.paths import PathResolver
from fewshift.data.readers import label_studio, one_hot, predictions, prodigy, split_list
from fewshift.data.rows import NOTE_MARKERS, NOTE_SEPARATOR, PREDICTED, Listing, Row
from fewshift.data.tables import Record, Table
from fewshift.options.frames import InMemoryTable
from fewshift.utils.csv_cells import is_utf8
from fewshift.utils.errors import InputError, format_count
from fewshift.utils.parallel import map_in_threads

_LABEL_READERS = (prodigy.read_labels, label_studio.read_labels, one_hot.read_labels)
# Label Studio's answer, or a list of names, as JSON or as a Python literal.
_MULTIPLE_LABELS = re.compile(r"""\{["']choices["']:|\[(".*"|'.*'),""")
_DELETED, _REPLACED = "there is no such file", "it is not the image that was labelled"


class Entry(NamedTuple):
    """One record of a table."""

    line: int
    row: Row
    error: str = ""  # why its image was not found


@dataclass(frozen=True)
class LabelFileReader:
    columns: Columns
    root: str | None
    inputs: ImageIndex  # searched by digest for an image that has moved
    directory_aliases: Mapping[str, str]  # a listed path's first component -> its name on disk
    # By digest, the images whose features an earlier run has stored. Their files need not exist.
    stored_paths: Mapping[str, str]
    scope: Sequence[str] = ()  # see `PathResolver`

    def read_listing(self, source: str | InMemoryTable, labeled: bool) -> Listing:
        """Without `labeled`, the labels are not parsed, and so cannot leak."""
        if isinstance(source, InMemoryTable):
            records = [Record(n, list(cells)) for n, cells in enumerate(source.rows, start=1)]
            table = Table(str(source), list(source.header), records)
            return to_listing(table, self.resolve_entries(table, source.directory, labeled))
        content, directory = self._read_file(source, labeled), os.path.dirname(source)
        if isinstance(content, Table):
            return to_listing(content, self.resolve_entries(content, directory, labeled))
        names = split_list.read_class_names(source)
        table = split_list.parse_list(source, content, names, labeled)
        images = os.path.join(directory, split_list.IMAGE_DIRECTORY)
        directory = images if names and os.path.isdir(images) else directory
        entries = self.resolve_entries(table, directory, labeled)
        if labeled and not names:
            labels = split_list.name_by_directory(table, [entry.row.path for entry in entries])
            entries = [
                entry._replace(row=replace(entry.row, label=label))
                for entry, label in zip(entries, labels, strict=True)
            ]
        return replace(to_listing(table, entries), header=[])

    def read_unverified_rows(self, file: str) -> list[Row]:
        """Return every row of a table, without reading the images to compare their digests."""
        if not isinstance(table := self._read_file(file, labeled=True), Table):
            return []
        return [entry.row for entry in self._locate_entries(table, os.path.dirname(file), True)]

    def resolve_entries(self, table: Table, directory: str, labeled: bool) -> list[Entry]:
        """Return an entry for each record, at the path of the image that has its digest."""
        return self._verify_digests(self._locate_entries(table, directory, labeled))

    def _locate_entries(self, table: Table, directory: str, labeled: bool) -> list[Entry]:
        """Relative paths start at `directory` or at the root.

        A missing image is an error, except in a table that fewshift wrote.
        """
        rows = list(self._parse_rows(table, labeled))
        is_sheet = bool(self.columns.list_matches("picked", table.header))
        bases = [*filter(None, [self.root]), directory]
        resolver = PathResolver(
            table.origin, bases[:: -1 if is_sheet else 1], self.root, self.scope
        )
        paths = resolver.resolve_all(
            [self._apply_alias(row.path) for row in rows],
            search=not all(row.digest for row in rows),
        )
        entries, stored_digests = [], defaultdict(list)
        for digest, stored_path in self.stored_paths.items():
            stored_digests[stored_path].append(digest)
        for index, (record, row, path) in enumerate(zip(table.records, rows, paths, strict=True)):
            if labeled and not (path or row.digest):
                digests = stored_digests[resolver.get_expected_path(index)]
                row = replace(row, digest=digests[0]) if len(digests) == 1 else row
            # Without a digest, no match at all is more likely a wrong base than deleted images.
            if not (path or row.digest or (is_sheet and any(paths))):
                raise resolver.make_missing_error(index, record.line)
            row = replace(row, path=path or resolver.get_expected_path(index))
            entries.append(Entry(record.line, row, "" if path else _DELETED))
        return entries

    def _apply_alias(self, path: str) -> str:
        directory, separator, remainder = path.partition("/")
        return self.directory_aliases.get(directory, directory) + separator + remainder

    def _read_file(self, file: str, labeled: bool) -> Table | list[str]:
        """Return the table, or the lines of a text file that has no header."""
        extension = os.path.splitext(file)[1].lower()
        if extension in (".xls", ".ods", ".numbers"):
            raise InputError(f"{file} is an unsupported kind of workbook. Save it as .xlsx or CSV.")
        if extension in (".xlsx", ".xlsm"):
            return tables.read_workbook(file, self.columns)
        lines = tables.read_lines(file)
        if extension in (".json", ".jsonl", ".ndjson"):
            objects = tables.parse_json(file, lines, one_per_line=extension != ".json")
            if label_studio.is_full_export(objects):
                return label_studio.flatten_tasks(file, objects, self.columns, labeled)
            return Table.from_objects(file, objects)
        layout = tables.detect_csv_layout(file, lines, self.columns)
        return tables.parse_csv(file, lines, layout) if layout else lines

    def _parse_rows(self, table: Table, labeled: bool) -> Iterator[Row]:
        if not table.records:
            return
        fields = ["path", "group", "picked", *(["note", "digest"] if labeled else [])]
        indices = {
            name: self.columns.find_index(name, table.header, table.origin) for name in fields
        }
        if indices["path"] is None:
            raise _make_column_error(table, "path")
        labels = self._read_labels(table) if labeled else [""] * len(table.records)
        edits = predictions.classify_rows(table, labels, self.columns) or [""] * len(labels)
        for (line, record), label, edit in zip(table.records, labels, edits, strict=True):
            cells = {name: record[index] for name, index in indices.items() if index is not None}
            label, group = normalize_name(label), make_key(cells.get("group", ""))
            if not is_utf8(label + group):
                raise tables.make_encoding_error(table.origin)
            if not cells["path"]:
                raise InputError(f"{table.origin}, line {line} has no path.")
            if _MULTIPLE_LABELS.match(label):
                raise InputError(
                    f"{table.origin}, line {line} gives one image several labels: {label}."
                )
            notes = map(casefold_name, cells.get("note", "").split(NOTE_SEPARATOR))
            marker = next((note for note in notes if note in NOTE_MARKERS), "")
            picked, digest = edit or casefold_name(cells.get("picked", "")), cells.get("digest", "")
            yield Row(cells["path"], label, group, picked, marker, parse_digest_cell(digest))

    def _read_labels(self, table: Table) -> list[str]:
        results = (read_labels(table, self.columns) for read_labels in _LABEL_READERS)
        if (labels := next(filter(None, results), None)) is None:
            if (index := self.columns.find_index("label", table.header, table.origin)) is None:
                raise _make_column_error(table, "label")
            labels = table.get_column(index)
        return label_studio.resolve_taxonomy(labels)

    def _verify_digests(self, entries: list[Entry]) -> list[Entry]:
        """Move each entry to the file that has its digest, or give it an `error`."""
        checked = [index for index, entry in enumerate(entries) if entry.row.digest]
        actual = map_in_threads(hash_image_file, [entries[index].row.path for index in checked])
        stale = [
            i for i, digest in zip(checked, actual, strict=True) if digest != entries[i].row.digest
        ]
        indexes, root = [self.inputs], self.root
        if root and len(stale) == len(checked):  # a root can be large, so not for a few deletions
            indexes.append(ImageIndex(lambda: list_directory(root, labeled=False).paths))
        entries = list(entries)
        for index in stale:
            line, row, error = entries[index]
            if path := next(filter(None, (each.find_digest(row.digest) for each in indexes)), None):
                entries[index] = Entry(line, replace(row, path=path))
            elif row.digest in self.stored_paths:
                entries[index] = Entry(line, replace(row, path=self.stored_paths[row.digest]))
            else:
                entries[index] = Entry(line, row, error or _REPLACED)
        return entries


def to_listing(table: Table, entries: Sequence[Entry], strict: bool = True) -> Listing:
    """Merge the entries of each image, and report the labels whose image was not found."""
    labeled = [entry for entry in entries if entry.row.label and entry.row.picked != PREDICTED]
    findings = []
    if missing := [f"{entry.row.path} ({entry.error})" for entry in labeled if entry.error]:
        message = (
            f"{table.origin}: the image was deleted, moved or replaced for {len(missing):,} of "
            f"{format_count(len(labeled), 'label')}"
        )
        if fatal := strict and is_excessive(len(missing), len(labeled)):
            message += (
                ". Give the directory that now holds the images as --root, or delete those rows. "
                "If an image was only edited, clear its digest cell"
            )
        else:
            message += ", left out"
        findings.append(Finding("missing_images", message, missing, fatal))
    rows = _merge_repeated(table.origin, (entry for entry in entries if not entry.error))
    return Listing(table.origin, rows, findings, table.header)


def _make_column_error(table: Table, field: str) -> InputError:
    return InputError(
        f"{table.origin} has no column named {field!r}, or the like. Its header is "
        f"{table.header}. Name the right one with --{field}-column."
    )


def _merge_repeated(origin: str, entries: Iterable[Entry]) -> list[Row]:
    """Repeated rows fill in each other's empty cells, and must agree on the label and group."""
    merged: dict[str, Entry] = {}
    for line, row, _ in entries:
        key = row.path
        if key in merged and len({merged[key].row.digest, row.digest} - {""}) > 1:
            key = row.digest  # two stored images had the same path at different times
        first_line, first, _ = merged.setdefault(key, Entry(line, row))
        if first is row:
            continue
        for field in ("label", "group"):
            old, new = getattr(first, field), getattr(row, field)
            if old and new and make_key(old) != make_key(new):
                raise InputError(
                    f"{origin}: {row.path} has the {field} {old!r} on line {first_line} and "
                    f"{new!r} on line {line}. Keep one of them."
                )
        cells = (getattr(first, name) or getattr(row, name) for name in Row.__dataclass_fields__)
        merged[key] = Entry(first_line if first.label else line, Row(*cells))
    return [entry.row for entry in merged.values()]
