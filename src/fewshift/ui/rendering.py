"""Filling a template, and putting pictures inside a page."""

import base64
import io
import os
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path, PurePath
from typing import Any

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image

from fewshift.data.images import InputImage
from fewshift.utils.errors import InputError, format_count

_MOST_EXACT_PIXELS = 500_000  # PNG is too slow for more


class ShortNames:
    """The end of each path: its folder and name, and as much more as tells it from the others."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._namesakes = defaultdict(set)
        for path in paths:
            self._namesakes[tuple(path.rsplit(os.sep, 2)[-2:])].add(path)

    def __getitem__(self, path: str) -> str:
        parts, length = path.split(os.sep), 2
        others = [each.split(os.sep) for each in self._namesakes[tuple(parts[-2:])] - {path}]
        while any(other[-length:] == parts[-length:] for other in others):
            length += 1
        return PurePath(*parts[-length:]).as_posix()


def render_template(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(kind=template, **values)


def require_own_page(path: Path, template: str) -> None:
    """A page may replace only another of its kind."""
    if not path.exists():
        return
    mark = f'<meta name="generator" content="fewshift {template}">'.encode()
    if not (path.is_file() and mark in path.read_bytes()[:500]):
        raise InputError(f"{path} exists, and is not a page that this command made. Move it.")


def load_resized(picture: InputImage, side: int) -> Image.Image | None:
    """None if the picture can no longer be read."""
    if image := picture.decode(at_least=side):
        image.thumbnail((side, side))
    return image


def encode_image(
    image: Image.Image, quality: int, exact_if_small: bool = False
) -> tuple[bytes, str]:
    """The bytes of a file, and their media type."""
    image.info = {}  # a file's comments are not for publishing
    kind = "png" if exact_if_small and image.width * image.height <= _MOST_EXACT_PIXELS else "jpeg"
    image.save(data := io.BytesIO(), kind, quality=quality, compress_level=1)
    return data.getvalue(), f"image/{kind}"


def make_thumbnail_url(picture: InputImage, side: int) -> str | None:
    return make_image_url(image) if (image := load_resized(picture, side)) else None


def make_image_url(image: Image.Image) -> str:
    return _data_url(*encode_image(image, quality=80))


def _data_url(data: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=ChoiceLoader([PackageLoader(__package__, name) for name in ("templates", "static")]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = lambda share, digits=0: f"{share:.{digits}%}"
    environment.filters["counted"] = format_count
    environment.filters["as_module"] = lambda code: _data_url(code.encode(), "text/javascript")
    return environment
