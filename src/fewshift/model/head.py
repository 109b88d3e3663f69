"""A model's head: from features to a logit for each class, in NumPy.

`export` runs this same code on symbolic tensors, so it uses only the operations that they have.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fewshift.sla.equations import FEATURE_LENGTH, compute_protonet_logits
from fewshift.solvers.embedding import Block, embed
from fewshift.solvers.linear import Linear
from fewshift.utils.arrays import Floats, normalize_rows, softmax

Tensors = Mapping[str, Any]
# The first of these that a member has gives the width of its input.
_INPUT_TENSORS = (
    "blocks.0.mean",
    "embedding.scale",
    "bottleneck.weight",
    "classifier.weight",
    "classifier.centres",
)


class Head:
    """One member, or several whose probabilities are averaged. `docs/models.md` has the tensors."""

    def __init__(self, tensors: Tensors, backbone_width: int) -> None:
        self.tensors = dict(tensors)
        self._members = [_Member(member) for member in _split_by_index(tensors) or [tensors]]
        self._backbone_width = backbone_width

    @classmethod
    def from_blocks(cls, blocks: Sequence[Block], linear: Linear) -> "Head":
        weight = np.ascontiguousarray(linear.weight.T) / FEATURE_LENGTH
        tensors = {"classifier.weight": weight, "classifier.bias": linear.bias}
        for index, block in enumerate(blocks):
            tensors |= {f"blocks.{index}.{name}": value for name, value in block._asdict().items()}
        return cls(tensors, len(blocks[0].mean))

    def add_patch_logits(self, first_column: int, scale: Floats, frame_weight: float) -> "Head":
        """Return a head whose input has a patch detector's logits from `first_column` on."""
        tensors = {"patch_column": np.array(first_column), "patch_scale": scale}
        tensors["frame_weight"] = np.array(frame_weight, np.float32)
        return Head(self.tensors | tensors, self._backbone_width)

    def drop_none_output(self) -> "Head":
        """Return a head without the last output. Only a single linear member can have `(none)`."""
        tensors = {k: v[:-1] for k, v in self.tensors.items() if k.startswith("classifier.")}
        return Head(self.tensors | tensors, self._backbone_width)

    def embed(self, features: Floats) -> Floats:
        """Return points of L2 norm 1, in the space of the first member's classifier."""
        return self._members[0].embed(features, 0)

    def compute_logits(self, features: Floats) -> Floats:
        """Return one column per class, and a last one for `(none)` if that was a label."""
        if len(self._members) == 1:
            logits = self._members[0].compute_logits(features, 0)
            if (scale := self.tensors.get("patch_scale")) is None:
                return logits
            patch_logits = features[:, int(self.tensors["patch_column"]) :] * scale
            return combine_logits(
                logits,
                patch_logits,
                self.tensors["frame_weight"],
                len(scale),
                len(self.tensors["classifier.bias"]),
            )
        # Members share the backbone's output, or each has its own part of it.
        copies = self._backbone_width // self._members[0].width
        total: Any = 0
        for index, member in enumerate(self._members):
            total = softmax(member.compute_logits(features, index % copies)) + total
        log_mean: Floats = np.log(total / len(self._members))
        return log_mean


def combine_logits(
    frame_logits: Floats,
    patch_logits: Floats,
    frame_weight: Any,
    class_count: int,
    output_count: int,
) -> Floats:
    """Add the two. An output for `(none)` in `frame_logits` keeps its margin over the classes."""
    logits: Floats = patch_logits + frame_logits[:, :class_count] * frame_weight
    if output_count == class_count:
        return logits
    margin = frame_logits[:, class_count:] - frame_logits[:, :class_count].max(1, keepdims=True)
    return np.hstack([logits, margin + logits.max(1, keepdims=True)])


def get_input_width(tensors: Tensors) -> tuple[int, int]:
    """Return each member's input width, and the member count."""
    members = _split_by_index(tensors) or [tensors]
    return _Member(members[0]).width, len(members)


def select_prefix(prefix: str, tensors: Tensors) -> dict[str, Any]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _split_by_index(tensors: Tensors) -> list[Tensors]:
    indices = sorted({int(name.split(".")[0]) for name in tensors if name[:1].isdigit()})
    return [select_prefix(f"{index}.", tensors) for index in indices]


class _Member:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        blocks = _split_by_index(select_prefix("blocks.", tensors))
        self._blocks = [Block(**block) for block in blocks]
        name = next(name for name in _INPUT_TENSORS if name in tensors)
        self.width: int = tensors[name].shape[-1]

    def embed(self, features: Floats, copy: int) -> Floats:
        tensors = self._tensors
        if self._blocks:
            return embed(self._blocks, features)
        z = features[:, copy * self.width : (copy + 1) * self.width]
        if "bottleneck.weight" in tensors:
            z = z @ tensors["bottleneck.weight"].T + tensors["bottleneck.bias"]
        if stored := select_prefix("embedding.", tensors):  # the default of formats 3 and 4
            z = (normalize_rows(z) - stored["mean"]) * stored["scale"]
            if len(stored["offset"]):
                statistics = features[:, self.width :] @ stored["projection"] - stored["offset"]
                z = np.hstack([z, statistics])
        return normalize_rows(z)

    def compute_logits(self, features: Floats, copy: int) -> Floats:
        tensors, z = self._tensors, FEATURE_LENGTH * self.embed(features, copy)
        if "classifier.centres" in tensors:
            named = (
                tensors[f"classifier.{name}"] for name in ("centres", "present", "temperature")
            )
            return compute_protonet_logits(z, *named)
        logits: Floats = z @ tensors["classifier.weight"].T + tensors.get("classifier.bias", 0)
        return logits
