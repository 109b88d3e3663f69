"""Text files with a path and a class number on each line: the benchmarks' lists, and CVAT's."""

import json
import os
import re
from collections import defaultdict

from fewshift.data.tables import Record, Table, read_lines
from fewshift.utils.errors import InputError

IMAGE_DIRECTORY = "images"  # beside a CVAT or Datumaro list
_CLASS_FILE = "synsets.txt"
_LINE = re.compile(r"(?P<path>.+?)\s+(?P<numbers>-?[0-9]+)")
# Datumaro quotes a stem that contains spaces, and writes zero or more class numbers.
_DATUMARO_LINE = re.compile(r'(?P<path>"[^"]*"\S*|\S+)(?P<numbers>(\s+-?[0-9]+)*)')
_NO_LABEL = "-1"


def read_class_names(file: str) -> list[str] | None:
    class_file = os.path.join(os.path.dirname(file), _CLASS_FILE)
    return [line.strip() for line in read_lines(class_file)] if os.path.isfile(class_file) else None


def parse_list(file: str, lines: list[str], names: list[str] | None, labeled: bool) -> Table:
    """Return the columns `path` and `label`. Without class `names`, a label is the number."""
    records = []
    for line, text in enumerate(map(str.strip, lines), start=1):
        if not text or text.startswith("#"):
            continue
        match = (names and _DATUMARO_LINE.fullmatch(text)) or _LINE.fullmatch(text)
        if labeled and not match:
            raise InputError(
                f"{file}, line {line}: expected an image's path and its class number, or a "
                f"header with the columns path and label, and found {text[:80]!r}."
            )
        path = match["path"] if match else text
        numbers = list(map(int, match["numbers"].split())) if match and labeled else []
        if names:
            path, label = path.replace('"', ""), _look_up(numbers, names, f"{file}, line {line}")
        else:
            label = "".join(map(str, numbers))
        records.append(Record(line, [path, label]))
    return Table(file, ["path", "label"], records)


def _look_up(numbers: list[int], names: list[str], origin: str) -> str:
    if invalid := [number for number in numbers if not -1 <= number < len(names)]:
        raise InputError(f"{origin}: {_CLASS_FILE} has no class number {invalid[0]}.")
    labels = [names[number] for number in numbers if number >= 0]
    return json.dumps(labels) if len(labels) > 1 else "".join(labels)


def name_by_directory(table: Table, paths: list[str]) -> list[str]:
    """Return each image's parent directory, or the numbers if every directory mixes several."""
    numbers = table.get_column(1)
    directories = [os.path.basename(os.path.dirname(path)) for path in paths]
    labeled = [
        (record.line, directory, number)
        for record, directory, number in zip(table.records, directories, numbers, strict=True)
        if number != _NO_LABEL or directory == _NO_LABEL
    ]
    numbers_by_directory = defaultdict(set)
    for _, directory, number in labeled:
        numbers_by_directory[directory].add(number)
    if all(len(used) > 1 for used in numbers_by_directory.values()):
        return numbers
    first_use: dict[tuple[str, str], tuple[int, str, str]] = {}
    for line, directory, number in labeled:
        for key in (("directory", directory), ("number", number)):
            first_line, *first = first_use.setdefault(key, (line, directory, number))
            if first != [directory, number]:
                raise InputError(
                    f"{table.origin}: line {first_line} gives the directory {first[0]!r} the "
                    f"number {first[1]}, but line {line} gives {directory!r} the number {number}. "
                    "In a split list, each class directory has one number of its own. If the "
                    "numbers are the classes, save the list as a CSV file with the columns path "
                    "and label."
                )
    names = {line: directory for line, directory, _ in labeled}
    return [names.get(record.line, "") for record in table.records]
