"""A cached inference pass of a frozen network over images."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fewshift.data.images import InputImage
from fewshift.data.perceptual_hash import SIGNATURE_BYTES
from fewshift.utils.arrays import Floats
from fewshift.utils.cache import CacheTable
from fewshift.utils.errors import translate_memory_errors
from fewshift.utils.parallel import split_chunks
from fewshift.utils.processes import get_process_group
from fewshift.utils.progress import track_progress


@dataclass(frozen=True)
class CachedPass:
    table: CacheTable
    shape: tuple[int, ...]  # output shape per image
    dtype: DTypeLike
    chunk_size: int  # images per cache write
    encode: Callable[[Sequence[InputImage], bool], list[Floats | None]]  # `Engine.encode`
    # Passes with their own cache tables. This many output columns of each are appended.
    appended: Sequence[tuple["CachedPass", int]] = ()

    def fill_cache(self, images: Sequence[InputImage]) -> None:
        deque(self.iterate_features(images, store=True), maxlen=0)

    def iterate_features(
        self, images: Sequence[InputImage], store: bool
    ) -> Iterator[tuple[Sequence[InputImage], NDArray[Any]]]:
        """Yield (images, outputs) in chunks, distributing the chunks across processes."""
        processes = get_process_group()

        def extract_chunk(chunk: Sequence[InputImage]) -> tuple[Floats, list[tuple[bytes, str]]]:
            with translate_memory_errors():
                # This pass runs last, so that its preprocessing determines `image.signature`.
                extras = [
                    other.compute_outputs(chunk, store)[:, :width] for other, width in self.appended
                ]
                results = self.compute_outputs(chunk, store)
                results = np.hstack([results, *extras]) if extras else results
            return results, [(image.signature, image.error) for image in chunk]

        with track_progress("Extracting features", len(images)) as advance:
            for chunk_group in split_chunks(
                list(split_chunks(images, self.chunk_size)), processes.count
            ):
                process_outputs = processes.map(extract_chunk, chunk_group)
                for chunk, (results, metadata) in zip(chunk_group, process_outputs, strict=True):
                    for image, image_metadata in zip(chunk, metadata, strict=True):
                        image.signature, image.error = image_metadata
                    yield chunk, results
                    advance(len(chunk))

    def compute_outputs(self, images: Sequence[InputImage], store: bool) -> NDArray[Any]:
        """Return the outputs for `images`. Unreadable images get zeros and an `error`.

        If `store`, write new outputs to the cache, so that they persist if the run is interrupted.
        """
        results = np.zeros((len(images), *self.shape), self.dtype)
        cached, missing_indices = self.table.get([image.key for image in images if image.key]), []
        for index, image in enumerate(images):
            if image.error:
                continue
            if entry := cached.get(image.key):
                image.signature = entry[-SIGNATURE_BYTES:]
                results[index] = np.ndarray(self.shape, self.dtype, entry)
            else:
                missing_indices.append(index)
        outputs = (
            self.encode([images[index] for index in missing_indices], store)
            if missing_indices
            else []
        )
        new_entries, max_value = {}, np.finfo(results.dtype).max
        for index, result in zip(missing_indices, outputs, strict=True):
            if result is not None and not np.isfinite(result).all():
                images[index].error = "the backbone gives it features that are not finite"
            elif result is not None:
                results[index] = result.clip(-max_value, max_value)
                new_entries[images[index].key] = results[index].tobytes() + images[index].signature
        self.table.put(new_entries if store else {})
        return results
