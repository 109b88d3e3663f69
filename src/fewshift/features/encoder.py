"""The encoder: cached feature extraction that creates its engine only on a cache miss."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from fewshift.data.images import InputImage
from fewshift.data.preprocessing import Pixels
from fewshift.features.cached_pass import CachedPass
from fewshift.features.description import EncoderDescription, Weights, require_dinov2
from fewshift.utils.arrays import Floats
from fewshift.utils.cache import CacheTable
from fewshift.utils.errors import InputError

# Images per cache write. Each value is a multiple of the device's batch size.
_CHUNK_SIZES = {"pytorch": 32, "onnxruntime": 128, "gpu": 512}


class Engine(Protocol):
    def encode(self, images: Sequence[InputImage], for_cache: bool) -> list[Floats | None]:
        """Return each image's features, or None with the error message in its `error`."""

    def run(self, pixels: Pixels) -> Floats:
        """Return the features of a batch of resized uint8 images."""

    def truncate(self, last_blocks: int) -> "Engine":
        """Return an engine that omits the last `last_blocks` blocks."""


class Encoder:
    """`description`, `weights` and `engine` are those of the first backbone.

    A feature row is that backbone's features, followed by the output of each of `extra_encoders`
    without its patch statistics.
    """

    extra_encoders: Sequence["Encoder"] = ()

    def __init__(
        self,
        description: EncoderDescription,
        weights: Weights,
        device: str,
        engine: Engine | None = None,
        bfloat16_if_native: bool = False,
    ) -> None:
        """Create an encoder.

        If `bfloat16_if_native`, use bfloat16 on hardware that supports it, and float32 otherwise.
        """
        self._bfloat16_if_native = bfloat16_if_native
        self.description, self.weights, self.device = description, weights, device
        if engine:
            self.engine = engine

    def __getstate__(self) -> dict[str, object]:
        """An engine holds a native session that cannot be pickled, and is rebuilt on demand."""
        return {name: value for name, value in vars(self).items() if name != "engine"}

    @cached_property
    def engine(self) -> Engine:
        description = self.description
        if description.engine == "onnxruntime":
            from fewshift.features.onnx_engine import OnnxEngine

            return OnnxEngine.open(description, self.weights)
        from fewshift.networks.backbone import Backbone
        from fewshift.networks.engine import TorchEngine
        from fewshift.networks.hardware import Hardware

        precision = "auto" if self._bfloat16_if_native else description.precision
        hardware = Hardware.select(self.device, precision)
        backbone = Backbone.from_description(
            description.architecture, self.weights, description.preprocessing, hardware
        )
        return TorchEngine(backbone, description.pooled_blocks)

    @property
    def components(self) -> list["Encoder"]:
        """The encoder of each backbone, starting with this one."""
        return [self, *self.extra_encoders]

    @property
    def extra_widths(self) -> tuple[int, ...]:
        return tuple(encoder.description.width for encoder in self.extra_encoders)

    @property
    def total_width(self) -> int:
        return self.description.total_width + sum(self.extra_widths)

    def require_heatmaps(self) -> None:
        """Raise `InputError` unless a head on these features has a faithful heat map."""
        require_dinov2(self.description, "A faithful heat map")
        if self.extra_encoders:
            raise InputError(
                f"A faithful heat map needs a single --backbone; got {len(self.components)}."
            )

    def get_features(self, images: Sequence[InputImage], store: bool) -> Floats:
        rows, start = np.empty((len(images), self.total_width), np.float32), 0
        for chunk, features in self.iterate_features(images, store):
            rows[start : (start := start + len(chunk))] = features
        return rows

    def iterate_features(
        self, images: Sequence[InputImage], store: bool
    ) -> Iterator[tuple[Sequence[InputImage], Floats]]:
        """Yield (images, features) in chunks. See `CachedPass.compute_outputs` for `store`."""
        return self._open_feature_pass().iterate_features(images, store)

    def _open_feature_pass(self) -> CachedPass:
        return CachedPass(
            CacheTable("features", self.cache_key),
            (self.description.total_width,),
            np.float32,
            self._chunk_size,
            lambda chunk, for_cache: self.engine.encode(chunk, for_cache),
            [(each._open_feature_pass(), each.description.width) for each in self.extra_encoders],
        )

    def open_activation_pass(
        self, last_blocks: int, sample_pixels: Pixels
    ) -> tuple[CachedPass, Floats]:
        """Return a cached pass through the frozen layers, and its output for `sample_pixels`.

        The activations are large, so they are cached in float16.
        """
        engine = self.engine.truncate(last_blocks)
        table, output = (
            CacheTable("trunk", [self.cache_key, last_blocks]),
            engine.run(sample_pixels),
        )
        return CachedPass(
            table, output.shape[1:], np.float16, self._chunk_size, engine.encode
        ), output

    @property
    def cache_key(self) -> object:
        return self.description.model_dump(mode="json", exclude_defaults=True)

    @property
    def _chunk_size(self) -> int:
        return _CHUNK_SIZES[self.description.engine if self.device == "cpu" else "gpu"]
