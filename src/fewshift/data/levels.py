"""Estimate the black and white levels of 16-bit and floating-point images.

A 16-bit file often contains 10-, 12- or 14-bit data without declaring it. Per-image normalization
would remove real brightness differences, so the levels are estimated once per domain.
"""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

SampleType = Literal["integer", "float"]

MIN_LEVEL_IMAGE_COUNT = 10  # minimum image count for estimating a white level
_COMMON_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, 65535)
_FULL_RANGE_WHITE_LEVELS = {"integer": (65535,), "float": (1, 255)}
_CLIPPING_TOLERANCE = 0.25  # proportion of the range by which samples may exceed it
_SUBSAMPLE_SIZE = 2**18  # approximate subsample size per image
_TRIM_PROPORTION = 0.001  # trimmed from each tail, to ignore hot and dead pixels
_OUTLIER_FACTOR = 4  # a value this many ranges from the others is an outlier


class ValueRange(NamedTuple):
    """The range of one image's sample values, excluding outliers."""

    kind: SampleType
    low: float
    high: float


class Level(NamedTuple):
    black: float
    white: float

    def contains_span(self, span: ValueRange) -> bool:
        """Return whether `span` is within [black, white], up to `_CLIPPING_TOLERANCE`."""
        margin = _CLIPPING_TOLERANCE * (self.white - self.black)
        return self.black - margin <= span.low and span.high <= self.white + margin


class LevelOverrides(NamedTuple):
    """The user-specified levels. A level that is None is estimated from the images."""

    black: float | None = None
    white: float | None = None


Levels = dict[SampleType, Level]


def compute_span(values: NDArray[Any], kind: SampleType) -> ValueRange:
    """Return the trimmed range of `values`, a 1-D array of finite samples."""
    sorted_values = np.sort(values[:: len(values) // _SUBSAMPLE_SIZE | 1]).astype(np.float64)
    if not len(sorted_values):
        return ValueRange(kind, 0, 0)
    sorted_values = _drop_fill_value(-_drop_fill_value(-sorted_values[::-1])[::-1])
    trim_count = min(max(3, int(_TRIM_PROPORTION * len(sorted_values))), len(sorted_values) // 20)
    low, high = sorted_values[trim_count], sorted_values[-1 - trim_count]
    if low == high:  # the trimmed samples are the only signal on a constant background
        low, high = sorted_values[0], sorted_values[-1]
    return ValueRange(kind, float(low), float(high))


def _drop_fill_value(sorted_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Drop the minimum if it is far below all other values, like a no-data value of -9999."""
    remaining = sorted_values[np.searchsorted(sorted_values, sorted_values[0], "right") :]
    if (
        len(remaining)
        and 0 < _OUTLIER_FACTOR * (remaining[-1] - remaining[0]) < remaining[0] - sorted_values[0]
    ):
        return remaining
    return sorted_values


def measure_levels(spans: Iterable[ValueRange], given: LevelOverrides) -> Levels:
    """Return the level for each sample type in `spans`.

    A type with fewer than `MIN_LEVEL_IMAGE_COUNT` images is omitted, unless `given.white` is set
    or the estimated level is a full range of that type.
    """
    spans_by_kind: dict[SampleType, list[ValueRange]] = {}
    for span in spans:
        spans_by_kind.setdefault(span.kind, []).append(span)
    levels = {}
    for kind, kind_spans in spans_by_kind.items():
        low, high = compute_combined_range(kind_spans)
        level = _estimate_level(low, high, kind, given)
        is_full_range = level.black == 0 and level.white in _FULL_RANGE_WHITE_LEVELS[kind]
        if given.white is not None or len(kind_spans) >= MIN_LEVEL_IMAGE_COUNT or is_full_range:
            levels[kind] = level
    return levels


def compute_combined_range(spans: list[ValueRange]) -> tuple[float, float]:
    """Return the minimum `low` and the maximum `high` of `spans`, excluding outlier images."""
    lows, highs = np.array([span[1:] for span in spans]).T
    low, high = np.quantile(lows, 0.1, method="higher"), np.quantile(highs, 0.9, method="lower")
    max_distance = (
        _OUTLIER_FACTOR * (high - low)
        if high > low and len(spans) >= MIN_LEVEL_IMAGE_COUNT
        else math.inf
    )
    return float(lows[lows >= low - max_distance].min()), float(
        highs[highs <= high + max_distance].max()
    )


def _estimate_level(low: float, high: float, kind: SampleType, given: LevelOverrides) -> Level:
    white = _estimate_white_level(high, kind) if high > 0 else 0.0
    black = -_ceil_to_power_of_two(-low) if low < -_CLIPPING_TOLERANCE * white else 0.0
    if black == white:
        white = _FULL_RANGE_WHITE_LEVELS[kind][0]
    elif 0 < high - low < (white - black) / 4:  # a narrow range, such as temperatures in kelvin
        # Round outwards, so that adding images rarely changes the level and invalidates the cache.
        step = _ceil_to_power_of_two((high - low) / 32)
        black, white = math.floor(low / step) * step, math.ceil(high / step) * step
    if given.white is not None and given.black is None:
        black = (
            -_ceil_to_power_of_two(-low)
            if low < min(0, -_CLIPPING_TOLERANCE * given.white)
            else 0.0
        )
    return Level(
        float(black if given.black is None else given.black),
        float(white if given.white is None else given.white),
    )


def _estimate_white_level(peak: float, kind: SampleType) -> float:
    # Filtering and resampling can make float samples slightly exceed their nominal range.
    tolerance_factor = 1 + _CLIPPING_TOLERANCE if kind == "float" else 1
    candidates = (
        white for white in _COMMON_WHITE_LEVELS if white / 4 < peak <= white * tolerance_factor
    )
    return next(candidates, None) or _ceil_to_power_of_two(peak)


def _ceil_to_power_of_two(value: float) -> float:
    return 2.0 ** math.ceil(math.log2(value))
