"""Formatting a model's provenance for the terminal."""

from typing import Any

from fewshift.options.fields import to_list
from fewshift.utils.errors import format_count, format_list


def format_info(info: dict[str, Any]) -> str:
    """Format the result of `build_info`."""
    rows = {
        "id": info["id"],
        "created": info["created"] or "not recorded",
        "version": info["version"] or "not recorded",
        "parent": info["parent"] or "none",
        "source runs": ", ".join(info["source_runs"]),
        "classes": format_list(list(map(str, info["classes"])), 40),
    }
    for name in ("method", "backbone"):
        rows[name] = ", ".join(map(str, to_list(info["settings"].get(name))))
    for role, summary in info["inputs"].items():
        parts = [format_count(summary["images"], "image"), f"digest {summary['digest']}"]
        rows[role] = ", ".join([*parts, *map(str, summary["paths"])])
    return "\n".join(f"{name:<12} {value}" for name, value in rows.items() if value)
