"""Reference images with known pixel values, and helpers to decode and compare images."""

import numpy as np
from PIL import Image

from fewshift.data.images import assign_levels, measure_image_levels, scan_images
from fewshift.data.levels import LevelOverrides

GREY = np.linspace(0, 255, 24 * 32).round().astype(np.uint8).reshape(24, 32)
RGB = np.dstack([GREY, 255 - GREY, GREY // 2])


def scan_as_domain(*sources, **level_overrides):
    """Scan `sources` as one domain, so that they share black and white levels."""
    images = scan_images(
        [
            source if isinstance(source, Image.Image | np.ndarray) else str(source)
            for source in sources
        ]
    )
    assign_levels(images, measure_image_levels(images, LevelOverrides(**level_overrides)))
    return images


def decode_as_domain(*sources, **level_overrides):
    images = scan_as_domain(*sources, **level_overrides)
    decoded = [image.decode(min_side=1000) for image in images]
    assert [image.error for image in images] == [""] * len(images)
    return [np.asarray(image).astype(int) for image in decoded]


def get_decode_error(file):
    (image,) = scan_as_domain(file)
    assert image.decode(min_side=64) is None
    return image.error


def assert_close(actual, expected, tolerance=0):
    expected = np.dstack([expected] * 3) if expected.ndim == 2 else expected
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).mean() <= tolerance
