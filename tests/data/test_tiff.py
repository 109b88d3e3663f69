"""Tests of TIFF channel layouts, compression, alpha, and rejection of multi-image files."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.data.decoded import GREY, RGB, assert_close, decode_as_domain, get_decode_error

RGB_PLANES = RGB.transpose(2, 0, 1)


@pytest.fixture
def write_tiff(tmp_path):
    def write_samples(samples, **options):
        tifffile.imwrite(tmp_path / "a.tif", samples, **options)
        return tmp_path / "a.tif"

    return write_samples


def make_extra_band_layout(band, extra_sample_type):
    return np.dstack([RGB, band]), {"photometric": "rgb", "extrasamples": [extra_sample_type]}


LAYOUTS = {
    "planar": (RGB_PLANES, {"photometric": "rgb", "planarconfig": "separate"}),
    "grey bands": (RGB, {"photometric": "minisblack", "planarconfig": "contig"}),
    "planar grey bands": (RGB_PLANES, {"photometric": "minisblack", "planarconfig": "separate"}),
    "ImageJ channels": (RGB_PLANES, {"imagej": True, "metadata": {"axes": "CYX"}}),
    "OME channels": (
        RGB_PLANES,
        {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
    ),
    "colour pages": (np.stack([RGB, 255 - RGB]), {"photometric": "rgb"}),
    "infrared": make_extra_band_layout(GREY // 2, "unspecified"),
    "infrared as alpha": make_extra_band_layout(GREY // 2, "unassalpha"),
    "infrared, mostly at its maximum": make_extra_band_layout(GREY.clip(1, 60), "unassalpha"),
    "infrared, mostly saturated": make_extra_band_layout(GREY.clip(1, 85) * 3, "unassalpha"),
    "infrared, mostly no data": make_extra_band_layout(GREY // 2 * (GREY > 200), "unassalpha"),
}


@pytest.mark.parametrize("is_16_bit", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_channel_layouts_decode_to_same_image(write_tiff, layout, is_16_bit):
    samples, options = LAYOUTS[layout]
    file = write_tiff(samples.astype(np.uint16) * 257 if is_16_bit else samples, **options)
    assert_close(decode_as_domain(file)[0], RGB)


@pytest.mark.parametrize("compression", ["webp", "jpeg", "zstd", "jpeg2000", "packbits"])
def test_compressed_tiff_is_decoded(write_tiff, compression):
    assert_close(decode_as_domain(write_tiff(RGB, compression=compression))[0], RGB, tolerance=3)


def test_miniswhite_is_inverted(write_tiff):
    file = write_tiff(GREY.astype(np.uint16) * 257, photometric="miniswhite")
    assert_close(decode_as_domain(file)[0], 255 - GREY)


@pytest.mark.parametrize("is_16_bit", [False, True])
@pytest.mark.parametrize("extra_sample_type", ["unassalpha", "assocalpha"])
@pytest.mark.parametrize(
    "alpha",
    [np.full_like(GREY, 128), (GREY.clip(120, 135) - 120) * 17],
    ids=["constant", "soft edge"],
)
def test_straight_and_premultiplied_alpha_are_composited_on_white(
    write_tiff, alpha, extra_sample_type, is_16_bit
):
    opacity = alpha[..., None] / 255
    samples = np.dstack([RGB * opacity if extra_sample_type == "assocalpha" else RGB, alpha])
    samples = np.rint(samples * 257.0).astype(np.uint16) if is_16_bit else samples.astype(np.uint8)
    (actual,) = decode_as_domain(
        write_tiff(samples, photometric="rgb", extrasamples=[extra_sample_type])
    )
    assert_close(actual, RGB * opacity + 255 * (1 - opacity), tolerance=1)


@pytest.mark.parametrize(("orientation", "quarter_turns"), [(1, 0), (6, -1)])
def test_palette_image_is_decoded_with_orientation(tmp_path, orientation, quarter_turns):
    image = Image.fromarray(RGB).quantize()
    image.save(tmp_path / "a.tif", tiffinfo={274: orientation}, compression="tiff_lzw")
    assert_close(
        decode_as_domain(tmp_path / "a.tif")[0], np.rot90(image.convert("RGB"), quarter_turns)
    )


def test_leading_thumbnail_page_is_skipped(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(RGB[::4, ::4], subfiletype=1)
        file.write(RGB)
    assert_close(decode_as_domain(tmp_path / "a.tif")[0], RGB)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"imagej": True, "metadata": {"axes": "ZYX"}}, "a stack of 5 grey pages"),
        ({"imagej": True, "metadata": {"axes": "CYX"}}, "5 channels"),
        ({"photometric": "minisblack", "metadata": None}, "a stack of 5 grey pages"),
        ({"photometric": "minisblack", "planarconfig": "separate"}, "5 bands"),
    ],
)
def test_stack_or_multiband_error_describes_layout(write_tiff, options, expected_message):
    assert expected_message in get_decode_error(write_tiff(np.stack([GREY] * 5), **options))
