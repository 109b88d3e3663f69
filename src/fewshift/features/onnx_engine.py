"""ONNX Runtime inference engine for DINOv2, with batch size 1 and one thread per call."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fewshift.data.images import InputImage
from fewshift.data.preprocessing import Pixels
from fewshift.features.description import EncoderDescription, Weights, hash_weights
from fewshift.features.onnx_session import open_session
from fewshift.utils.arrays import Floats, normalize_rows
from fewshift.utils.cache import CacheFile
from fewshift.utils.errors import FewshiftError
from fewshift.utils.parallel import map_in_threads

# Minimum mean cosine similarity between int8 and float32 features. DINOv2 ViT-S/14 scores 0.99,
# or 0.9 if its first block is also quantized, which reduces accuracy.
_MIN_COSINE_SIMILARITY = 0.975


class OnnxEngine:
    def __init__(self, description: EncoderDescription, weights: Weights, graph: bytes) -> None:
        self._description, self._weights = description, weights
        self._preprocessing, self._session = description.preprocessing, open_session(graph)

    @classmethod
    def open(cls, description: EncoderDescription, weights: Weights) -> "OnnxEngine":
        """The graph is cached, since importing `onnx` and quantizing outlast a short `predict`."""
        entry = CacheFile("graph", description.model_dump(mode="json"))
        if (graph := entry.get()) is None:
            graph = _serialize_graph(description, weights)
            # A saved model is untrusted, and must not fill the entry of other weights.
            if hash_weights(description.architecture, weights) == description.weights_digest:
                with suppress(FewshiftError):  # the cache may be read-only
                    entry.put(graph)
        return cls(description, weights, graph)

    @classmethod
    def build(
        cls, description: EncoderDescription, weights: Weights, skipped_block_count: int = 0
    ) -> "OnnxEngine":
        return cls(
            description, weights, _serialize_graph(description, weights, skipped_block_count)
        )

    def truncate(self, last_blocks: int) -> "OnnxEngine":
        return self.build(self._description, self._weights, last_blocks)

    def encode(self, images: Sequence[InputImage], for_cache: bool) -> list[Floats | None]:
        def encode_image(image: InputImage) -> Floats | None:
            rendered = self._preprocessing.resize_and_crop(image)
            return self.run(rendered[0][None])[0] if rendered else None

        return map_in_threads(encode_image, images)

    def run(self, pixels: Pixels) -> Floats:
        inputs = self._preprocessing.normalize(pixels)
        return np.concatenate([self._session.run(None, {"images": x[None]})[0] for x in inputs])


def _serialize_graph(
    description: EncoderDescription, weights: Weights, skipped_block_count: int = 0
) -> bytes:
    from fewshift.features.onnx_graph import GraphWriter, Shape, make_model
    from fewshift.features.vit_graph import write_frozen_layers, write_vit

    graph = GraphWriter()
    if skipped_block_count:
        output = write_frozen_layers(graph, "images", description, weights, skipped_block_count)
        shape: Shape = [1, None, description.width]
    else:
        output, shape = (
            write_vit(graph, "images", description, weights),
            [1, description.total_width],
        )
    inputs: dict[str, Shape] = {"images": [1, 3, *description.preprocessing.size]}
    return bytes(make_model(graph.build_graph(inputs, {output: shape})).SerializeToString())


def check_int8_fidelity(description: EncoderDescription, weights: Weights) -> bool:
    """Return whether int8 and float32 features agree to within `_MIN_COSINE_SIMILARITY`."""
    pixels = generate_probe_images(description.preprocessing.size, 8)
    reference, quantized = (
        OnnxEngine.build(description.model_copy(update={"precision": precision}), weights).run(
            pixels
        )
        for precision in ("float32", "int8")
    )
    reference, quantized = (
        normalize_rows(features[:, : description.width]) for features in (reference, quantized)
    )
    return bool((reference * quantized).sum(axis=1).mean() >= _MIN_COSINE_SIMILARITY)


def generate_probe_images(size: tuple[int, int], image_count: int) -> Pixels:
    """Return synthetic test images, each with a random polyline.

    Backgrounds alternate between smooth colour noise, a proxy for photographs, and white, which
    has the highest int8 quantization error.
    """
    from PIL import Image, ImageDraw

    rng, images = np.random.default_rng(image_count), []
    for index in range(image_count):
        blobs = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
        image = (
            blobs.resize(size[::-1]) if index % 2 == 0 else Image.new("RGB", size[::-1], "white")
        )
        vertices = rng.random((12, 2)) * size[::-1]
        ImageDraw.Draw(image).line(vertices.ravel().tolist(), "black")
        images.append(np.asarray(image))
    return np.stack(images)
