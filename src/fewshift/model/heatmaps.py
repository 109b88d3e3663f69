"""A model's heat maps, and drawing one over its image."""

import numpy as np
from PIL import Image

from fewshift.data.images import InputImage
from fewshift.features.encoder import Encoder
from fewshift.features.occlusion import OcclusionMapper
from fewshift.model.head import Head
from fewshift.patches.scorer import PatchScorer
from fewshift.utils.arrays import Floats

_MAX_OPACITY = 0.6
_WEAK_COLOUR, _STRONG_COLOUR = (255, 220, 0), (255, 0, 0)


class HeatmapGenerator:
    """The constructor raises `InputError` if `encoder` has no faithful map."""

    def __init__(
        self, encoder: Encoder, head: Head, class_count: int, patches: PatchScorer | None
    ) -> None:
        self._head, self._class_count = head, class_count
        self._preprocessing = encoder.description.preprocessing
        self._mapper = patches or OcclusionMapper(encoder)
        # A detector's values are relative to its threshold, so a normal image has no red patch.
        self._min_peak = 1 if patches else 1e-6

    def compute_heatmap(self, image: InputImage, class_index: int) -> Floats:
        """Return the evidence for a class at each pixel."""
        return self._compute_map(image, class_index, image.decode_full_size().size)

    def draw_heatmap(
        self, image: InputImage, class_index: int, max_side: int | None = None
    ) -> Image.Image:
        """Return `image`, tinted where the evidence is positive."""
        picture = image.decode_full_size().copy()
        if max_side:
            picture.thumbnail((max_side, max_side))
        heatmap = self._compute_map(image, class_index, picture.size)
        strength = (heatmap / max(heatmap.max(), self._min_peak)).clip(0, 1)
        picture.info = {}  # its metadata may be private
        weak, strong = (Image.new("RGB", picture.size, c) for c in (_WEAK_COLOUR, _STRONG_COLOUR))
        tint = Image.composite(strong, weak, _to_mask(strength))
        return Image.composite(tint, picture, _to_mask(_MAX_OPACITY * strength**2))

    def _compute_map(self, image: InputImage, class_index: int, size: tuple[int, int]) -> Floats:
        """`size` is (width, height)."""
        if isinstance(self._mapper, PatchScorer):
            return resize_map(self._mapper.compute_map(image, class_index), size)

        def compute_log_odds(features: Floats) -> Floats:
            logits = self._head.compute_logits(features)[:, : self._class_count]
            others = np.logaddexp.reduce(np.delete(logits, class_index, axis=1), axis=1)
            return np.asarray(logits[:, class_index] - others)

        rendered = self._preprocessing.resize_and_crop(image)
        image.require_readable()
        assert rendered
        patch_map = self._mapper.compute_map(rendered[0], compute_log_odds)
        return resize_map(patch_map, size, self._preprocessing.centre_crop)


def resize_map(patch_map: Floats, size: tuple[int, int], centre_crop: bool = False) -> Floats:
    """Interpolate `patch_map` to an image's (width, height). A cropped border gets the minimum."""
    width, height = (max(1, round(side * 7 / 8)) if centre_crop else side for side in size)
    image = Image.fromarray(patch_map.astype(np.float32))
    resized = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    margins = [(total // 2, total - total // 2) for total in (size[1] - height, size[0] - width)]
    return np.pad(resized, margins, constant_values=patch_map.min())


def _to_mask(proportions: Floats) -> Image.Image:
    return Image.fromarray((255 * proportions).astype(np.uint8))
