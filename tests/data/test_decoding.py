import io
import struct
import sys

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

from fewshift.data.formats import is_image
from fewshift.data.images import scan_images
from tests.data.decoded import GREY, RGB, assert_close, decode_as_domain, get_decode_error


@pytest.mark.parametrize("name", ["image.JPG", "image.png", "image.dat", "image"])
@pytest.mark.parametrize(
    "image_format", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "AVIF", "HEIF", "PPM", "JPEG2000"]
)
def test_format_is_detected_regardless_of_extension(tmp_path, image_format, name):
    if image_format == "HEIF":
        pillow_heif.from_pillow(Image.fromarray(RGB)).save(tmp_path / name, quality=95)
    else:
        Image.fromarray(RGB).save(tmp_path / name, image_format)
    assert is_image(str(tmp_path / name))
    assert_close(decode_as_domain(tmp_path / name)[0], RGB, tolerance=6)


def test_heic_error_names_missing_extra(tmp_path, monkeypatch):
    pillow_heif.from_pillow(Image.fromarray(RGB)).save(tmp_path / "a.heic")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    assert "'heic' extra" in get_decode_error(tmp_path / "a.heic")


TRANSFORM_BY_ORIENTATION = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}


@pytest.mark.parametrize("orientation", TRANSFORM_BY_ORIENTATION)
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "16bit.png", "16bit.tif"])
def test_exif_orientation_is_applied_once_to_files_and_pil_images(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    pixels = GREY.astype(np.uint16) * 257 if "16bit" in name else GREY
    Image.fromarray(pixels).save(tmp_path / name, exif=exif)
    pil_image = Image.open(io.BytesIO((tmp_path / name).read_bytes()))
    for image in [*decode_as_domain(tmp_path / name, pil_image), *decode_as_domain(pil_image)]:
        assert_close(image, TRANSFORM_BY_ORIENTATION[orientation](GREY), tolerance=2)


@pytest.mark.parametrize("kind", ["RGBA", "LA", "palette", "GIF", "colour key", "16-bit"])
def test_transparency_is_composited_on_white(tmp_path, kind):
    alpha = np.where(GREY < 100, 0, 255).astype(np.uint8)
    file = tmp_path / "a.png"
    if kind in ("RGBA", "LA"):
        Image.fromarray(np.dstack([GREY, alpha])).convert(kind).save(file)
    elif kind == "16-bit":
        file.write_bytes(imagecodecs.png_encode(np.dstack([GREY, alpha]).astype(np.uint16) * 257))
    else:
        image = Image.fromarray(GREY * (alpha > 0)).convert("L" if kind == "colour key" else "P")
        image.save(file, "GIF" if kind == "GIF" else "PNG", transparency=0)
    assert_close(decode_as_domain(file)[0], np.where(alpha, GREY, 255))


@pytest.mark.parametrize(("mode", "name"), [("L", "a.png"), ("CMYK", "a.jpg"), ("CMYK", "a.tif")])
def test_greyscale_and_cmyk_preserve_contrast(tmp_path, mode, name):
    Image.fromarray(GREY).convert("RGB").convert(mode).save(tmp_path / name)
    assert_close(decode_as_domain(tmp_path / name)[0], GREY, tolerance=2)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.bmp"])
def test_one_bit_images_decode_to_0_and_255(tmp_path, name):
    Image.fromarray(GREY > 99).save(tmp_path / name)
    assert_close(decode_as_domain(tmp_path / name)[0], (GREY > 99) * 255)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF"])
@pytest.mark.parametrize("proportion", [0, 0.02, 0.7])
def test_truncated_file_reports_decode_error(tmp_path, image_format, proportion):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(buffer := io.BytesIO(), image_format)
    (tmp_path / "a.jpg").write_bytes(buffer.getvalue()[: int(proportion * buffer.tell())])
    assert get_decode_error(tmp_path / "a.jpg")


def test_file_modified_after_hashing_is_rejected(tmp_path):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    (image,) = scan_images([str(tmp_path / "a.png")])
    Image.fromarray(RGB).save(tmp_path / "a.png")
    assert image.decode(min_side=64) is None
    assert "modified" in image.error


def encode_jpeg(pixels, **options):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=95, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "field",
    [(282, 2, 3, b"72\0\0"), (282, 10, 1, struct.pack("<I", 38)), (283, 5, 9, b"\xff" * 4)],
    ids=["resolution as text", "zero denominator", "offset out of bounds"],
)
def test_malformed_exif_field_does_not_affect_pixels_or_orientation(tmp_path, field):
    fields = b"".join(struct.pack("<HHI4s", *entry) for entry in [(274, 3, 1, b"\6\0\0\0"), field])
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + fields + struct.pack("<Iii", 0, -1, 0)
    (tmp_path / "a.jpg").write_bytes(encode_jpeg(np.rot90(GREY), exif=exif))
    assert_close(decode_as_domain(tmp_path / "a.jpg")[0], GREY, tolerance=2)


def make_writer(image_format, **options):
    return lambda file: Image.fromarray(GREY).save(file, image_format, **options)


EDGE_CASE_WRITERS = {
    "no end marker": lambda file: file.write_bytes(encode_jpeg(GREY)[:-2]),
    "progressive, no end": lambda file: file.write_bytes(encode_jpeg(GREY, progressive=True)[:-2]),
    "trailing bytes": lambda file: file.write_bytes(encode_jpeg(GREY) + b"appended video"),
    "Latin-1 XMP": make_writer("JPEG", quality=95, xmp=b"<x:xmpmeta>caf\xe9</x:xmpmeta>"),
    "several frames": make_writer("MPO", save_all=True, append_images=[Image.new("L", (8, 8))]),
    "large profile": make_writer("PNG", icc_profile=bytes(1_200_000)),
    "PGM": make_writer("PPM"),
    "PGM as text": lambda file: file.write_text(f"P2 32 24 255 {' '.join(map(str, GREY.flat))}\n"),
    "raw JPEG 2000 codestream": make_writer("JPEG2000", no_jp2=True),
}


@pytest.mark.parametrize("case", EDGE_CASE_WRITERS)
def test_valid_edge_case_files_are_decoded(tmp_path, case):
    EDGE_CASE_WRITERS[case](tmp_path / "a.img")
    assert_close(decode_as_domain(tmp_path / "a.img")[0], GREY, tolerance=2)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "mode"),
    [*[("a.tif", mode) for mode in ("P", "1", "CMYK", "RGB")], ("a.png", "P"), ("a.jpg", "RGB")],
)
def test_pillow_pixel_limit_warning_is_suppressed(tmp_path, monkeypatch, name, mode):
    Image.fromarray(GREY > 127).convert(mode).save(tmp_path / name)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 500)
    assert_close(decode_as_domain(tmp_path / name)[0], (GREY > 127) * 255, tolerance=3)


@pytest.mark.parametrize("name", ["a.dcm", "a.dicom", "IM0001", "a.png"])
def test_dicom_is_listed_and_reported_as_unsupported(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(128) + b"DICM" + bytes(99))
    assert is_image(str(tmp_path / name))
    assert "DICOM files are not supported" in get_decode_error(tmp_path / name)


@pytest.mark.parametrize("name", ["a.dng", "a.NEF", "renamed.tif"])
def test_camera_raw_with_thumbnail_is_rejected(tmp_path, name):
    with tifffile.TiffWriter(tmp_path / name) as writer:
        writer.write(RGB, subifds=1, subfiletype=1)
        writer.write(GREY.astype(np.uint16), photometric="cfa")
    assert "camera raw files are not supported" in get_decode_error(tmp_path / name)
