"""Decode any supported image to 8-bit RGB, applying EXIF orientation and removing alpha."""

import importlib
import io
import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from fewshift.data.formats import (
    UNSUPPORTED,
    describe_unsupported,
    detect_format,
    get_format_by_extension,
)
from fewshift.data.levels import Level, ValueRange
from fewshift.data.raster import Raster, check_image_size, suppress_size_warning
from fewshift.utils.limits import MAX_IMAGE_BYTES

Content = bytes | Image.Image | NDArray[Any]

# Plugins are called directly, because `Image.open` also tries some that spawn subprocesses.
_PILLOW_PLUGINS = {
    **{"JPEG": "Jpeg", "PNG": "Png", "BMP": "Bmp", "GIF": "Gif", "WebP": "WebP", "AVIF": "Avif"},
    **{"PPM": "Ppm", "JPEG 2000": "Jpeg2K"},
}
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_ORIENTATION_KEYWORDS = (b"Raw profile type exif", b"XML:com.adobe.xmp")
_PPM_HEADER = re.compile(rb"P[56](?:(?:\s|#[^\n]*\n)+(\d+)){3}\s")  # group 1 is maxval
_JPEG_END_MARKER = b"\xff\xd9"


class DecodeError(Exception):
    """An image cannot be decoded. The message is a clause that gives the reason."""


def read_file(path: str) -> bytes:
    with _translate_decode_errors():
        if not os.path.isfile(path):
            raise DecodeError("it is missing, or a broken link")
        if os.path.getsize(path) > MAX_IMAGE_BYTES:
            raise DecodeError(f"it exceeds the file size limit of {MAX_IMAGE_BYTES // 10**9} GB")
        with open(path, "rb") as file:
            data = file.read()
    # Many camera raw files are TIFF containers whose first page is a thumbnail.
    extension_format = get_format_by_extension(path)
    if extension_format in UNSUPPORTED and detect_format(data) in (None, "TIFF"):
        raise DecodeError(describe_unsupported(extension_format))
    return data


def inspect_image(content: Content) -> ValueRange | None:
    """Validate the header. For more than 8 bits per sample, also decode and return the span."""
    with _translate_decode_errors():
        needs_level, load = _open_image(content)
        return image.measure_span() if needs_level and isinstance(image := load(), Raster) else None


def decode_image(content: Content, level: Level | None, min_size: int) -> Image.Image:
    """Decode to RGB. A JPEG may be downscaled while decoding, to sides >= `min_size` pixels."""
    with _translate_decode_errors():
        source_image = _open_image(content)[1]()
        if isinstance(source_image, Raster):
            image, orientation = source_image.to_8_bit_image(level), source_image.orientation
        elif source_image is content:
            image, orientation = source_image.copy(), _read_orientation(source_image)
        else:
            assert isinstance(content, bytes)
            image = _load_pixels(source_image, content, min_size)
            orientation = _read_orientation(image)
        if image.has_transparency_data:
            background = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(background, image.convert("RGBA"))
        image = image if image.mode == "RGB" else image.convert("RGB")
        return (
            image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
            if orientation in _TRANSPOSE_BY_ORIENTATION
            else image
        )


def _open_image(content: Content) -> tuple[bool, Callable[[], Image.Image | Raster]]:
    """Parse the header. Return whether a `Level` is required, and a function to load the image."""
    if isinstance(content, np.ndarray):
        raster = Raster.from_array(content)
        return raster.colour.dtype != np.uint8, lambda: raster
    if isinstance(content, Image.Image):
        check_image_size(*content.size)
        content.load()  # for a TIFF, this applies the orientation tag and removes it
        image, read_samples = content, None
    elif (format_name := detect_format(content)) == "TIFF":
        from fewshift.data.tiff import open_tiff

        return open_tiff(content)
    else:
        image = _read_header(format_name, content)
        read_samples = _get_high_bit_depth_decoder(format_name, content, image)
    if not read_samples and image.mode.startswith(("I", "F")):
        read_samples = partial(np.asarray, image)
    if read_samples:
        return True, lambda: Raster.from_array(read_samples(), _read_orientation(image))
    return False, lambda: image


def _read_header(format_name: str | None, data: bytes) -> Image.Image:
    if format_name in UNSUPPORTED:
        raise DecodeError(describe_unsupported(format_name))
    if format_name is None:
        raise DecodeError("it is not an image of a supported format")
    if format_name == "HEIC":
        try:
            image_class = importlib.import_module("pillow_heif").HeifImageFile
        except ImportError:
            raise DecodeError("HEIC needs the 'heic' extra: pip install pillow-heif") from None
    else:
        plugin = importlib.import_module(f"PIL.{_PILLOW_PLUGINS[format_name]}ImagePlugin")
        image_class = getattr(plugin, f"{_PILLOW_PLUGINS[format_name]}ImageFile")
    buffer = io.BytesIO(_strip_png_metadata(data) if format_name == "PNG" else data)
    with suppress_size_warning():
        image: Image.Image = image_class(buffer)
    check_image_size(*image.size)
    return image


def _get_high_bit_depth_decoder(
    format_name: str | None, data: bytes, header: Image.Image
) -> Callable[[], NDArray[Any]] | None:
    """Return a decoder for samples of more than 8 bits, which Pillow would truncate, or None."""
    if format_name == "PNG" and data[_PNG_BIT_DEPTH_OFFSET] == 16:
        return lambda: importlib.import_module("imagecodecs").png_decode(data)
    if format_name == "JPEG 2000" and data[data.index(b"\xff\x4f\xff\x51") + 42] & 0x7F >= 8:
        return lambda: importlib.import_module("imagecodecs").jpeg2k_decode(data)
    if format_name == "PPM" and (match := _PPM_HEADER.match(data)) and int(match[1]) > 255:
        shape = header.height, header.width, len(header.getbands())
        return lambda: np.ndarray(shape, ">u2", data, match.end())
    return None


def _strip_png_metadata(png: bytes) -> bytes:
    """Remove the ICC profile and unused text chunks, which Pillow rejects if they are large."""
    chunks, offset = [png[:8]], 8
    while offset + 8 <= len(png):
        length, chunk_type = struct.unpack_from(">I4s", png, offset)
        is_unused_text = chunk_type in (b"zTXt", b"iTXt") and not png.startswith(
            _PNG_ORIENTATION_KEYWORDS, offset + 8
        )
        if chunk_type != b"iCCP" and not is_unused_text:
            chunks.append(png[offset : offset + length + 12])
        offset += length + 12
    return b"".join(chunks)


def _load_pixels(image: Image.Image, data: bytes, min_size: int) -> Image.Image:
    """Load the pixels of `image`, accepting a JPEG that lacks only its end-of-image marker."""

    def load_draft(image: Image.Image) -> Image.Image:
        image.draft(None, (min_size, min_size))
        image.load()
        return image

    try:
        return load_draft(image)
    except OSError:
        if image.format != "JPEG":
            raise
        # If only the marker is missing, padding before an appended marker changes no pixel.
        suffixes = _JPEG_END_MARKER, b"\x5a\xa5" * 32 + _JPEG_END_MARKER
        unpadded, padded = (load_draft(_read_header("JPEG", data + suffix)) for suffix in suffixes)
        if unpadded.tobytes() != padded.tobytes():
            raise
        return unpadded


def _read_orientation(image: Image.Image) -> int:
    with suppress(Exception):  # corrupt EXIF data must not make valid pixels unreadable
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


@contextmanager
def _translate_decode_errors() -> Iterator[None]:
    try:
        yield
    except (DecodeError, MemoryError):
        raise
    except Exception as error:  # decoders raise many exception types on corrupt files
        raise DecodeError(getattr(error, "strerror", None) or str(error) or repr(error)) from error
