"""Compute the data for the report's charts, which the templates render as SVG."""

from typing import Any, NamedTuple

import numpy as np

from fewshift.model.results import RunResults

_CURVE_TITLES = {
    "confidence": "mean confidence",
    "changed": "share of predictions changed",
    "sla_loss": "SLA: adaptation loss",
    "sla_entropy": "SLA: its entropy part",
    "sla_divergence": "SLA: its divergence part",
    "sla_label_loss": "SLA: loss on the given labels",
    "sla_agreement": "SLA: agreement with the given labels",
}


class Curve(NamedTuple):
    title: str
    x_unit: str  # "step" or "round"
    points: str  # SVG polyline coordinates in [0, 100]
    x_range: tuple[int, int]
    y_min: float
    y_max: float


def build_curves(results: RunResults) -> list[Curve]:
    x_unit = "round" if results.rounds else "step"
    series: dict[str, list[tuple[float, float]]] = {}
    if scores := results.selection.scores:
        series["accuracy on validation"] = list(scores)
    for row in results.rounds or results.losses:
        for name in (name for name in row if name != x_unit):
            title = _CURVE_TITLES.get(name, f"loss: {name.replace('_', ' ')}")
            series.setdefault(title, []).append((row[x_unit], row[name]))
    return [
        _build_curve(title, x_unit, np.array(rows))
        for title, rows in series.items()
        if len(rows) > 1
    ]


def _build_curve(title: str, x_unit: str, rows: Any) -> Curve:
    points = " ".join(f"{x:.1f},{100 - y:.1f}" for x, y in _scale_points(rows))
    x_values, y_values = rows.T
    return Curve(
        title, x_unit, points, (int(x_values[0]), int(x_values[-1])), y_values.min(), y_values.max()
    )


def _scale_points(points: Any) -> Any:
    points = points.astype(float) - points.min(axis=0)
    return 100 * points / np.maximum(points.max(axis=0), 1e-12)
