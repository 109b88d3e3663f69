"""The demo's images: printed digits as the source, and handwritten ones as the target.

The handwriting is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (Alpaydin &
Kaynak, 1998, UCI Machine Learning Repository, CC BY 4.0).
"""

import io
from collections.abc import Iterator
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from sklearn.datasets import load_digits

from fewshift.utils.errors import InputError
from fewshift.utils.files import translate_write_errors

SHOTS = 3
IMAGE_SIZE = 112

_TEST_IMAGE_COUNT = 500
_FILE_IMAGE_SIZE = 64
_COPIES_PER_FONT = 3
_FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSans-BoldOblique"),
    *("DejaVuSansMono", "DejaVuSansMono-Bold", "DejaVuSansMono-Oblique"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "DejaVuSerif-BoldItalic"),
    *("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "STIXGeneralBolIta"),
    *("cmr10", "cmb10", "cmss10", "cmtt10"),
)


def write_images(output_directory: Path) -> None:
    """Write the `source`, `labeled`, `unlabeled` and `test` subdirectories.

    Raise InputError if one of them contains a file that the demo does not generate.
    """
    contents_by_path = {}
    for relative_path, image in (*_generate_printed_digits(), *_generate_handwritten_digits()):
        image.save(buffer := io.BytesIO(), "PNG")
        contents_by_path[output_directory / relative_path] = buffer.getvalue()
    for role in ("source", "labeled", "unlabeled", "test"):
        for path in (output_directory / role).rglob("*"):
            if path.is_file() and path not in contents_by_path and not path.name.startswith("."):
                raise InputError(f"{path} is not the demo's. Choose an empty directory for --out.")
    for path, data in contents_by_path.items():
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def _generate_printed_digits() -> Iterator[tuple[str, Image.Image]]:
    rng = np.random.default_rng(0)
    font_directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    for font_name in _FONTS:
        for digit in "0123456789":
            for copy_index in range(_COPIES_PER_FONT):
                font = ImageFont.truetype(
                    font_directory / f"{font_name}.ttf", int(rng.integers(52, 72))
                )
                left, top, right, bottom = font.getbbox(digit)
                x, y = (
                    rng.uniform(-3, 3, 2)
                    + (_FILE_IMAGE_SIZE - np.array([left + right, top + bottom])) / 2
                )
                image = Image.new("L", (_FILE_IMAGE_SIZE, _FILE_IMAGE_SIZE), 255)
                ImageDraw.Draw(image).text((x, y), digit, fill=0, font=font)
                image = image.rotate(rng.uniform(-10, 10), Image.Resampling.BICUBIC, fillcolor=255)
                yield f"source/{digit}/printed-{font_name}-{copy_index}.png", image


def _generate_handwritten_digits() -> Iterator[tuple[str, Image.Image]]:
    digits = load_digits()
    labeled_counts = [0] * 10
    for rank, index in enumerate(np.random.default_rng(0).permutation(len(digits.target))):
        digit = digits.target[index]
        if rank < _TEST_IMAGE_COUNT:
            subdirectory = f"test/{digit}"
        elif labeled_counts[digit] < SHOTS:
            subdirectory = f"labeled/{digit}"
            labeled_counts[digit] += 1
        else:
            subdirectory = "unlabeled"
        image = Image.fromarray(np.rint(255 - digits.images[index] * 255 / 16).astype(np.uint8))
        image = image.resize((_FILE_IMAGE_SIZE, _FILE_IMAGE_SIZE), Image.Resampling.BICUBIC)
        yield f"{subdirectory}/handwritten-{index:04}.png", image
