"""Reading DINOv2's weights from a safetensors file in timm's layout, without PyTorch."""

import math

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from fewshift.data.preprocessing import Preprocessing
from fewshift.features.description import (
    DINOV2_NAME_PATTERN,
    EncoderDescription,
    Weights,
    hash_weights,
    select_pooled_blocks,
)
from fewshift.features.position_embedding import resize_position_embedding
from fewshift.features.vit_graph import PATCH_SIZE
from fewshift.options.encoder import EncoderOptions, require_patch_multiple
from fewshift.utils.errors import InputError
from fewshift.utils.hub import WEIGHTS_FILE, find_cached_weights, guard_download

_PRETRAINED_TAG = ".lvd142m"
_REGISTER_COUNT = 4
_WIDTH_AND_DEPTH = {"small": (384, 12), "base": (768, 12), "large": (1024, 24)}


def read_dinov2(
    options: EncoderOptions, download: bool = True
) -> tuple[EncoderDescription, Weights] | None:
    """Return a float32 description and its weights, or None if the backbone requires timm.

    If not `download`, zeros replace the pretrained weights, which suffices for timing.
    """
    name = options.architecture or options.backbone
    match = DINOV2_NAME_PATTERN.fullmatch(name) if isinstance(name, str) else None
    if not match or match[3] not in (None, _PRETRAINED_TAG):
        return None
    preprocessing = Preprocessing(
        options.image_size or (224, 224),
        options.mean or (0.485, 0.456, 0.406),
        options.std or (0.229, 0.224, 0.225),
        "bicubic",
        options.centre_crop,
    )
    require_patch_multiple(size := preprocessing.size, (PATCH_SIZE, PATCH_SIZE))
    (width, depth), has_registers = _WIDTH_AND_DEPTH[match[1]], bool(match[2])
    architecture, digest = {"timm": name, "image_size": list(size)}, ""
    grid = size[0] // PATCH_SIZE, size[1] // PATCH_SIZE
    if download or options.architecture:
        file = options.backbone if options.architecture else _download_weights(name)
        if not _has_timm_layout(file, width, depth, has_registers):
            return None
        weights = load_file(file)
        weights["pos_embed"] = resize_position_embedding(weights["pos_embed"], grid)
        digest = hash_weights(architecture, weights)
    else:
        shapes = _list_shapes(width, depth, math.prod(grid), has_registers)
        weights = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
    description = EncoderDescription(
        architecture=architecture,
        weights_digest=digest,
        preprocessing=preprocessing,
        width=width,
        pooled_blocks=select_pooled_blocks(depth),
        engine="onnxruntime",
        precision="float32",
    )
    return description, weights


def _download_weights(name: str) -> str:
    repository = f"timm/{name.removesuffix(_PRETRAINED_TAG)}{_PRETRAINED_TAG}"
    with guard_download(name):
        return find_cached_weights(repository) or hf_hub_download(repository, WEIGHTS_FILE)


def _has_timm_layout(file: str, width: int, depth: int, has_registers: bool) -> bool:
    """Return whether `file` has exactly timm's float32 tensors, for a square patch grid."""
    if not file.lower().endswith(".safetensors"):
        return False
    try:
        with safe_open(file, "numpy") as tensors:
            slices = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
            shapes = {name: tuple(each.get_shape()) for name, each in slices.items()}
            dtypes = {each.get_dtype() for each in slices.values()}
    except (OSError, SafetensorError) as error:
        raise InputError(f"--backbone {file} cannot be read as weights: {error}.") from error
    side = max(2, math.isqrt(math.prod(shapes.get("pos_embed", ())) // width))
    return dtypes == {"F32"} and shapes == _list_shapes(width, depth, side**2, has_registers)


def _list_shapes(
    width: int, depth: int, patch_count: int, has_registers: bool
) -> dict[str, tuple[int, ...]]:
    block = {
        "norm1": (width,),
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "norm2": (width,),
        "mlp.fc1": (4 * width, width),
        "mlp.fc2": (width, 4 * width),
    }
    layers = {"patch_embed.proj": (width, 3, PATCH_SIZE, PATCH_SIZE), "norm": (width,)}
    shapes: dict[str, tuple[int, ...]] = {
        "cls_token": (1, 1, width),
        "pos_embed": (1, patch_count + (not has_registers), width),
    }
    if has_registers:
        shapes["reg_token"] = 1, _REGISTER_COUNT, width
    for index in range(depth):
        layers |= {f"blocks.{index}.{name}": shape for name, shape in block.items()}
        shapes |= {f"blocks.{index}.{name}.gamma": (width,) for name in ("ls1", "ls2")}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes
