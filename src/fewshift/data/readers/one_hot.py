"""Tables with a 0/1 column for each class, such as Roboflow's `_classes.csv`."""

import json
import os

from fewshift.data.columns import FIELDS, Columns
from fewshift.data.names import make_key
from fewshift.data.tables import Table

_ROBOFLOW_FILE = "_classes.csv"
_TRUE, _FALSE = {"1", "true"}, {"0", "false"}  # pandas' `get_dummies` gives booleans


def read_labels(table: Table, columns: Columns) -> list[str] | None:
    """Return the name of each record's set column, or None if `table` is not in this format."""
    # In Roboflow's file, `target` or `group` is a class name like any other.
    is_roboflow = os.path.basename(table.origin).lower() == _ROBOFLOW_FILE
    if columns.list_matches("label", table.header) and not is_roboflow:
        return None
    fields = ["path"] if is_roboflow else FIELDS
    used = {index for field in fields for index in columns.list_matches(field, table.header)}
    indices = [index for index, name in enumerate(table.header) if name and index not in used]
    cells = {cell for index in indices for cell in table.get_column(index)}
    if len(indices) < 2 or not set(map(make_key, cells)) <= _TRUE | _FALSE:
        return None
    set_cells = {cell for cell in cells if make_key(cell) in _TRUE}
    names = (
        [table.header[index] for index in indices if record.cells[index] in set_cells]
        for record in table.records
    )
    return [json.dumps(classes) if len(classes) > 1 else "".join(classes) for classes in names]
