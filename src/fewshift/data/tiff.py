"""Decode the main image of a TIFF file in any channel layout, and reject stacks and volumes."""

import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, TiffImagePlugin
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

from fewshift.data.formats import describe_unsupported
from fewshift.data.raster import Raster, check_image_size, compute_opacity, suppress_size_warning

_ORIENTATION_TAG, _NO_DATA_TAG, _DNG_VERSION_TAG = 274, 42113, 50706
_GREY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_RAW_PHOTOMETRICS = (PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)
_ALPHA_SAMPLE_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_SINGLE_IMAGE_HINT = "save one grey or RGB image in each file"


def open_tiff(data: bytes) -> tuple[bool, Callable[[], Raster | Image.Image]]:
    """Parse the header. Return whether a `Level` is required, and a function to load the image."""
    tiff = TiffFile(io.BytesIO(data))
    page: Any = tiff.pages.first
    ifds = [page, *(page.pages or ())]
    if _DNG_VERSION_TAG in page.tags or any(ifd.photometric in _RAW_PHOTOMETRICS for ifd in ifds):
        raise ValueError(describe_unsupported("camera raw"))
    series: Any = tiff.series[0]
    if page.is_reduced:  # the first page is a thumbnail; use the largest series
        series = max(tiff.series, key=lambda candidate: candidate.size)
        page = series.keyframe
    check_image_size(page.imagewidth, page.imagelength)
    if page.photometric not in (*_GREY_PHOTOMETRICS, PHOTOMETRIC.RGB) or page.bitspersample < 8:
        return False, lambda: _open_with_pillow(data, page.index)
    if page.imagedepth > 1:
        raise ValueError(f"it is a volume of {page.imagedepth} slices; {_SINGLE_IMAGE_HINT}")
    has_channel_pages = _has_page_per_channel(tiff, series, page)
    has_alpha = _has_alpha(page)

    def decode_raster() -> Raster:
        source = series if has_channel_pages else page
        samples = source.asarray(maxworkers=1)
        if channel_axis := next((axis for axis in "CS" if axis in source.axes), None):
            samples = np.moveaxis(samples, source.axes.index(channel_axis), -1)
        return _build_raster(
            samples.reshape(page.imagelength, page.imagewidth, -1), page, has_alpha
        )

    return page.dtype != np.uint8, decode_raster


def _open_with_pillow(data: bytes, page_index: int) -> Image.Image:
    """Open page `page_index` with Pillow: for palette, CMYK, YCbCr and sub-8-bit images."""
    with suppress_size_warning():
        image = TiffImagePlugin.TiffImageFile(io.BytesIO(data))
        image.seek(page_index)
    return image


def _has_page_per_channel(tiff: TiffFile, series: Any, page: Any) -> bool:
    """Return whether each greyscale page is one channel. Raise ValueError for other stacks.

    Colour pages return False, so only the first is decoded.
    """
    if page.photometric not in _GREY_PHOTOMETRICS or page.samplesperpixel > 1:
        return False
    axis_sizes = {
        axis: size
        for axis, size in zip(series.axes, series.shape, strict=True)
        if axis not in "YX" and size > 1
    }
    if list(axis_sizes) == ["C"] and axis_sizes["C"] <= 3:
        return True
    if list(axis_sizes) == ["C"]:
        raise ValueError(f"it has {axis_sizes['C']} channels; {_SINGLE_IMAGE_HINT}")
    sample_count = sum(other.size for other in tiff.series if other.keyframe.shape == page.shape)
    page_count = sample_count // page.size
    if page_count > 1:
        raise ValueError(
            f"it is a stack of {page_count} grey pages, of channels, slices or frames; "
            f"{_SINGLE_IMAGE_HINT}"
        )
    return False


def _has_alpha(page: Any) -> bool:
    """Return whether the last sample is tagged as alpha. Raise ValueError for > 3 grey bands."""
    has_alpha = bool(page.extrasamples) and page.extrasamples[-1] in _ALPHA_SAMPLE_TYPES
    if (
        page.photometric in _GREY_PHOTOMETRICS
        and (band_count := page.samplesperpixel - has_alpha) > 3
    ):
        raise ValueError(
            f"it has {band_count} bands, and none is marked as a colour; {_SINGLE_IMAGE_HINT}"
        )
    return has_alpha


def _build_raster(samples: NDArray[Any], page: Any, has_alpha: bool) -> Raster:
    colour = samples[..., : min(3, samples.shape[2] - has_alpha)]
    alpha = samples[..., -1] if has_alpha else None
    premultiplied = has_alpha and page.extrasamples[-1] == EXTRASAMPLE.ASSOCALPHA
    if alpha is not None and not premultiplied and _is_spectral_band(alpha, colour):
        alpha = None
    if colour.shape[2] == 2:
        colour = np.dstack([colour, np.full_like(colour[..., 0], np.nanmin(colour))])
    no_data = None
    with suppress(TypeError, ValueError):
        no_data = float(page.tags.valueof(_NO_DATA_TAG))
    orientation = page.tags.valueof(_ORIENTATION_TAG, 1)
    zero_is_white = page.photometric == PHOTOMETRIC.MINISWHITE
    return Raster(colour, alpha, orientation, zero_is_white, premultiplied, no_data)


def _is_spectral_band(alpha: NDArray[Any], colour: NDArray[Any]) -> bool:
    """Return whether `alpha` is a spectral band: GIS tools tag near infrared as alpha.

    A real alpha mask is mostly fully transparent or fully opaque.
    """
    opacity = compute_opacity(alpha)
    transparent_count, opaque_count = np.count_nonzero(opacity == 0), np.count_nonzero(opacity == 1)
    partial_alpha = alpha[(opacity > 0) & (opacity < 1)]
    if len(partial_alpha) <= max(min(transparent_count, opaque_count), opaque_count / 10):
        return False
    # A constant alpha is uniform opacity. With a constant colour, alpha is the image content.
    return bool(np.ptp(partial_alpha) and np.ptp(colour, axis=(0, 1)).any())
