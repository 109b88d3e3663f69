"""The sheet of images to label: a CSV file, and a static page that fills it in."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fewshift.data.columns import Columns, find_column
from fewshift.data.dataset import Example
from fewshift.data.digests import format_digest_cell
from fewshift.data.rows import RANDOM
from fewshift.data.tables import detect_csv_layout, parse_csv, read_lines
from fewshift.ui.rendering import (
    make_file_url,
    make_thumbnail_url,
    render_template,
    require_own_page,
)
from fewshift.utils.arrays import Floats, find_top_indices
from fewshift.utils.csv_cells import ENCODING, encode_path, write_row
from fewshift.utils.errors import InputError
from fewshift.utils.files import open_atomically
from fewshift.utils.parallel import map_in_threads

_GENERATED_COLUMNS = ("path", "picked", "group", "digest")
_IMAGE_SIDE = 512
_TOP_LABEL_COUNT = 3


@dataclass(frozen=True)
class Sheet:
    examples: list[Example]
    probabilities: Floats
    classes: list[str]
    picked: str
    file: Path

    def write(self) -> None:
        """Paths are relative to the sheet, so that they survive a move of the project."""
        require_blank_sheet(self.file)
        page_file = self.file.with_suffix(".html")
        # A page keeps its answers in the browser's storage, under its key.
        if page_file.exists() and self._storage_key.encode() not in page_file.read_bytes():
            raise InputError(
                f"{page_file} is the page of another sheet, and a browser may hold answers for it "
                "that are not saved yet. Choose another --out, or delete that page."
            )
        has_groups = any(example.group for example in self.examples)
        header = ["path", "label", "picked", *["group"] * has_groups, "digest"]
        rows = [
            [
                *(encode_path(image.name, self.file), "", self.picked),
                *[group] * has_groups,
                format_digest_cell(image.digest),
            ]
            for image, _, group, *_ in self.examples
        ]
        page = render_template("labelling", page=self._build_page_data(header, rows))
        with open_atomically(page_file) as file:
            file.write(page.encode(errors="replace"))
        with open_atomically(self.file, "w", newline="", encoding=ENCODING) as file:
            for row in (header, *rows):
                write_row(file, row)

    @cached_property
    def _storage_key(self) -> str:
        digests = [example.image.digest for example in self.examples]
        content = json.dumps([digests, self.classes, self.picked, str(self.file.absolute())])
        return f"fewshift-{hashlib.sha256(content.encode()).hexdigest()[:16]}"

    def _build_page_data(self, header: list[str], rows: list[list[str]]) -> dict[str, object]:
        urls = map_in_threads(lambda e: make_thumbnail_url(e.image, _IMAGE_SIDE), self.examples)
        # A random sample measures the model, so its predictions must not influence the labels.
        top = find_top_indices(self.probabilities, min(_TOP_LABEL_COUNT, len(self.classes)))
        top = top[:, :0] if self.picked == RANDOM else top
        images = [
            {
                "cells": row,
                "url": url,
                # A browser would show a deep image without its black and white levels.
                "originalUrl": None if image.level else make_file_url(image.name, self.file.parent),
                "guesses": [self.classes[k] for k in indices],
            }
            for (image, *_), row, url, indices in zip(self.examples, rows, urls, top, strict=True)
        ]
        return {
            "images": images,
            "classes": self.classes,
            "header": header,
            "file": self.file.name,
            "blind": self.picked == RANDOM,
            "key": self._storage_key,
        }


def require_blank_sheet(file: Path) -> None:
    """Raise unless `file` is new, or is a sheet with nothing filled in."""
    if file.suffix.lower() != ".csv":
        raise InputError(f"--out {file} should end in .csv.")
    require_own_page(file.with_suffix(".html"), "labelling")
    if file.exists() and not (file.is_file() and _is_blank_sheet(str(file))):
        raise InputError(f"--out {file} exists, and may hold your labels. Choose another name.")


def _is_blank_sheet(file: str) -> bool:
    try:
        layout = detect_csv_layout(file, lines := read_lines(file), Columns())
        assert layout
        table = parse_csv(file, lines, layout)
    except InputError:
        return False
    others = (i for i, name in enumerate(table.header) if name not in _GENERATED_COLUMNS)
    is_sheet = layout.header_index == 0 and find_column(table.header, "picked") is not None
    return is_sheet and not any(cell for index in others for cell in table.get_column(index))
