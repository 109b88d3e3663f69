"""Creating a backbone from a timm model name, a weight file or a custom module."""

import copy
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from torch import nn

from fewshift.data.preprocessing import Preprocessing
from fewshift.networks.backbone import Architecture, Backbone, create_timm, is_timm_name
from fewshift.networks.hardware import Hardware
from fewshift.networks.headless import remove_classifier
from fewshift.networks.weight_files import load_weights
from fewshift.options.encoder import EncoderOptions, require_patch_multiple
from fewshift.utils.errors import InputError, suggest_spelling
from fewshift.utils.hub import find_cached_weights, guard_download

_IMAGENET_PREPROCESSING = Preprocessing(
    (224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), "bilinear"
)


def make_backbone(
    options: EncoderOptions, hardware: Hardware, with_weights: bool = True
) -> Backbone:
    """Create the backbone that `options` specifies.

    If `with_weights` is False, no weights are downloaded, and the result is only for timing.
    """
    with hardware.fork_rng():
        hardware.set_seed(0)
        if isinstance(options.backbone, nn.Module):
            backbone = _create_custom_backbone(options, hardware)
        else:
            backbone = _create_timm_backbone(options, hardware, with_weights)
        _ = backbone.width  # fail early if the module rejects the input size
    return backbone


def _create_timm_backbone(
    options: EncoderOptions, hardware: Hardware, with_weights: bool
) -> Backbone:
    option_name = "--architecture" if options.architecture else "--backbone"
    name, config = _resolve_timm_config(options.architecture or options.backbone, option_name)
    preprocessing = _resolve_preprocessing(config, options)
    size = list(preprocessing.size) if config.get("fixed_input_size") else None
    architecture = {"timm": name, "image_size": size}
    try:
        module = create_timm(architecture)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{name} does not take --image-size {preprocessing.size}: {error}"
        ) from error
    if options.image_size:
        _validate_patch_divisibility(module, preprocessing)
    if options.architecture:
        load_weights(module, Path(options.backbone), name)
    elif with_weights:
        module = _download(architecture, config)
    return Backbone(module, architecture, preprocessing, hardware)


def _resolve_timm_config(name: str, option_name: str) -> tuple[str, dict[str, Any]]:
    base_name, _, tag = name.partition(".")
    if not is_timm_name(name) or (tag and not _has_pretrained_weights(name)):
        hint = suggest_spelling(name, timm.list_pretrained() if tag else timm.list_models())
        raise InputError(f"{option_name}: timm has no model {name!r}.{hint}")
    if option_name == "--backbone" and not (tag or timm.is_model_pretrained(base_name)):
        raise InputError(f"--backbone: timm has no pretrained weights for {name!r}.")
    config = timm.get_pretrained_cfg(name)
    # Some CLIP weights, such as OpenAI's, need QuickGELU, which is a separate timm model.
    tag = tag or (option_name == "--backbone" and config and config.tag) or ""
    quickgelu_name = f"{base_name.replace('_clip_', '_clip_quickgelu_')}.{tag}"
    if "_clip_" in base_name and _has_pretrained_weights(quickgelu_name):
        return _resolve_timm_config(quickgelu_name, option_name)
    return name, config.to_dict() if config else {}


def _has_pretrained_weights(name: str) -> bool:
    return name in timm.list_pretrained(name)  # without the filter, timm sorts all of its names


def _resolve_preprocessing(config: dict[str, Any], options: EncoderOptions) -> Preprocessing:
    size = tuple(config.get("input_size", _IMAGENET_PREPROCESSING.size)[-2:])
    if "dinov2" in config.get("architecture", "") + (config.get("hf_hub_id") or ""):
        size = (224, 224)  # its published evaluations use 224, although timm lists 518
    return Preprocessing(
        options.image_size or size,
        options.mean or tuple(config.get("mean", _IMAGENET_PREPROCESSING.mean)),
        options.std or tuple(config.get("std", _IMAGENET_PREPROCESSING.std)),
        "bicubic" if config.get("interpolation") == "bicubic" else "bilinear",
        options.centre_crop,
    )


def _download(architecture: Architecture, config: dict[str, Any]) -> nn.Module:
    name, repository = architecture["timm"], config.get("hf_hub_id")
    cached_path = find_cached_weights(repository)
    overlay = {"file": cached_path, "custom_load": False} if cached_path else None
    with guard_download(name):
        try:
            return create_timm(architecture, pretrained=True, pretrained_cfg_overlay=overlay)
        except RuntimeError as error:
            if "loading state_dict" not in str(error):
                raise
    # timm cannot resize these weights, but `load_weights` may.
    if cached_path := find_cached_weights(repository):
        with suppress(InputError):
            load_weights(module := create_timm(architecture), Path(cached_path), name)
            return module
    pretrained_size = "x".join(map(str, config["input_size"][-2:]))
    raise InputError(f"{name}'s weights fit only --image-size {pretrained_size}.")


def _validate_patch_divisibility(module: nn.Module, preprocessing: Preprocessing) -> None:
    patch_size = getattr(getattr(module, "patch_embed", None), "patch_size", None)
    pretrained_size = tuple(getattr(module, "pretrained_cfg", {}).get("input_size", ())[-2:])
    if isinstance(patch_size, tuple) and preprocessing.size != pretrained_size:
        require_patch_multiple(preprocessing.size, patch_size)


def _create_custom_backbone(options: EncoderOptions, hardware: Hardware) -> Backbone:
    unwrapped = options.backbone
    while isinstance(unwrapped, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        unwrapped, "_orig_mod"
    ):
        unwrapped = getattr(unwrapped, "_orig_mod", None) or unwrapped.module
    module = copy.deepcopy(unwrapped).float().cpu().eval().requires_grad_(True)
    preprocessing = _resolve_preprocessing(getattr(module, "pretrained_cfg", {}), options)
    module_input_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    if module_input_size and not options.image_size:
        preprocessing = replace(preprocessing, size=tuple(module_input_size))
    _validate_patch_divisibility(module, preprocessing)
    return Backbone(remove_classifier(module, preprocessing.size), None, preprocessing, hardware)
