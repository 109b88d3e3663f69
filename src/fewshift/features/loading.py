"""Creating an encoder from options or from a saved model."""

import platform
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors.numpy import load, save

from fewshift.features.description import (
    EncoderDescription,
    Weights,
    hash_weights,
    is_dinov2,
    select_pooled_blocks,
)
from fewshift.features.devices import require_precision, resolve_device
from fewshift.features.encoder import Encoder
from fewshift.options.encoder import INT8_UNSUPPORTED_MESSAGE, EncoderOptions
from fewshift.utils.cache import CacheFile
from fewshift.utils.errors import InputError, has_pytorch
from fewshift.utils.outputs import hash_file

if TYPE_CHECKING:
    from fewshift.networks.backbone import Backbone


def open_encoder(options: EncoderOptions) -> Encoder:
    """Load the encoder for `options` from the cache, or build and cache it on a miss."""
    return _combine_backbones(options, _open_single_encoder)


def build_encoder(options: EncoderOptions, with_weights: bool = True) -> Encoder:
    """Build the encoder that `options` specifies, without the cache.

    If `with_weights` is False, no weights are downloaded, and the result is only for timing.
    """
    return _combine_backbones(options, lambda each: _build_single_encoder(each, with_weights))


def _combine_backbones(
    options: EncoderOptions, create_encoder: Callable[[EncoderOptions], Encoder]
) -> Encoder:
    first, *extras = options.split_backbones()
    encoder = create_encoder(first)
    for extra in extras:
        precision = _get_extra_precision({"timm": extra.backbone_names[0]}, options.precision)
        extra_encoder = create_encoder(extra.model_copy(update={"precision": precision}))
        encoder.extra_encoders = [*encoder.extra_encoders, extra_encoder]
    return encoder


def _get_extra_precision(architecture: dict[str, Any], precision: str) -> str:
    """Replace int8 with float32 for an extra backbone that does not support int8."""
    return "float32" if precision == "int8" and not is_dinov2(architecture) else precision


def _open_single_encoder(options: EncoderOptions) -> Encoder:
    device = resolve_device(options.device)
    if not isinstance(options.backbone, str):
        return _build_single_encoder(options)
    cache_key = options.model_dump(mode="json") | {"device": device}
    if options.architecture and Path(options.backbone).is_file():
        cache_key["backbone"] = hash_file(Path(options.backbone))
    timm_version = version("timm") if has_pytorch() else None
    cache_entry = CacheFile("encoder", [cache_key, timm_version, platform.node()])
    if cached_json := cache_entry.get():
        description = EncoderDescription.model_validate_json(cached_json)
        if weights := CacheFile("weights", description.weights_digest).get():
            return Encoder(description, load(weights), device)
    encoder = _build_single_encoder(options)
    CacheFile("weights", encoder.description.weights_digest).put(save(encoder.weights))
    cache_entry.put(encoder.description.model_dump_json().encode())
    return encoder


def _build_single_encoder(options: EncoderOptions, with_weights: bool = True) -> Encoder:
    from fewshift.features.dinov2 import read_dinov2

    device, precision = resolve_device(options.device), options.precision
    is_direct = device == "cpu" and precision != "bfloat16"
    if is_direct and (dinov2 := read_dinov2(options, download=with_weights)):
        encoder = Encoder(*dinov2, device)
    else:
        from fewshift.networks.hardware import Hardware
        from fewshift.networks.pretrained import make_backbone

        hardware = Hardware.select(options.device, "auto" if precision == "int8" else precision)
        encoder = wrap_backbone(make_backbone(options, hardware, with_weights), pooled=True)
    description, weights = encoder.description, encoder.weights
    if _can_use_onnx_runtime(description, encoder.device, precision):
        from fewshift.features.onnx_engine import check_int8_fidelity

        if precision == "auto" and (not with_weights or check_int8_fidelity(description, weights)):
            precision = "int8"
    if precision == "auto":
        precision = description.precision
    resolved_encoder = open_saved_encoder(description, weights, encoder.device, precision)
    return encoder if resolved_encoder.description == description else resolved_encoder


def wrap_backbone(backbone: "Backbone", pooled: bool) -> Encoder:
    """Wrap a PyTorch backbone in an encoder. Its weights must not be modified afterwards."""
    from fewshift.networks.engine import TorchEngine

    architecture, weights = backbone.to_description()
    pooled_blocks: tuple[int, ...] = ()
    if pooled and is_dinov2(architecture):
        pooled_blocks = select_pooled_blocks(len(backbone.module.blocks))  # type: ignore[arg-type]
    description = EncoderDescription(
        architecture=architecture,
        weights_digest=hash_weights(architecture, weights),
        preprocessing=backbone.preprocessing,
        width=backbone.width,
        pooled_blocks=pooled_blocks,
        engine="pytorch",
        precision=backbone.hardware.precision,
    )
    return Encoder(
        description, weights, str(backbone.hardware.device), TorchEngine(backbone, pooled_blocks)
    )


def open_saved_encoder(
    saved_description: EncoderDescription,
    weights: Weights,
    device: str,
    precision: str,
    extras: Sequence[tuple[EncoderDescription, Weights]] = (),
) -> Encoder:
    """Open a saved encoder. `precision="auto"` keeps its precision if `device` supports it."""
    device, precision = resolve_device(device), require_precision(precision)
    engine = (
        "onnxruntime" if _can_use_onnx_runtime(saved_description, device, precision) else "pytorch"
    )
    if engine == "pytorch" and precision == "int8":
        raise InputError(INT8_UNSUPPORTED_MESSAGE)
    reduced_precision = {"onnxruntime": "int8", "pytorch": "bfloat16"}[engine]
    selected_precision = (
        (reduced_precision if saved_description.precision == reduced_precision else "float32")
        if precision == "auto"
        else precision
    )
    description = saved_description.model_copy(
        update={"engine": engine, "precision": selected_precision}
    )
    encoder = Encoder(
        description, weights, device, None, (precision, selected_precision) == ("auto", "bfloat16")
    )
    encoder.extra_encoders = [
        open_saved_encoder(
            extra, extra_weights, device, _get_extra_precision(extra.architecture, precision)
        )
        for extra, extra_weights in extras
    ]
    return encoder


def _can_use_onnx_runtime(description: EncoderDescription, device: str, precision: str) -> bool:
    return device == "cpu" and precision != "bfloat16" and is_dinov2(description.architecture)
