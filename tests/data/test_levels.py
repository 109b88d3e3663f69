"""Tests of black and white level estimation for 16-bit and floating-point images."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fewshift.data.images import assign_levels, measure_image_levels, scan_images
from fewshift.data.levels import Level, LevelOverrides, ValueRange, measure_levels
from tests.data.decoded import GREY, RGB, assert_close, decode_as_domain, scan_as_domain

WRITERS = {
    "png": lambda file, samples: file.write_bytes(imagecodecs.png_encode(samples)),
    "jp2": lambda file, samples: file.write_bytes(
        imagecodecs.jpeg2k_encode(samples, reversible=True)
    ),
    "ppm": lambda file, samples: file.write_bytes(
        b"P%d 32 24 65535\n" % (3 + samples.ndim) + samples.astype(">u2").tobytes()
    ),
    "tiff": lambda file, samples: tifffile.imwrite(
        file, samples, photometric="rgb" if samples.ndim == 3 else None
    ),
    "lzw": lambda file, samples: tifffile.imwrite(
        file,
        samples,
        photometric="rgb" if samples.ndim == 3 else None,
        compression="lzw",
        byteorder=">",
    ),
}


@pytest.mark.parametrize("reference", [GREY, RGB], ids=["grey", "rgb"])
@pytest.mark.parametrize(
    ("writer", "dtype", "white"),
    [
        *[(writer, np.uint16, white) for writer in WRITERS for white in (65535, 4095)],
        ("png", np.uint16, 255),
        ("tiff", np.int32, 1023),
        ("tiff", np.float32, 1),
        ("tiff", np.float64, 255),
    ],
)
def test_high_bit_depth_images_match_8_bit_references(tmp_path, reference, writer, dtype, white):
    expected_images = [reference // divisor for divisor in range(1, 11)]
    files = [tmp_path / f"{index}.img" for index in range(10)]
    for file, pixels in zip(files, expected_images, strict=True):
        scaled = pixels / 255 * white
        WRITERS[writer](file, (scaled.round() if white > 1 else scaled).astype(dtype))
    for actual, expected in zip(decode_as_domain(*files), expected_images, strict=True):
        assert_close(actual, expected)


def test_nan_and_inf_are_excluded_from_level_estimate():
    pixels = (GREY / 255).astype(np.float32)
    pixels[0, :2] = np.nan, np.inf
    (actual,) = decode_as_domain(Image.fromarray(pixels))
    assert actual[0, :2, 0].tolist() == [0, 255]
    assert_close(actual[1:], GREY[1:])


def test_undetermined_or_clipping_white_level_is_reported():
    dim, bright = scan_images(
        [Image.fromarray(GREY.astype(np.uint16) * gain) for gain in (16, 257)]
    )
    assign_levels([dim], measure_image_levels([dim], LevelOverrides()))
    assign_levels([bright], {"integer": Level(0, 4095)})
    assert "--white-level" in dim.error
    assert "--white-level" in bright.error


@given(
    st.floats(-(2.0**30), 0, width=32),
    st.floats(0, 2.0**30, width=32),
    st.sampled_from(["integer", "float"]),
)
def test_estimated_level_contains_span_and_preserves_contrast(low, high, kind):
    span = ValueRange(kind, low, high)
    level = measure_levels([span] * 10, LevelOverrides())[kind]
    assert level.contains_span(span)
    assert high == 0 or high > level.white / 4


@pytest.mark.parametrize(
    ("dtype", "white", "value", "patch_size", "has_no_data_tag"),
    [
        (np.float32, 1, -9999, 4, True),
        (np.float32, 1, -3.4028235e38, 4, True),
        (np.float32, 1, -9999, 4, False),
        (np.uint16, 1023, 2000, 4, True),
        (np.int16, 1023, -32768, 20, False),
        (np.uint16, 1023, 65535, 1, False),
    ],
)
@pytest.mark.parametrize("corrupted_count", [1, 10])
def test_no_data_and_hot_pixels_are_excluded_from_level_estimate(
    tmp_path, dtype, white, value, patch_size, has_no_data_tag, corrupted_count
):
    files = [tmp_path / f"{index}.tif" for index in range(10)]
    for index, file in enumerate(files):
        samples = (GREY / 255 * white).astype(dtype)
        if index < corrupted_count:
            samples[2 : 2 + patch_size, :patch_size] = value
        tags = [(42113, "s", 0, str(value), True)] if has_no_data_tag else []
        tifffile.imwrite(file, samples, extratags=tags)
    for actual in decode_as_domain(*files):
        assert_close(actual[:, 20:], GREY[:, 20:], tolerance=1)


@pytest.mark.parametrize(
    "samples",
    [29315 + 2 * GREY.astype(np.uint16), 293 + GREY / 50, GREY / 50 - 40],
    ids=["centikelvin", "kelvin", "below freezing"],
)
def test_narrow_range_with_large_offset_preserves_contrast(samples):
    for actual in decode_as_domain(*[samples] * 10):
        assert_close(actual, GREY, tolerance=6)


def test_outlier_image_is_rejected_and_excluded_from_level_estimate():
    samples_12_bit = (GREY / 255 * 4095).astype(np.uint16)
    *inliers, outlier = scan_as_domain(*[samples_12_bit] * 10, GREY.astype(np.uint16) * 257)
    assert {(image.level, image.error) for image in inliers} == {((0, 4095), "")}
    assert "--white-level" in outlier.error


def test_explicit_levels_apply_to_single_image():
    (actual,) = decode_as_domain(1000 + 2 * GREY.astype(np.uint16), black=1000, white=1510)
    assert_close(actual, GREY)


def test_levels_that_remove_contrast_are_rejected():
    images = scan_as_domain(*[29315 + 2 * GREY.astype(np.uint16)] * 10, white=65535)
    assert all("nearly flat" in image.error for image in images)
