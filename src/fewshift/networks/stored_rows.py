"""Per-image arrays, preloaded on the device if they fit and otherwise read from disk."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from fewshift.data.images import InputImage
from fewshift.networks.hardware import Hardware, copy_to_device
from fewshift.networks.image_sets import Indices
from fewshift.utils.errors import InputError
from fewshift.utils.parallel import split_chunks

_LOAD_CHUNK_SIZE = 256


class StoredRows:
    def __init__(
        self,
        images: Sequence[InputImage],
        read_rows: Callable[[Sequence[InputImage]], NDArray[Any]],
        hardware: Hardware,
    ) -> None:
        self._images, self._read_rows, self._hardware = images, read_rows, hardware

    def __getitem__(self, indices: Indices) -> Tensor:
        if self._preloaded is None:
            return self._load_rows([self._images[index] for index in indices])
        return self._preloaded.index_select(0, copy_to_device(indices, self._hardware.device))

    @cached_property
    def _preloaded(self) -> Tensor | None:
        first_row, image_count = self._load_rows(self._images[:1]), len(self._images)
        if image_count * first_row.nbytes > self._hardware.get_memory_budget():
            return None
        all_rows = first_row.new_empty(image_count, *first_row.shape[1:])
        chunks = zip(
            all_rows.split(_LOAD_CHUNK_SIZE),
            split_chunks(self._images, _LOAD_CHUNK_SIZE),
            strict=True,
        )
        for destination, images in chunks:
            destination.copy_(self._load_rows(images))
        return all_rows

    def _load_rows(self, images: Sequence[InputImage]) -> Tensor:
        rows = self._read_rows(images)
        if unreadable_image := next((image for image in images if image.error), None):
            raise InputError(
                f"{unreadable_image.name} can no longer be read: {unreadable_image.error}."
            )
        return copy_to_device(rows, self._hardware.device)
