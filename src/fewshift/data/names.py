"""The label space: class names, their equivalent spellings, and the marks for "no label"."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from fewshift.data.rows import Row
from fewshift.utils.errors import InputError, format_list, suggest_spelling
from fewshift.utils.limits import MAX_CLASSES

NONE = "(none)"  # the label for "none of these classes"
ANOMALY = "anomaly"  # the second class of a run that has only images of --normal-class

# Written by Datumaro and CVAT, FiftyOne, Roboflow and scikit-learn.
_MINUS_ONE = "-1"
_UNLABELED_MARKS = {"no_label", "_unlabeled", "unlabeled", "unlabelled", _MINUS_ONE}
# What R, pandas, databases and spreadsheets write in place of a value.
_MISSING_VALUE = re.compile(
    r"#?n/?a|n\.a\.|nan|<na>|null|\\n|-{1,2}|\?|#(nv|null!|ref!|value!|name\?|div/0!|num!)", re.I
)
# pandas writes an integer column as floats if it has a missing value.
_FLOAT_INTEGER = re.compile(r"\A(-?\d+)\.0\Z")


def normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()


def casefold_name(name: str) -> str:
    """Return the form in which names are compared: without case, outer spaces or encoding."""
    return normalize_name(name.casefold())


def make_key(cell: str) -> str:
    """Return the form in which labels and groups are compared: `casefold_name`, and 0.0 is 0."""
    return _FLOAT_INTEGER.sub(r"\1", casefold_name(cell))


def is_unlabeled_mark(cell: str) -> bool:
    return make_key(cell) in _UNLABELED_MARKS


def is_missing_value(cell: str) -> bool:
    return bool(_MISSING_VALUE.fullmatch(cell))


class LabelSpace:
    """The class names in the order of a model's outputs, followed by the label `(none)`."""

    def __init__(self, classes: Iterable[str], renamed: Mapping[str, str] | None = None) -> None:
        self.classes = list(classes)
        self.labels = [*self.classes, NONE]
        self.none_index = len(self.classes)
        self._indices = {make_key(name): index for index, name in enumerate(self.labels)}
        self._renamed = {make_key(k): normalize_name(v) for k, v in (renamed or {}).items()}

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Row],
        origin: str,
        declared: Sequence[str] = (),
        renamed: Mapping[str, str] | None = None,
        normal_class: str | None = None,
    ) -> "LabelSpace":
        """Collect the classes that `rows` name, and those that the user has `declared`.

        With a `normal_class`, a single class is joined by `ANOMALY`.
        """
        rename = cls([], renamed).rename_label
        explicit = {make_key(name) for name in [*declared, *(renamed or {}).values()]}
        examples = {rename(row.label): row for row in reversed(rows)}
        spellings: dict[str, str] = {}
        for name in sorted(examples):
            key, row = make_key(name), examples[name]
            if is_missing_value(name) and not (key in explicit or _is_directory(row)):
                raise InputError(f"{origin} ({row.path}): {_explain_missing_value(name)}")
            first = spellings.setdefault(key, name)
            if first != name and casefold_name(first) == casefold_name(name):
                raise InputError(
                    f"{origin}: the classes {first!r} and {name!r} differ only in letter case. "
                    "Spell them alike if they are one class, or rename one if they are two."
                )
        for key in spellings.keys() & _UNLABELED_MARKS - explicit:
            row = examples[spellings[key]]
            if key != _MINUS_ONE or not _is_minus_one_a_class(spellings.keys(), row, origin):
                del spellings[key]
        spellings = {make_key(name): name for name in map(rename, declared)} | spellings
        spellings.pop(NONE, None)
        if normal_class and len(spellings) == 1:
            spellings.setdefault(ANOMALY, ANOMALY)
        _require_class_count(list(spellings.values()), origin)
        return cls(sorted(spellings.values(), key=casefold_name), renamed)

    def add_classes(self, names: Iterable[str]) -> "LabelSpace":
        """Return a label space with `names` after the existing classes."""
        return LabelSpace([*self.classes, *names], self._renamed)

    def find_defect_names(self, labels: Iterable[str]) -> list[str]:
        """If the classes are `ANOMALY` and one other, return the `labels` that name a third.

        A likely misspelling names none.
        """
        if len(self.classes) != 2 or ANOMALY not in self.classes:
            return []
        return [
            label
            for label in sorted(set(labels) - {""})
            if self.find_index(label) is None
            and not is_unlabeled_mark(label)
            and not (is_missing_value(label) or suggest_spelling(label, self.classes))
        ]

    def merge_into_anomaly(self, labels: Iterable[str]) -> "LabelSpace":
        """Return a label space in which each of `find_defect_names` stands for `ANOMALY`."""
        merged = dict.fromkeys(self.find_defect_names(labels), ANOMALY)
        return LabelSpace(self.classes, self._renamed | merged)

    def rename_label(self, label: str) -> str:
        return self._renamed.get(make_key(label), normalize_name(label))

    def find_index(self, label: str) -> int | None:
        return self._indices.get(make_key(self.rename_label(label)))

    def get_index(self, label: str, origin: str) -> int:
        if (index := self.find_index(label)) is not None:
            return index
        if is_missing_value(name := self.rename_label(label)):
            raise InputError(f"{origin}: {_explain_missing_value(name)}")
        advice = suggest_spelling(name, self.classes) or " If it is a new class, give --new-class."
        raise InputError(
            f"{origin}: {name!r} is not one of the classes, which are "
            f"{format_list(self.classes, 8)}.{advice}"
        )

    def get_indices(self, rows: Iterable[Row], origin: str) -> list[int | None]:
        return [self.get_index(r.label, f"{origin} ({r.path})") if r.label else None for r in rows]

    def clear_unlabeled_marks(self, rows: Sequence[Row]) -> list[Row]:
        """Empty each label that is a mark for "no label", and is not a class."""
        marks = {
            label
            for label in {row.label for row in rows}
            if make_key(self.rename_label(label)) in _UNLABELED_MARKS - self._indices.keys()
        }
        return [replace(row, label="") if row.label in marks else row for row in rows]


def _is_directory(row: Row) -> bool:
    """Whether the label is a directory of the image, which shows that it is meant as a class."""
    return row.label in row.path.split(os.sep)


def _is_minus_one_a_class(keys: Collection[str], row: Row, origin: str) -> bool:
    """It is beside 1 alone or another negative number. Beside 0 and 1 alone, it is ambiguous."""
    others = set(keys) - _UNLABELED_MARKS - {NONE}
    if others == {"0", "1"} and not _is_directory(row):
        raise InputError(
            f"{origin}: the labels are -1, 0 and 1, so -1 could be a class or mean 'no label'. "
            "Give fit --new-class=-1 if it is a class, and otherwise leave those cells empty."
        )
    return others - {"0"} in ({"1"}, {"+1"}) or any(re.fullmatch(r"-\d+", key) for key in others)


def _require_class_count(names: list[str], origin: str) -> None:
    if len(names) > MAX_CLASSES:
        raise InputError(f"{origin} has {len(names):,} classes; the limit is {MAX_CLASSES:,}.")
    if len(names) < 2:
        found = f"only the class {names[0]!r}" if names else "no class"
        raise InputError(
            f"{origin} has {found}, and a classifier needs two. For a directory, give the one that "
            "directly holds the class directories. For images without defects, give --normal-class."
        )


def _explain_missing_value(name: str) -> str:
    return (
        f"the label {name!r} usually stands for a missing value. Leave the cell empty if the "
        f"image has no label, or give fit --new-class {name!r} if it is a class."
    )
