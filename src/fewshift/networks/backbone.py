"""A PyTorch feature extractor with its preprocessing, device and precision."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import timm
import torch
from numpy.typing import NDArray
from timm.models import group_parameters
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from fewshift.data.preprocessing import Preprocessing
from fewshift.networks import traced
from fewshift.networks.hardware import Hardware, copy_to_device
from fewshift.networks.layer_split import get_trainable_layers
from fewshift.networks.replay import Replayer
from fewshift.utils.errors import InputError, translate_memory_errors
from fewshift.utils.limits import MAX_FEATURES

# {"timm": name, "image_size": [height, width] or None}, or {"graph": ...} for a custom module.
# A timm architecture may add {"copies": n} for an ensemble of n networks.
Architecture = dict[str, Any]
Arrays = dict[str, NDArray[Any]]


class BackboneEnsemble(nn.ModuleList):
    """An ensemble of backbones whose features are concatenated."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([module(images) for module in self], dim=1)


class Backbone(nn.Module):
    """Maps normalized images to float32 feature vectors. Only the backbone uses bfloat16."""

    def __init__(
        self,
        module: nn.Module,
        architecture: Architecture | None,
        preprocessing: Preprocessing,
        hardware: Hardware,
    ) -> None:
        """Wrap `module`. If `architecture` is None, `describe` traces the module on each call."""
        super().__init__()
        self.preprocessing = preprocessing
        self.hardware = hardware
        self._architecture = architecture
        self.module = module.to(hardware.device)
        # Custom modules often call `Tensor.view`, which can fail on channels-last tensors, and
        # MPS has had bugs in channels-last gradients.
        use_channels_last = (
            architecture and "timm" in architecture and hardware.device.type != "mps"
        )
        self._memory_format = torch.channels_last if use_channels_last else torch.contiguous_format
        for parameter in module.parameters():
            if parameter.ndim == 4:  # channels-last applies only to 4-D tensors
                parameter.data = parameter.data.contiguous(memory_format=self._memory_format)
        self._replayer: Replayer | None = None
        self.eval()

    @classmethod
    def create_ensemble(cls, backbones: Sequence["Backbone"]) -> "Backbone":
        """Combine trained copies of one backbone into a single ensemble backbone for saving."""
        first, copy_count = backbones[0], len(backbones)
        module, architecture = first.module, first._architecture
        if copy_count > 1:
            module = BackboneEnsemble(backbone.module for backbone in backbones)
            architecture = architecture and architecture | {"copies": copy_count}
        return cls(module, architecture, first.preprocessing, first.hardware)

    @classmethod
    def from_description(
        cls,
        architecture: Architecture,
        arrays: Arrays,
        preprocessing: Preprocessing,
        hardware: Hardware,
    ) -> "Backbone":
        """Rebuild a backbone from `describe`'s output, with no download or stored code."""
        weights = {name: torch.tensor(array) for name, array in arrays.items()}
        if "graph" in architecture:
            module: nn.Module = traced.TracedModule(architecture["graph"], weights)
            return cls(module, architecture, preprocessing, hardware)

        def build_module() -> nn.Module:
            modules = [create_timm(architecture) for _ in range(architecture.get("copies", 1))]
            return modules[0] if len(modules) == 1 else BackboneEnsemble(modules)

        with hardware.fork_rng():
            # Check shapes on the meta device first: a small untrusted file could specify an
            # architecture that exhausts memory.
            with torch.device("meta"):
                expected = (module := build_module()).state_dict()
            shapes = {name: value.shape for name, value in expected.items()}
            if shapes != {name: value.shape for name, value in weights.items()}:
                raise ValueError(
                    f"the stored weights are not those of architecture {architecture['timm']!r}: "
                    "tensor names or shapes differ"
                )
            if _is_defined_by_state_dict(module):  # skip the slow random initialization
                weights = {name: weights[name].to(value.dtype) for name, value in expected.items()}
                module.load_state_dict(weights, assign=True)
            else:
                (module := build_module()).load_state_dict(weights)
        return cls(module, architecture, preprocessing, hardware)

    def to_description(self) -> tuple[Architecture, Arrays]:
        """Return the architecture specification and the weights as NumPy arrays."""
        architecture, weights = self._architecture, self.module.state_dict()
        if architecture is None:
            graph, weights = traced.trace_module(self.module, self.preprocessing.size)
            architecture = {"graph": graph}
        return architecture, {name: to_array(value) for name, value in weights.items()}

    @cached_property
    def width(self) -> int:
        """The feature dimension, from a forward pass that also validates the input size."""
        height, width = self.preprocessing.size
        try:
            with torch.no_grad(), translate_memory_errors():
                output = self(torch.zeros(1, 3, height, width, device=self.hardware.device))
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"--backbone gives no features at --image-size {height}x{width}: {error}"
            ) from error
        copy_count = len(self.module) if isinstance(self.module, BackboneEnsemble) else 1
        if output.ndim != 2 or output.shape[1] > MAX_FEATURES * copy_count:
            raise InputError(
                f"--backbone must give one vector of at most {MAX_FEATURES:,} features per image, "
                f"but its output has shape {tuple(output.shape[1:])}. Pool its output."
            )
        return int(output.shape[1])

    @property
    def patch_embedding(self) -> nn.Module | None:
        """The patch embedding layer of a vision transformer (timm's `patch_embed`), or None."""
        return getattr(self.module, "patch_embed", None)

    def freeze_early_blocks(self, last_blocks: int) -> None:
        """Freeze all layers before the last `last_blocks` blocks (timm's layer groups).

        Layers after the last block, such as the final normalization, remain trainable.
        """
        group_matcher: Any = getattr(self.module, "group_matcher", None)
        if group_matcher is None:
            raise InputError(
                f"--last-blocks {last_blocks} needs a timm architecture as the backbone; "
                f"got {type(self.module).__name__}."
            )
        name_groups = group_parameters(self.module, group_matcher()).values()
        groups = [[self.module.get_parameter(name) for name in group] for group in name_groups]
        block_indices = [
            index for index, group in enumerate(groups) if any(p.ndim > 1 for p in group)
        ]
        for group in groups[: block_indices[-last_blocks:][0]]:
            for parameter in group:
                parameter.requires_grad_(False)

    def run_frozen_layers(self, images: Tensor, last_blocks: int) -> Tensor:
        """Return the last blocks' input activations. `get_trainable_layers` must apply."""
        trainable_layers = get_trainable_layers(self.module, last_blocks)
        assert trainable_layers
        with self.hardware.autocast():
            images = images.contiguous(memory_format=self._memory_format)
            return trainable_layers.run_frozen_layers(self.module, images).float()

    def enable_cuda_graphs(self, compile: bool) -> None:
        """Enable CUDA graphs for timm modules, the only ones known to have static control flow."""
        if self.hardware.device.type == "cuda" and "timm" in (self._architecture or {}):
            self._replayer = Replayer(self.module, self.hardware.autocast, compile)

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=self._memory_format)
        if self._replayer and (replayed := self._replayer(images)) is not None:
            return replayed
        with self.hardware.autocast():
            features: Tensor = self.module(images)
        return features.float()


def _is_defined_by_state_dict(module: nn.Module) -> bool:
    """Other families may compute tensors in `__init__` that `state_dict` omits."""
    return type(module) in (ResNet, VisionTransformer) and (
        dict(module.named_buffers()).keys() <= module.state_dict().keys()
    )


def normalize_images(images: Tensor, preprocessing: Preprocessing) -> Tensor:
    """Apply `Preprocessing.normalise` on the device: uint8 (n, 3, height, width) to float32."""
    mean, std = copy_to_device(
        np.array([preprocessing.mean, preprocessing.std], np.float32), images.device
    ).view(2, 3, 1, 1)
    return images.float().div_(255).sub_(mean).div_(std)


def to_array(tensor: Tensor) -> NDArray[Any]:
    return np.array(tensor.detach().cpu().numpy(), order="C")


def create_timm(architecture: Architecture, **options: Any) -> nn.Module:
    name, size = architecture["timm"], architecture["image_size"]
    if not is_timm_name(name):
        raise InputError(f"{name!r} is not an architecture of the installed timm.")
    if size:  # not all timm builders accept a (height, width) pair, but all accept an int
        options["img_size"] = size[0] if size[0] == size[1] else tuple(size)
    return timm.create_model(name, num_classes=0, **options)


def is_timm_name(name: str) -> bool:
    # A prefix such as "hf-hub:" or "local-dir:" would make timm load an external config.
    return ":" not in name and timm.is_model(name)
