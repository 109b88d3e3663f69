"""Batched augmentation, compared with Pillow's per-image operations."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps

from fewshift.data.images import scan_images
from fewshift.data.preprocessing import Preprocessing
from fewshift.networks.augment import OPERATIONS, apply_strong_augmentation, apply_weak_augmentation
from fewshift.networks.hardware import Hardware
from fewshift.networks.pixel_sets import PixelSet, PixelStore
from tests.helpers import list_images, write_set

DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]


def make_enhancer(enhancer_class):
    return lambda image, m: enhancer_class(image).enhance(0.05 + 0.09 * abs(m))


def apply_affine(image, *coefficients):
    return image.transform(image.size, Image.Transform.AFFINE, coefficients)


PILLOW_OPERATIONS = {
    "identity": lambda image, m: image,
    "auto-contrast": lambda image, m: ImageOps.autocontrast(image),
    "equalise": lambda image, m: ImageOps.equalize(image),
    "brightness": make_enhancer(ImageEnhance.Brightness),
    "colour": make_enhancer(ImageEnhance.Color),
    "contrast": make_enhancer(ImageEnhance.Contrast),
    "sharpness": make_enhancer(ImageEnhance.Sharpness),
    "posterise": lambda image, m: ImageOps.posterize(image, 4 + int(0.4 * abs(m))),
    "solarise": lambda image, m: ImageOps.solarize(image, 256 - int(25.6 * abs(m))),
    "rotate": lambda image, m: image.rotate(3 * m),
    "shear x": lambda image, m: apply_affine(image, 1, 0.03 * m, 0, 0, 1, 0),
    "shear y": lambda image, m: apply_affine(image, 1, 0, 0, 0.03 * m, 1, 0),
    "translate x": lambda image, m: apply_affine(image, 1, 0, int(0.03 * m * image.width), 0, 1, 0),
    "translate y": lambda image, m: apply_affine(
        image, 1, 0, 0, 0, 1, int(0.03 * m * image.height)
    ),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_matches_pillow_with_per_image_magnitudes(name, device):
    magnitudes = np.array([1, -3, 7, -9, 9])
    pixels = np.random.default_rng(0).integers(20, 250, (5, 40, 50, 3), np.uint8)
    result = OPERATIONS[name](torch.tensor(pixels, device=device).permute(0, 3, 1, 2), magnitudes)
    assert result.dtype == torch.uint8
    for actual, image, m in zip(result.permute(0, 2, 3, 1).cpu(), pixels, magnitudes, strict=True):
        expected = np.asarray(PILLOW_OPERATIONS[name](Image.fromarray(image), int(m)), int)
        assert (abs(actual.numpy() - expected) > 1).mean() < 0.01


@pytest.mark.parametrize(("flip", "directions"), [(True, {1, -1}), (False, {1})])
def test_weak_augmentation_covers_all_offsets_and_respects_flip(flip, directions):
    images = torch.arange(100).view(10, 10).expand(200, 3, 10, 10)
    rows = apply_weak_augmentation(images, (8, 8), flip, np.random.default_rng(0))[:, 0, 0]
    assert {int(row.min()) for row in rows} == {0, 1, 2, 10, 11, 12, 20, 21, 22}
    assert {int(row[1] - row[0]) for row in rows} == directions


def test_strong_augmentation_applies_cutout_without_mutating_input():
    black_images = torch.zeros(20, 3, 224, 224, dtype=torch.uint8)
    cutout_masks = apply_strong_augmentation(black_images, np.random.default_rng(0))[:, 0] == 127
    assert cutout_masks.sum(dim=(1, 2)).tolist() == [16 * 16] * 20
    assert len({int(mask.flatten().byte().argmax()) for mask in cutout_masks}) == 20
    assert not black_images.any()


def test_strong_augmentation_applies_two_operations_with_probability_half(monkeypatch):
    for name in OPERATIONS:
        monkeypatch.setitem(OPERATIONS, name, lambda images, m: images + 1)
    black_images = torch.zeros(4000, 3, 4, 4, dtype=torch.uint8)
    counts = apply_strong_augmentation(black_images, np.random.default_rng(0))[
        :, 0, 0, 0
    ].bincount()
    apply_probability = 0.5 * 13 / 14  # 1 of the 14 operations is the identity
    assert (counts / 4000).tolist() == pytest.approx(
        [
            (1 - apply_probability) ** 2,
            2 * apply_probability * (1 - apply_probability),
            apply_probability**2,
        ],
        abs=0.03,
    )


@pytest.mark.parametrize("device", DEVICES)
def test_streamed_batches_match_preloaded_batches(tmp_path, device, monkeypatch):
    images = scan_images([str(path) for path in list_images(write_set(tmp_path, 4, seed=0))])
    store = PixelStore(Preprocessing((28, 35), (0.5, 0.5, 0.5), (0.2, 0.2, 0.2), "bilinear"))
    indices, batches = np.array([7, 0, 11, 7]), []
    for memory_budget in (0, 10**9):
        monkeypatch.setattr(
            Hardware, "get_memory_budget", lambda _, memory_budget=memory_budget: memory_budget
        )
        dataset = PixelSet(images, store, Hardware.select(device), flip=True)
        rng = np.random.default_rng(0)
        batches.append(
            [
                dataset.get_unaugmented(indices),
                dataset.augment_weak(indices, rng),
                dataset.augment_strong(indices, rng),
            ]
        )
        assert (dataset._training_pixels._preloaded is None) == (memory_budget == 0)
    torch.testing.assert_close(*batches)


def test_padded_crops_use_reflection_padding():
    images = torch.arange(10, dtype=torch.uint8).expand(400, 3, 10, 10)
    rows = apply_weak_augmentation(images, (8, 8), False, np.random.default_rng(0), padding=0.25)[
        :, 0, 0
    ]
    reflected = [2, 1, *range(10), 8, 7]
    assert set(map(tuple, rows.tolist())) == {
        tuple(reflected[start : start + 8]) for start in range(7)
    }
