"""The serializable encoder specification, used as the feature cache key and saved with a model."""

import hashlib
import json
import re
from typing import Annotated, Any, Literal, Self

from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from fewshift.data.preprocessing import Preprocessing
from fewshift.options.encoder import Precision
from fewshift.utils.errors import InputError
from fewshift.utils.limits import MAX_ENSEMBLE_SIZE, MAX_FEATURES, MAX_IMAGE_SIDE

Weights = dict[str, NDArray[Any]]
EngineName = Literal["pytorch", "onnxruntime"]

MAX_TILE_COUNT = 16
DINOV2_NAME_PATTERN = re.compile(r"vit_(small|base|large)_patch14(_reg4)?_dinov2(\.\w+)?")


class EncoderDescription(BaseModel):
    """An encoder specification.

    A feature vector is the backbone's `width` outputs followed by 2 statistics per pooled block.
    """

    model_config = ConfigDict(
        frozen=True,
        allow_inf_nan=False,
        defer_build=True,
        serialize_by_alias=True,
        validate_by_name=True,
    )

    architecture: dict[str, Any]  # see `networks/backbone.py`
    weights_digest: str
    preprocessing: Annotated[Preprocessing, Field(alias="view")]
    width: Annotated[int, Field(gt=0, le=MAX_FEATURES * MAX_ENSEMBLE_SIZE)]
    # 1-based indices of the blocks whose patch token mean and standard deviation are appended.
    pooled_blocks: Annotated[tuple[PositiveInt, ...], Field(max_length=8)]
    engine: EngineName
    precision: Precision

    @model_validator(mode="after")
    def _validate_limits(self) -> Self:
        architecture, preprocessing = self.architecture, self.preprocessing
        if (
            not all(0 < side <= MAX_IMAGE_SIDE for side in preprocessing.size)
            or min(preprocessing.std) <= 0
        ):
            raise ValueError(
                f"view.size needs sides of 1 to {MAX_IMAGE_SIDE} and view.std must be positive; "
                f"got size={preprocessing.size}, std={preprocessing.std}"
            )
        if "graph" not in architecture and not re.fullmatch(
            r"[\w.]+", str(architecture.get("timm"))
        ):
            raise ValueError(
                "architecture is neither a timm name nor a traced graph; "
                f"got timm={architecture.get('timm')!r:.60}"
            )
        if architecture.get("copies", 1) not in range(1, MAX_ENSEMBLE_SIZE + 1):
            raise ValueError(
                f"architecture.copies={architecture['copies']!r:.60} is out of range: "
                f"the minimum is 1 and the limit is {MAX_ENSEMBLE_SIZE} copies"
            )
        if architecture.get("image_size") not in (None, list(preprocessing.size)):
            raise ValueError(
                f"architecture.image_size={architecture['image_size']!r:.60} is "
                f"another size than the view's, view.size={preprocessing.size}"
            )
        if self.pooled_blocks and not is_dinov2(architecture):
            raise ValueError(f"pooled_blocks={self.pooled_blocks} requires a DINOv2 architecture")
        return self

    @property
    def total_width(self) -> int:
        return self.width * (1 + 2 * len(self.pooled_blocks))


class Tiling(BaseModel):
    """With the backbone's `EncoderDescription`, this specifies a frame's patch tokens."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    rows: PositiveInt
    columns: PositiveInt
    block: PositiveInt  # 1-based index of the block whose output is used
    # The weight, in each token, of the mean of the 3x3 patches around it.
    smoothing: Annotated[float, Field(ge=0, le=1)] = 0

    @model_validator(mode="after")
    def _validate_tile_count(self) -> Self:
        if self.rows * self.columns > MAX_TILE_COUNT:
            raise ValueError(
                f"{self.rows}x{self.columns} tiles exceed the limit of {MAX_TILE_COUNT}"
            )
        return self


def is_dinov2(architecture: dict[str, Any]) -> bool:
    """Return whether `architecture` is a single DINOv2, which can run without PyTorch."""
    return (
        bool(DINOV2_NAME_PATTERN.fullmatch(str(architecture.get("timm"))))
        and "copies" not in architecture
    )


def require_dinov2(description: EncoderDescription, purpose: str) -> None:
    if not is_dinov2(description.architecture):
        name = description.architecture.get("timm", "a custom module")
        raise InputError(f"{purpose} needs a single DINOv2 as --backbone; got {name}.")


def select_pooled_blocks(depth: int) -> tuple[int, int]:
    return depth * 3 // 4, depth - 1


def hash_weights(architecture: dict[str, Any], weights: Weights) -> str:
    digest = hashlib.sha256(json.dumps(architecture, sort_keys=True).encode())
    for name in sorted(weights):
        digest.update(weights[name].reshape(-1).data)
    return digest.hexdigest()
