"""fewshift's own tables of predictions, in which only a person's edits are labels."""

from collections.abc import Sequence

from fewshift.data.columns import Columns, find_column
from fewshift.data.names import is_missing_value, make_key
from fewshift.data.readers.label_studio import ANNOTATOR_COLUMN
from fewshift.data.rows import CONFIRMED, CORRECTED, PREDICTED
from fewshift.data.tables import Table

_UNCHECKED = ("", "no", "n", "false", "0")


def is_prediction_table(header: Sequence[str]) -> bool:
    """A user's own table may have any one of these columns."""
    signatures = (("confidence", "problem"), ("model", "predicted", "checked"))
    return any(all(find_column(header, name) is not None for name in each) for each in signatures)


def shows_edits(header: Sequence[str]) -> bool:
    """The tables of fewshift 0.5 have neither of the columns that identify an edited row."""
    return any(find_column(header, name) is not None for name in ("predicted", "checked"))


def classify_rows(table: Table, labels: list[str], columns: Columns) -> list[str] | None:
    """Return each row's value of `picked`, or None unless `labels` began as predictions."""
    header = table.header
    # Label Studio's exports keep the imported columns, beside the annotator's answers.
    is_manual = ANNOTATOR_COLUMN in header or (
        find_column(header, columns.label) not in (None, find_column(header, "label"))
    )
    if is_manual or not (is_prediction_table(header) and shows_edits(header)):
        return None

    def get_keys(name: str, default: list[str]) -> list[str]:
        index = find_column(header, name)
        return list(map(make_key, default if index is None else table.get_column(index)))

    def classify_row(label: str, predicted: str, checked: str) -> str:
        if label != predicted:
            return CORRECTED
        return PREDICTED if checked in _UNCHECKED or is_missing_value(checked) else CONFIRMED

    keys = get_keys("predicted", labels), get_keys("checked", [""] * len(labels))
    return [
        classify_row(make_key(label), *cells) if label else ""
        for label, *cells in zip(labels, *keys, strict=True)
    ]
