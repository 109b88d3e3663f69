"""Converting the `images` argument of a model's methods to scanned images."""

import io
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from fewshift.data.decoding import Content
from fewshift.data.images import InputImage, assign_levels, measure_image_levels, scan_images
from fewshift.data.levels import LevelOverrides, Levels
from fewshift.data.listing import Lister, to_absolute_path
from fewshift.options.frames import is_frame
from fewshift.utils.errors import InputError
from fewshift.utils.files import PathLike
from fewshift.utils.progress import log

OneImage = PathLike | Content | IO[bytes]
Images = OneImage | Iterable[OneImage]

# Decoding these from their bytes differs from Pillow's default: by DCT scaling, and in 16 bits.
_FORMATS_READ_AS_BYTES = ("JPEG", "MPO", "PNG")


def scan_with_levels(
    images: Images, model_levels: Levels, given: LevelOverrides
) -> list[InputImage]:
    """List and hash `images`. Those of more than 8 bits get `model_levels`, unless `given`."""
    scanned = scan_images(list_sources(images))
    measured = measure_image_levels(scanned, given)
    levels = measured | model_levels
    for kind, level in measured.items():
        stored = model_levels.get(kind, level)
        if given != LevelOverrides():
            black = stored.black if given.black is None else given.black
            levels[kind] = stored._replace(black=black, white=given.white or stored.white)
        elif kind not in model_levels:
            log.warning(
                "The model has no levels for %s images of more than 8 bits, so they are "
                "measured on these: black is %g and white is %g.",
                *(kind, *level),
            )
        elif level.white - level.black < (stored.white - stored.black) / 8:
            log.warning(
                "These images span only %g to %g, and the model takes %g as black and %g as "
                "white. If they come from another camera, set --black-level and --white-level.",
                *(*level, *stored),
            )
    assign_levels(scanned, levels)
    return scanned


def list_sources(images: Any) -> list[str | Content]:
    """Return the absolute path or a copy of the content of each image."""
    if isinstance(images, str | os.PathLike) or is_frame(images):
        return [row.path for row in Lister().read_rows(images, labeled=False)]
    is_batch = isinstance(images, np.ndarray) and (images.ndim == 4 or images.dtype.kind in "UO")
    is_buffer = isinstance(images, bytes | bytearray | memoryview | np.ndarray)
    if ((is_buffer or hasattr(images, "read")) and not is_batch) or not isinstance(
        images, Iterable
    ):
        images = [images]
    return [_snapshot_image(image) for image in images]


def _snapshot_image(image: Any) -> str | Content:
    """Copy any mutable content, since an iterator or a camera may reuse it for the next frame."""
    if isinstance(image, str | os.PathLike):
        return to_absolute_path(image)
    if isinstance(image, np.ndarray):
        return image.copy()
    if isinstance(image, Image.Image):
        return _read_original_file(image) or _copy_pixels(image)
    content = image.read() if hasattr(image, "read") else image
    if not isinstance(content, bytes | bytearray | memoryview):
        raise InputError(
            "Images must be paths, PIL images, NumPy arrays, bytes or binary files, not "
            f"{type(image).__name__}."
        )
    return bytes(content)


def _copy_pixels(image: Image.Image) -> Image.Image:
    try:
        copy = image.copy()
    except (OSError, ValueError):  # it is damaged or closed, which decoding will report
        return image
    copy.getexif().update(image.getexif())  # a TIFF file's tags are not part of `info`
    return copy


def _read_original_file(image: Image.Image) -> bytes | None:
    """Return the bytes of an opened file whose pixels are unchanged, to decode it as its path."""
    if not (isinstance(image, ImageFile.ImageFile) and image.format in _FORMATS_READ_AS_BYTES):
        return None
    with suppress(OSError, TypeError, ValueError):
        if image.fp:
            position = image.fp.tell()
            image.fp.seek(0)
            data: bytes = image.fp.read()
            image.fp.seek(position)
        else:
            data = Path(os.fsdecode(image.filename)).read_bytes()
        original = type(image)(io.BytesIO(data))
        if (image.tell(), image.size, image.mode) == (0, original.size, original.mode):
            is_unloaded = bool(image.tile)
            is_equal = is_unloaded or original.tobytes() == image.tobytes()
            return data if is_equal and original.getexif() == image.getexif() else None
    return None
