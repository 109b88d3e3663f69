"""Options for the feature encoder: backbone, preprocessing, device and precision."""

import os
import re
import sys
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import TypeAdapter, ValidationError, field_validator, model_validator

from fewshift.options.fields import (
    AnyCase,
    Means,
    OptionGroup,
    Size,
    StandardDeviations,
    define_option,
    to_list,
)
from fewshift.options.presets import describe_defaults
from fewshift.utils.errors import InputError
from fewshift.utils.limits import MAX_BACKBONES, MAX_IMAGE_SIDE

Precision = Literal["float32", "bfloat16", "int8"]
PRECISIONS = ("auto", *get_args(Precision))
INT8_UNSUPPORTED_MESSAGE = (
    "--precision int8 is for a frozen DINOv2 backbone on a CPU. Use auto, or float32."
)
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt", ".bin", ".pth.tar")


class EncoderOptions(OptionGroup):
    """If there are several backbones, `backbone` is a tuple. See `split_backbones`."""

    backbone: Any = define_option(
        None,
        "Network",
        "NAME|PATH",
        "A timm name or a file of weights. Repeat it to concatenate features; NAME@N sets one "
        f"backbone's image size. {describe_defaults('backbone')}",
    )
    architecture: str | None = define_option(
        None, "Network", "NAME", "The timm architecture of the weights in --backbone."
    )
    image_size: Size | None = define_option(
        None, "Network", "N|HxW", "The input size. Default: the backbone's own."
    )
    centre_crop: bool = define_option(
        False, "Network", "", "Evaluate the middle 7/8 of each image."
    )
    mean: Means | None = define_option(None, "Network", "R,G,B", "Default: the backbone's own.")
    std: StandardDeviations | None = define_option(
        None, "Network", "R,G,B", "Default: the backbone's own."
    )
    device: str = define_option("auto", "Network", "D", "auto, cpu, cuda, cuda:N or mps.")
    precision: Annotated[Literal["auto", Precision], AnyCase] = define_option(
        "auto", "Network", "P", "float32, bfloat16, int8, or auto for the fastest that is safe."
    )

    @field_validator("backbone")
    @classmethod
    def _validate_backbone(cls, backbone: Any) -> Any:
        if not isinstance(backbone, list | tuple):
            return _validate_single_backbone(backbone)
        if not 1 <= len(backbone) <= MAX_BACKBONES:
            raise ValueError(f"should have 1 to {MAX_BACKBONES} values")
        backbones = tuple(map(_validate_single_backbone, backbone))
        if any(map(is_weights_file, backbones[1:])):
            raise ValueError("should have a weights file only as its first value")
        return backbones

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        is_file, name = is_weights_file(to_list(self.backbone)[0]), self.backbone_names[0]
        if is_file and not self.architecture:
            raise ValueError(f"--backbone {name} needs --architecture, such as resnet50.")
        if self.architecture and not is_file:
            suffixes = ", ".join(WEIGHTS_SUFFIXES)
            raise ValueError(
                f"--architecture {self.architecture} needs a weights file ({suffixes}) as "
                f"--backbone; got {name}."
            )
        return self

    @property
    def backbone_names(self) -> list[str]:
        return [
            backbone if isinstance(backbone, str) else f"a {type(backbone).__name__} module"
            for backbone in to_list(self.backbone)
        ]

    def split_backbones(self) -> list["EncoderOptions"]:
        """Return the options of each backbone.

        `architecture`, `image_size`, `mean` and `std` apply only to the first.
        """
        first, *extras = to_list(self.backbone)
        shared = self.model_dump(include={"centre_crop", "device", "precision"})
        return [self.model_copy(update={"backbone": first})] + [
            EncoderOptions(backbone=backbone, image_size=size, **shared)
            for backbone, size in map(_split_size_suffix, extras)
        ]


def normalize_backbone(options: dict[str, Any]) -> dict[str, Any]:
    """Unwrap a list of one backbone, and move the first backbone's `@SIZE` to `image_size`."""
    if not (backbones := to_list(options.get("backbone"))):
        return options
    backbones[0], size = _split_size_suffix(backbones[0])
    options = options | {"backbone": backbones if len(backbones) > 1 else backbones[0]}
    return options | {"image_size": size} if size else options


def is_weights_file(backbone: Any) -> bool:
    name = _split_size_suffix(backbone)[0]
    return isinstance(name, str) and name.lower().endswith(WEIGHTS_SUFFIXES)


def require_patch_multiple(size: tuple[int, int], patch_size: tuple[int, ...]) -> None:
    if size[0] % patch_size[0] or size[1] % patch_size[1]:
        raise InputError(
            f"--image-size {size[0]}x{size[1]} must be a multiple of "
            f"this backbone's patch size, {patch_size[0]}; otherwise edge pixels are discarded."
        )


def _split_size_suffix(backbone: Any) -> tuple[Any, Any]:
    """Split `NAME@N` or `NAME@HxW` into the name and the unparsed size, which is None if absent."""
    match = isinstance(backbone, str) and re.fullmatch(r"(.+)@(\d+(?:[xX]\d+)?)", backbone)
    return (match[1], match[2]) if match else (backbone, None)


def _validate_single_backbone(backbone: Any) -> Any:
    if size := _split_size_suffix(backbone)[1]:
        try:
            TypeAdapter(Size).validate_python(size)
        except ValidationError:
            raise ValueError(f"should have image sides of 8 to {MAX_IMAGE_SIDE} after @") from None
    if isinstance(backbone, str | os.PathLike):
        return os.path.expanduser(backbone)
    torch = sys.modules.get("torch")  # whoever created a module has imported it
    if not (torch and isinstance(backbone, torch.nn.Module)):
        raise ValueError("should be a timm name, a weights file or a torch.nn.Module")
    return backbone
