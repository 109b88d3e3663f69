import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

from fewshift.data.duplicates import compare_pixels
from fewshift.data.images import scan_images
from tests.data.test_validation import build_dataset
from tests.helpers import write_set, write_task


def write_boards(directory, brightness, rng):
    """Write ten aligned board designs, each with two good and two scratched images."""
    for index in range(40):
        design = np.random.default_rng(index // 4).integers(40, 220, (14, 14, 3), np.uint8)
        image = Image.fromarray(design).resize((224, 224), Image.Resampling.NEAREST)
        label = ["good", "scratched"][index % 2]
        if label == "scratched":
            x, y = rng.integers(12, 195, 2)
            ImageDraw.Draw(image).line([x, y, x + 12, y + 10], "white", 3)
        pixels = np.asarray(image) * brightness + rng.normal(0, 2, (224, 224, 3))
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
            directory / label / f"{index}.jpg"
        )
    return directory


def test_distinct_images_from_fixed_camera_are_not_deduplicated(tmp_path):
    rng, brightness = np.random.default_rng(0), {"source": 1, "labeled": 0.8, "test": 0.8}
    _, sizes = build_dataset(
        {role: write_boards(tmp_path / role, b, rng) for role, b in brightness.items()}
    )
    assert [sizes[role] for role in brightness] == [40, 40, 40]


def test_identical_file_with_conflicting_label_is_reported_and_kept(tmp_path):
    sets = write_task(tmp_path) | {"test": write_set(tmp_path / "test", 1, seed=5)}
    shutil.copy(sets["source"] / "red/0.png", sets["test"] / "blue/copy.png")
    dataset, sizes = build_dataset(sets)
    assert (sizes["source"], [f.kind for f in dataset.findings]) == (30, ["conflicting_labels"])


@pytest.mark.parametrize("scale", [1, 0.6, 2])
def test_reencoded_image_is_duplicate_and_scratched_image_is_not(real_data, tmp_path, scale):
    for path in sorted((real_data / "sites/waste/target").rglob("*.jpg"))[::40]:
        image = Image.open(path).convert("RGB")
        size = round(image.width * scale), round(image.height * scale)
        image.resize(size).save(tmp_path / "copy.jpg", quality=85)
        colour = "black" if image.convert("L").getpixel((20, 20)) > 127 else "white"
        ImageDraw.Draw(image).line([10, 10, 30, 30], colour, 3)
        image.resize(size).save(tmp_path / "scratched.jpg", quality=85)
        paths = path, tmp_path / "copy.jpg", tmp_path / "scratched.jpg"
        original, copy, scratched = scan_images(list(map(str, paths)))
        assert (compare_pixels(original, copy), compare_pixels(original, scratched)) == (
            True,
            False,
        )
