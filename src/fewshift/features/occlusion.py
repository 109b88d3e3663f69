"""Heat maps for any head on DINOv2: the drop in a score when a window of patches is masked.

All windows share one forward pass. Each has a copy of the class token that cannot attend to it,
and patch statistics that omit it. The patch tokens themselves are not recomputed.
"""

from collections.abc import Callable

import numpy as np

from fewshift.data.preprocessing import Pixels
from fewshift.features.encoder import Encoder
from fewshift.features.onnx_graph import GraphWriter, Shape, make_model
from fewshift.features.onnx_session import open_session
from fewshift.features.vit_graph import PATCH_SIZE, write_masked_vit
from fewshift.utils.arrays import Floats

_WINDOW_RADIUS = 1  # in patches


class OcclusionMapper:
    """Runs in float32 on the CPU, because int8's rounding errors exceed a window's effect."""

    def __init__(self, encoder: Encoder) -> None:
        description = encoder.description
        encoder.require_heatmaps()
        self._preprocessing = description.preprocessing
        self._grid = [side // PATCH_SIZE for side in self._preprocessing.size]
        positions = np.indices(self._grid).reshape(2, -1).T
        distances = np.abs(positions[:, None] - positions).max(axis=2)
        # The first mask hides nothing. No window may hide a small grid entirely.
        radius = _WINDOW_RADIUS if max(self._grid) > 2 * _WINDOW_RADIUS + 1 else 0
        is_visible = np.vstack([np.ones(len(positions), bool), distances > radius])
        graph = GraphWriter()
        features = write_masked_vit(graph, "images", description, encoder.weights, is_visible)
        inputs: dict[str, Shape] = {"images": [1, 3, *self._preprocessing.size]}
        model = make_model(graph.build_graph(inputs, {features: [None, description.total_width]}))
        self._session = open_session(model.SerializeToString())

    def compute_masked_features(self, pixels: Pixels) -> Floats:
        """Return the features of one resized image, and then those without each window."""
        inputs = {"images": self._preprocessing.normalize(pixels[None])}
        return np.asarray(self._session.run(None, inputs)[0])

    def compute_map(self, pixels: Pixels, score: Callable[[Floats], Floats]) -> Floats:
        """Return a value for each patch. `score` maps feature rows to a class's log odds."""
        scores = score(self.compute_masked_features(pixels))
        return np.asarray(scores[0] - scores[1:]).reshape(self._grid)
