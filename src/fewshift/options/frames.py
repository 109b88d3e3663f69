"""Data frames as the value of an option that takes a table."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from fewshift.utils.csv_cells import format_cell


class InMemoryTable(BaseModel):
    """A snapshot of a data frame, with every cell as text."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    header: tuple[str, ...]
    rows: tuple[tuple[str, ...], ...]
    directory: str  # the base of its relative paths

    @classmethod
    def from_frame(cls, frame: Any) -> Self:
        """Convert any frame that narwhals supports, or a mapping from names to columns."""
        columns = frame if isinstance(frame, Mapping) else _read_columns(frame)
        cells = [list(map(format_cell, column)) for column in columns.values()]
        rows = tuple(zip(*cells, strict=True))
        return cls(header=tuple(map(str, columns)), rows=rows, directory=os.getcwd())

    def __str__(self) -> str:
        digest = hashlib.sha256(ascii((self.header, self.rows)).encode()).hexdigest()
        return f"<data frame {digest[:8]}>"


def is_frame(value: object) -> bool:
    # On the type, because reading `columns` of a lazy frame runs its query.
    return isinstance(value, Mapping) or hasattr(type(value), "columns")


def _read_columns(native: Any) -> dict[str, list[Any]]:
    import narwhals

    frame = narwhals.from_native(native)
    frame = frame.collect() if isinstance(frame, narwhals.LazyFrame) else frame
    return {
        column.name: [
            None if is_null else value
            for value, is_null in zip(column.to_list(), column.is_null().to_list(), strict=True)
        ]
        for column in frame.iter_columns()
    }
