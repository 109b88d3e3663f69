"""Finding the columns of a table that hold the path, the label and the group."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fewshift.data.names import casefold_name
from fewshift.utils.errors import InputError

# Normalized names by descending priority. Two columns of equal priority are ambiguous.
_CONVENTIONAL_NAMES = {
    "path": (
        "path",
        "filepath imagepath imgpath relativepath relpath",
        "filename file image img imagename imgname imagefile imagefilename fname",
        "imageid imgid idcode fileid",
        "id",
    ),
    "label": (
        "label",
        "labels labelname class classname category choice target diagnosis species breed",
        "labelid classid categoryid",
    ),
    **{name: (name,) for name in ("group", "picked", "note", "digest")},
}
FIELDS = tuple(_CONVENTIONAL_NAMES)


def normalize_column_name(name: str) -> str:
    """Return the form in which names are compared: `File Name` equals `file_name`."""
    return re.sub(r'[\s_\-"]', "", casefold_name(name))


def find_column(header: Sequence[str], name: str | None) -> int | None:
    keys, key = list(map(normalize_column_name, header)), normalize_column_name(name or "")
    return keys.index(key) if key and key in keys else None


def make_ambiguity_error(origin: str, field: str, names: Iterable[str]) -> InputError:
    return InputError(
        f"{origin} has more than one column that could hold the {field}: "
        f"{' and '.join(map(repr, names))}. Name the right one with --{field}-column, or rename "
        "the other."
    )


class Columns(NamedTuple):
    """The column names that the user gave. A table without them uses the conventional names."""

    path: str | None = None
    label: str | None = None
    group: str | None = None

    def score_header(self, cells: Sequence[str]) -> int:
        """Return 2 if `cells` name a path and a label, 1 if only a path, and otherwise 0."""
        has_path, has_label = (bool(self.list_matches(f, cells)) for f in ("path", "label"))
        return has_path and 1 + has_label

    def find_index(self, field: str, header: Sequence[str], origin: str) -> int | None:
        indices = self.list_matches(field, header)
        if len(indices) > 1 and field in self._fields:
            raise make_ambiguity_error(origin, field, (header[index] for index in indices))
        return indices[0] if indices else None

    def list_matches(self, field: str, header: Sequence[str]) -> list[int]:
        """Return the indices of the columns whose names have the highest priority for `field`."""
        keys = list(map(normalize_column_name, header))
        given = normalize_column_name(getattr(self, field, None) or "")
        for names in (given, *_CONVENTIONAL_NAMES[field]):
            if indices := [index for index, key in enumerate(keys) if key in names.split()]:
                return indices
        return []

    def require_present(self, headers: Iterable[Sequence[str]]) -> None:
        """Raise for a name that no table has, which would otherwise be ignored silently."""
        present = [name for header in headers for name in header]
        for field, name in self._asdict().items():
            if name and find_column(present, name) is None:
                raise InputError(f"--{field}-column: no table has a column named {name!r}.")
