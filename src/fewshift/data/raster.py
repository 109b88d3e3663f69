"""An image as a sample array of any bit depth, for data that Pillow would truncate or reject."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fewshift.data.levels import Level, SampleType, ValueRange, compute_span
from fewshift.utils.limits import MAX_PIXELS

_COMMON_ALPHA_MAXIMA = (1, 255, 1023, 4095, 16383)
_WARNING_FILTERS_LOCK = threading.Lock()  # warning filters are global to the process


@dataclass(frozen=True)
class Raster:
    colour: NDArray[Any]  # (height, width, 1 or 3)
    alpha: NDArray[Any] | None = None
    orientation: int = 1  # EXIF orientation, 1 to 8
    zero_is_white: bool = False
    premultiplied: bool = False
    no_data: float | None = None  # the sample value that marks missing data

    @classmethod
    def from_array(cls, samples: NDArray[Any], orientation: int = 1) -> "Raster":
        """Create a raster from greyscale or RGB `samples`, with an optional last alpha channel."""
        channel_count = samples.shape[2] if samples.ndim == 3 else 1
        if samples.ndim not in (2, 3) or not 1 <= channel_count <= 4 or not samples.size:
            raise ValueError(
                f"its shape is {samples.shape}, and not (height, width) or (height, width, 3)"
            )
        if samples.dtype.kind not in "buif":
            raise ValueError(f"its dtype is {samples.dtype}, and not bool, integer or float")
        check_image_size(samples.shape[1], samples.shape[0])
        samples = np.atleast_3d(samples * np.uint8(255) if samples.dtype == bool else samples)
        if channel_count in (2, 4):
            return cls(samples[..., :-1], samples[..., -1], orientation)
        return cls(samples, None, orientation)

    def measure_span(self) -> ValueRange | None:
        """Return the range of the samples, or None for uint8 samples, which need no level."""
        if self.colour.dtype == np.uint8:
            return None
        values = self._to_float_array()
        kind: SampleType = "float" if self.colour.dtype.kind == "f" else "integer"
        return compute_span(values[np.isfinite(values)], kind)

    def to_8_bit_image(self, level: Level | None) -> Image.Image:
        pixels = self.colour
        if level or self.alpha is not None or self.zero_is_white:
            black, white = level or Level(0, 255)
            with np.errstate(over="ignore"):
                colour = np.nan_to_num((self._to_float_array() - black) / (white - black)).clip(
                    0, 1
                )
            if self.zero_is_white:
                colour = 1 - colour
            if self.alpha is not None:
                colour = np.dstack([colour, self._compute_opacity()])
            pixels = np.rint(colour * 255).astype(np.uint8)
        return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)

    def _to_float_array(self) -> NDArray[Any]:
        """Return the colour samples as unpremultiplied floats, with NaN for missing data."""
        values = self.colour.astype(np.result_type(self.colour.dtype, np.float32))
        if self.no_data is not None and self.colour.dtype != np.uint8:
            with np.errstate(over="ignore"):
                values[np.isclose(values, self.no_data, rtol=1e-6, atol=0)] = np.nan
        if self.premultiplied:
            opacity = self._compute_opacity()[..., None]
            values /= np.where(opacity > 0, opacity, np.nan)
        return values

    def _compute_opacity(self) -> NDArray[Any]:
        assert self.alpha is not None
        return compute_opacity(self.alpha)


def compute_opacity(alpha: NDArray[Any]) -> NDArray[Any]:
    """Normalize `alpha` to the range from 0 (transparent) to 1 (opaque)."""
    values = np.nan_to_num(alpha.astype(np.float32))
    max_alpha = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
    if alpha.dtype != np.uint8 and values.max() in _COMMON_ALPHA_MAXIMA:
        max_alpha = values.max()  # a 16-bit file often contains an 8-bit or 12-bit mask
    return np.clip(values / max_alpha, 0, 1)


def check_image_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"{width:,} x {height:,} pixels exceeds the limit of {MAX_PIXELS // 10**6} megapixels"
        )


@contextmanager
def suppress_size_warning() -> Iterator[None]:
    """Ignore Pillow's DecompressionBombWarning: phone photos exceed its 89-megapixel threshold."""
    warning_filter = warnings.catch_warnings(
        action="ignore", category=Image.DecompressionBombWarning
    )
    with _WARNING_FILTERS_LOCK, warning_filter:
        yield
