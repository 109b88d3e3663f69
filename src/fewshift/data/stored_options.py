"""Reading a run's stored input options. They are untrusted, so their types are checked."""

from collections.abc import Mapping
from typing import Any

from fewshift.data.columns import Columns


def get_renamed_classes(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return a run's --rename."""
    stored = settings.get("rename")
    return {str(k): str(v) for k, v in stored.items()} if isinstance(stored, dict) else {}


def get_columns(settings: Mapping[str, Any]) -> Columns:
    """Return the column names that a run was given."""
    names = (settings.get(f"{field}_column") for field in Columns._fields)
    return Columns(*(name if isinstance(name, str) else None for name in names))
