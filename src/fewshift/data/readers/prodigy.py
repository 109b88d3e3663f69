"""Prodigy's JSON Lines, in which `answer` says whether the task's label holds."""

from fewshift.data.columns import Columns, find_column
from fewshift.data.tables import Table

_ANSWERS = {"accept", "reject", "ignore"}


def read_labels(table: Table, columns: Columns) -> list[str] | None:
    """Return the accepted labels, or None if `table` is not in this format."""
    if (answer_index := find_column(table.header, "answer")) is None:
        return None
    answers = [answer.lower() for answer in table.get_column(answer_index)]
    if not any(answers) or not set(answers) <= {*_ANSWERS, ""}:
        return None
    # The choice interface stores the selected options in `accept`, and binary tasks use `label`.
    label_index = find_column(table.header, columns.label)
    if label_index is None:
        label_index = find_column(table.header, "accept")
    if label_index is None:
        label_index = columns.find_index("label", table.header, table.origin)
    if label_index is None or label_index == answer_index:
        return None
    labels = table.get_column(label_index)
    return [label * (answer == "accept") for label, answer in zip(labels, answers, strict=True)]
