"""Input images identified by content hash, and the parallel scan that creates them."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from fewshift.data import decoding
from fewshift.data.decoding import Content, DecodeError
from fewshift.data.digests import hash_content
from fewshift.data.formats import detect_format
from fewshift.data.levels import (
    MIN_LEVEL_IMAGE_COUNT,
    Level,
    LevelOverrides,
    Levels,
    ValueRange,
    compute_combined_range,
    measure_levels,
)
from fewshift.utils.arrays import Floats
from fewshift.utils.cache import CacheTable
from fewshift.utils.errors import InputError
from fewshift.utils.parallel import map_in_threads, split_chunks
from fewshift.utils.progress import track_progress

_SCAN_CHUNK_SIZE = 256
_MAX_JPEG_SIDE = 2**16
_MIN_RANGE_PROPORTION = 0.025  # of [black, white] that a set's values must cover
_LEVELS_HINT = "set --black-level and --white-level"


@dataclass(slots=True, eq=False)
class InputImage:
    source: str | Content  # a file path or an in-memory image
    digest: str = ""  # hash of the file's bytes; empty for in-memory pixels
    span: ValueRange | None = None  # `span` and `level` are set only for bit depths above 8
    level: Level | None = None
    signature: bytes = b""  # perceptual hash, set by `Preprocessing.render`
    error: str = ""  # error message; empty unless the image is unusable
    features: Floats | None = None  # from an earlier run, in which case the file need not exist

    @property
    def name(self) -> str:
        if isinstance(self.source, bytes):
            return f"<{len(self.source):,} bytes>"
        if isinstance(self.source, np.ndarray):
            return f"<array of shape {self.source.shape}>"
        return self.source if isinstance(self.source, str) else repr(self.source)

    @property
    def key(self) -> str:
        """The cache key of the decoded pixels: the digest and any black and white levels."""
        if self.level and self.digest:
            return f"{self.digest}_{self.level.black}_{self.level.white}"
        return self.digest

    def decode(self, min_side: int) -> Image.Image | None:
        """Return the RGB image. On failure, set `error` and return None."""
        if self.error:
            return None
        try:
            content = self.source
            if isinstance(content, str):
                content = decoding.read_file(content)
                if hash_content(content) != self.digest:
                    raise DecodeError("the file was modified after it was scanned")
            return decoding.decode_image(content, self.level, min_side)
        except DecodeError as error:
            self.error = str(error)
            return None

    def decode_full_size(self) -> Image.Image:
        """Return the RGB image without JPEG draft scaling, or raise `InputError`."""
        decoded = self.decode(_MAX_JPEG_SIDE)
        self.require_readable()
        assert decoded is not None
        return decoded

    def require_readable(self) -> None:
        if self.error:
            raise InputError(f"Cannot read {self.name}: {self.error}.")


def scan_images(sources: Sequence[str | Content]) -> list[InputImage]:
    """Hash each image and validate its header. Corrupt pixel data is detected on decoding."""
    span_cache = CacheTable("spans")
    images = []
    with track_progress("Reading images", len(sources)) as advance:
        for chunk in split_chunks(sources, _SCAN_CHUNK_SIZE):
            images += map_in_threads(lambda source: _scan_image(source, span_cache), chunk)
            advance(len(chunk))
    return images


def _scan_image(source: str | Content, span_cache: CacheTable) -> InputImage:
    image = InputImage(source)
    try:
        content = decoding.read_file(source) if isinstance(source, str) else source
        if isinstance(content, bytes):
            image.digest = hash_content(content)
            if detect_format(content) != "JPEG" and (cached := span_cache.get([image.digest])):
                image.span = ValueRange(*json.loads(cached[image.digest]))
        image.span = image.span or decoding.inspect_image(content)
    except DecodeError as error:
        image.error = str(error)
    return image


def cache_spans(images: Iterable[InputImage]) -> None:
    """Cache each image's span, so that later scans do not decode the image to compute it."""
    spans = {image.digest: json.dumps(image.span).encode() for image in images if image.span}
    cached = (table := CacheTable("spans")).get(list(spans))
    table.put({digest: span for digest, span in spans.items() if digest not in cached})


def measure_image_levels(images: Iterable[InputImage], overrides: LevelOverrides) -> Levels:
    return measure_levels((image.span for image in images if image.span), overrides)


def assign_levels(images: Sequence[InputImage], levels: Levels) -> None:
    """Set `level` on each image with a span, and `error` if the level is missing or invalid."""
    low_contrast_kinds = set()
    for kind, (black, white) in levels.items():
        spans = [image.span for image in images if image.span and image.span.kind == kind]
        if len(spans) >= MIN_LEVEL_IMAGE_COUNT:
            low, high = compute_combined_range(spans)
            if min(high, white) - max(low, black) < _MIN_RANGE_PROPORTION * (white - black):
                low_contrast_kinds.add(kind)
    for image in images:
        if (span := image.span) is None:
            continue
        level = image.level = levels.get(span.kind)
        range_text = f"its {span.kind} values range from {span.low:g} to {span.high:g}"
        if level is None:
            image.error = (
                f"{range_text}, and estimating the white level requires at least "
                f"{MIN_LEVEL_IMAGE_COUNT} such images: set --white-level"
            )
        elif (
            level.white <= level.black
            or not level.contains_span(span)
            or span.kind in low_contrast_kinds
        ):
            consequence = (
                ", so all images would be nearly flat" if span.kind in low_contrast_kinds else ""
            )
            image.error = (
                f"{range_text}, but the black level is {level.black:g} and the white level is "
                f"{level.white:g}{consequence}: {_LEVELS_HINT}"
            )
