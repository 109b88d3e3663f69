"""Label Studio's JSON, JSON-MIN and CSV exports.

An export mixes the imported task data with one field for each question (`from_name`).
"""

import ast
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fewshift.data.columns import Columns, find_column, make_ambiguity_error
from fewshift.data.tables import JsonObjects, Table
from fewshift.utils.errors import InputError

ANNOTATOR_COLUMN = "annotator"
_METADATA_COLUMNS = {
    *("id", "annotation_id", ANNOTATOR_COLUMN, "created_at", "updated_at"),
    *("lead_time", "agreement", "history"),
}
_DEFAULT_QUESTION = "choice"  # in the image classification template
_URL_PREFIX = re.compile(r"^(https?://[^/]+)?/?data/(upload/(\d+/)?|local-files/?\?d=)")
_TAXONOMY = re.compile(r"""["']taxonomy["']:""")
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def is_full_export(objects: JsonObjects) -> bool:
    return any({"data", "annotations"} <= fields.keys() for _, fields in objects)


def flatten_tasks(origin: str, tasks: JsonObjects, columns: Columns, labeled: bool) -> Table:
    """Return a record for each annotation, with the answer in the column `label`."""
    try:
        entries = [
            (number, dict(task["data"]), answers)
            for number, task in tasks
            for answers in list(_list_answers(task)) or [{}]
        ]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{origin} should hold one JSON object for each image.") from error
    questions = list(dict.fromkeys(name for _, _, answers in entries for name in answers))
    if len(questions) > 1 and labeled and find_column(questions, columns.label) is None:
        raise make_ambiguity_error(origin, "label", questions)
    # The answer replaces any imported `label`, and is empty for a task with no annotation.
    question = questions[find_column(questions, columns.label) or 0] if questions else ""
    empty = dict.fromkeys([*questions, ANNOTATOR_COLUMN])
    objects = [
        (number, data | empty | answers | {"label": answers.get(question)})
        for number, data, answers in entries
    ]
    return Table.from_objects(origin, objects)


def _list_answers(task: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for annotation in task["annotations"]:
        if not annotation.get("was_cancelled"):
            answers: dict[str, Any] = {}
            for result in annotation["result"]:
                value, question = result["value"], result.get("from_name", _DEFAULT_QUESTION)
                if "choices" in value:
                    answers[question] = [*answers.get(question, ()), *value["choices"]]
                elif "taxonomy" in value:
                    answers[question] = [{"taxonomy": value["taxonomy"]}]
            yield answers


def read_labels(table: Table, columns: Columns) -> list[str] | None:
    """Return the annotator's answers, or None if `table` is not a flat export."""
    is_export = {"annotation_id", ANNOTATOR_COLUMN} <= set(table.header)
    if not is_export or find_column(table.header, columns.label) is not None:
        return None
    used = {
        *columns.list_matches("path", table.header),
        *columns.list_matches("group", table.header),
    }
    names = [n for i, n in enumerate(table.header) if i not in used and n not in _METADATA_COLUMNS]
    if _DEFAULT_QUESTION in names:
        names = [name for name in names if Columns().list_matches("label", [name])]
    if len(names) > 1:
        raise make_ambiguity_error(table.origin, "label", names)
    return table.get_column(table.header.index(names[0])) if names else None


def resolve_taxonomy(labels: list[str]) -> list[str]:
    """Replace each Taxonomy answer by its leaf, or by its full path if two leaves share a name."""
    branches = {label: _parse_taxonomy(label) for label in set(labels) if _TAXONOMY.search(label)}
    leaf_counts = Counter(path[-1] for path in {p for paths in branches.values() for p in paths})
    resolved = {}
    for label, paths in branches.items():
        names = ["/".join(path) if leaf_counts[path[-1]] > 1 else path[-1] for path in paths]
        resolved[label] = json.dumps(names) if len(names) > 1 else "".join(names)
    return [resolved.get(label, label) for label in labels]


def _parse_taxonomy(label: str) -> list[tuple[str, ...]]:
    try:
        # Some versions write a CSV cell as a Python literal.
        parsed = ast.literal_eval(label) if "'taxonomy'" in label else json.loads(label)
        results = parsed if isinstance(parsed, list) else [parsed]
        return [tuple(map(str, path)) for result in results for path in result["taxonomy"] if path]
    except (KeyError, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return [(label,)]


def list_path_spellings(names: list[str]) -> list[list[str]]:
    """Return `names` as typed, without the URL prefix, and as they were before the upload."""
    stored = [_URL_PREFIX.sub("", name) for name in names]
    if stored == names:
        return [names]
    original = [
        _UPLOAD_PREFIX.sub("", new) if "upload/" in old[: -len(new)] else new
        for old, new in zip(names, stored, strict=True)
    ]
    # Two uploads of one file name are different images, which the original name cannot identify.
    return [names, stored, original] if len(set(original)) == len(set(stored)) else [names, stored]
