"""Loading a custom weight file into a timm architecture."""

import importlib
import math
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from timm.layers.pos_embed import resample_abs_pos_embed
from torch import Tensor, nn

from fewshift.utils.errors import InputError, format_list

Weights = dict[str, Tensor]

# Checkpoint keys under which training scripts commonly store the state dict.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "teacher")


def load_weights(module: nn.Module, file: Path, architecture: str) -> None:
    """Load `file` into `module`. Reject missing or unexpected keys, except a classifier's."""
    expected, ignored_prefixes = module.state_dict(), _get_ignored_prefixes(module, architecture)

    def find_mismatches(weights: Weights) -> list[str]:
        mismatches = {
            "missing": [k for k in expected if k not in weights and "num_batches_tracked" not in k],
            "unexpected": [
                k for k in weights if k not in expected and not k.startswith(ignored_prefixes)
            ],
            "of another shape": [
                k for k, v in weights.items() if expected.get(k, v).shape != v.shape
            ],
        }
        return [
            f"{category}: {format_list(keys, 3)}" for category, keys in mismatches.items() if keys
        ]

    state_dict = _strip_wrapper_prefix(_read_state_dict(file), expected, file)
    if mismatches := find_mismatches(weights := _adapt_weights(state_dict, module)):
        weights = _adapt_weights(_apply_timm_checkpoint_filter(state_dict, module), module)
        if find_mismatches(weights):
            raise InputError(
                f"--backbone {file} does not fit --architecture {architecture}. "
                f"Tensors {'; '.join(mismatches)}."
            )
    module.load_state_dict({key: weights.get(key, value) for key, value in expected.items()})


def _get_ignored_prefixes(module: nn.Module, architecture: str) -> tuple[str, ...]:
    """Return the prefixes of checkpoint keys that the backbone does not use."""
    with torch.device("meta"):
        full_model = timm.create_model(architecture, num_classes=2)
    backbone_keys = module.state_dict().keys()
    # Match by prefix, because a single-layer classifier is often replaced by several layers.
    classifier_prefixes = {
        key.rpartition(".")[0] + "." for key in full_model.state_dict().keys() - backbone_keys
    }
    # Older checkpoints store buffers that are non-persistent in timm.
    return (*classifier_prefixes, *(dict(module.named_buffers()).keys() - backbone_keys))


def _adapt_weights(weights: Weights, module: nn.Module) -> Weights:
    """Adapt `weights` to RGB input and to the module's input size."""
    weights, expected = dict(weights), module.state_dict()
    _resize_position_embedding(module, weights)
    for key in weights.keys() & expected.keys():
        # Convert a grayscale input convolution to RGB by averaging over the 3 channels.
        if weights[key].ndim == 4 and (weights[key].shape[1], expected[key].shape[1:2]) == (
            1,
            (3,),
        ):
            weights[key] = weights[key].repeat(1, 3, 1, 1) / 3
    return weights


def _read_state_dict(file: Path) -> Weights:
    try:
        if file.suffix.lower() == ".safetensors":
            return load_file(file)
        # weights_only=True unpickles only tensors and containers, and runs no code from the file.
        with torch.serialization.safe_globals([Namespace]):
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # unpickling a corrupt file can raise almost any exception type
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        if "weights_only" in str(error):
            reason = "it holds Python objects, which could run code. Save only its state_dict()"
        raise InputError(f"--backbone {file} cannot be read as weights: {reason}.") from error
    while isinstance(checkpoint, Mapping) and (
        key := next((k for k in _STATE_DICT_KEYS if isinstance(checkpoint.get(k), Mapping)), None)
    ):
        checkpoint = checkpoint[key]
    entries = checkpoint.items() if isinstance(checkpoint, Mapping) else ()
    return {key: value for key, value in entries if isinstance(key, str) and torch.is_tensor(value)}


def _strip_wrapper_prefix(weights: Weights, expected: Weights, file: Path) -> Weights:
    """Strip the key prefix added by a wrapper such as DataParallel, compile or Lightning."""
    prefix_counts = Counter(
        key[:start]
        for key in weights
        for start in [0, *(index + 1 for index, character in enumerate(key) if character == ".")]
        if key[start:] in expected
    )
    if not prefix_counts:
        return weights
    best_prefixes = [
        prefix for prefix, count in prefix_counts.items() if count == max(prefix_counts.values())
    ]
    if len(best_prefixes) > 1 and prefix_counts[best_prefixes[0]] > len(expected) / 2:
        raise InputError(
            f"--backbone {file} holds several networks: {format_list(best_prefixes)}. Keep one."
        )
    if prefix_counts[best_prefixes[0]] <= len(expected) / 2:
        return weights
    # Drop keys outside the wrapped network, such as those of a head or a loss.
    return {
        k.removeprefix(best_prefixes[0]): v
        for k, v in weights.items()
        if k.startswith(best_prefixes[0])
    }


def _apply_timm_checkpoint_filter(weights: Weights, module: nn.Module) -> Weights:
    """Convert original-release weights with timm's `checkpoint_filter_fn`, if there is one."""
    model_definition = importlib.import_module(type(module).__module__)
    with suppress(Exception):  # on failure, `load_weights` reports the mismatched keys
        return dict(model_definition.checkpoint_filter_fn(dict(weights), module))
    return weights


def _resize_position_embedding(module: Any, weights: Weights) -> None:
    """Interpolate a square `pos_embed` in `weights` to the module's patch grid, in place."""
    module_embedding, stored_embedding = (
        getattr(module, "pos_embed", None),
        weights.get("pos_embed"),
    )
    grid_size = getattr(getattr(module, "patch_embed", None), "grid_size", None)
    if (
        stored_embedding is None
        or not isinstance(module_embedding, Tensor)
        or module_embedding.shape == stored_embedding.shape
        or not grid_size
    ):
        return
    prefix_count = module_embedding.shape[1] - math.prod(grid_size)
    patch_count = stored_embedding.shape[1] - prefix_count
    if (
        stored_embedding.ndim == 3
        and prefix_count >= 0
        and patch_count > 0
        and math.isqrt(patch_count) ** 2 == patch_count
    ):
        weights["pos_embed"] = resample_abs_pos_embed(
            stored_embedding, list(grid_size), num_prefix_tokens=prefix_count
        )
