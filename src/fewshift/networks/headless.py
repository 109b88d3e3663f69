"""Removing the classification head from a custom module to expose its features."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fewshift.utils.errors import InputError
from fewshift.utils.limits import MAX_FEATURES

_MIN_FEATURES = 8
# Activations that may follow a classifier. Their output is class scores at any dimension.
_OUTPUT_ACTIVATIONS = (
    Tensor.clone,
    Tensor.sigmoid,
    lambda x: x.softmax(1),
    lambda x: x.log_softmax(1),
)
_CLASSIFIER_NAMES = ("fc", "head", "classifier", "logits", "linear", "out")


class LayerInputExtractor(nn.Module):
    """Runs `module` and returns the input of layer `layer_name`, average-pooled if 4-D."""

    def __init__(self, module: nn.Module, layer_name: str) -> None:
        super().__init__()
        self.inner = module
        self._layer_name = layer_name

    @property
    def patch_embed(self) -> Any:
        return getattr(self.inner, "patch_embed", None)

    def forward(self, images: Tensor) -> Tensor:
        layer_inputs: list[Tensor] = []
        layer = self.inner.get_submodule(self._layer_name)
        with layer.register_forward_pre_hook(lambda _, inputs: layer_inputs.append(inputs[0])):
            self.inner(images)
        return (
            layer_inputs[-1].flatten(2).mean(2) if layer_inputs[-1].ndim == 4 else layer_inputs[-1]
        )


class OutputSelector(nn.Module):
    """Runs a `module` with multiple outputs and returns the one at `output_index`."""

    def __init__(self, module: nn.Module, output_index: int) -> None:
        super().__init__()
        self.inner = module
        self._output_index = output_index

    def forward(self, images: Tensor) -> Tensor:
        return _flatten_tensors(self.inner(images))[self._output_index]


def remove_classifier(module: nn.Module, size: tuple[int, int]) -> nn.Module:
    """Return a module that outputs the features of `module`, which may be modified in place."""
    if callable(reset_classifier := getattr(module, "reset_classifier", None)):
        reset_classifier(0)  # timm's API, which also removes distillation heads
    if not (recording := _record_layer_activations(module, size)):
        return module  # `Backbone.width` hits the same exception and reports it
    result, layers = recording
    outputs = _flatten_tensors(result)
    # Accept 1-D outputs: a binary classifier often returns one logit per image.
    vectors = {
        i: output.reshape(len(output), -1)
        for i, output in enumerate(outputs)
        if output.ndim in (1, 2)
    }
    if not vectors:
        return module if isinstance(result, Tensor) or not outputs else OutputSelector(module, 0)
    widest_index = max(vectors, key=lambda i: vectors[i].shape[1])
    layer_name = (
        None if reset_classifier else _find_classifier_layer(list(vectors.values()), layers)
    )
    feature_count = layers[layer_name][0].shape[1] if layer_name else vectors[widest_index].shape[1]
    if layer_name and not any(
        _is_activation_of_logits(vectors[widest_index], layer_output)
        for _, layer_output in layers.values()
    ):
        # The widest output matches no layer's logits. Use it as the features if its dimension is
        # at least that of the classifier's input.
        layer_name = None if vectors[widest_index].shape[1] >= feature_count else layer_name
    has_too_few_features = (
        feature_count if layer_name else vectors[widest_index].shape[1]
    ) < _MIN_FEATURES
    if has_too_few_features and layers:
        layer_name = next(
            (
                candidate
                for candidate in reversed(layers)
                if layers[candidate][0].shape[1] >= _MIN_FEATURES
            ),
            None,
        )
        has_too_few_features = layer_name is None
    if has_too_few_features:
        raise InputError(
            f"--backbone gives only {feature_count} numbers for each image, probably class scores, "
            f"and no earlier layer has at least {_MIN_FEATURES} input features. "
            "Pass the module without its classifier."
        )
    if layer_name:
        return LayerInputExtractor(module, layer_name)
    return module if isinstance(result, Tensor) else OutputSelector(module, widest_index)


def _record_layer_activations(
    module: nn.Module, size: tuple[int, int]
) -> tuple[Any, dict[str, tuple[Tensor, Tensor]]] | None:
    """Run a forward pass and return its output and layer activations, or None if it fails.

    The activations are the (input, output) of each linear or 1x1 convolution layer, in call order.
    """
    layers: dict[str, tuple[Tensor, Tensor]] = {}

    def create_hook(name: str) -> Any:
        def record_activations(
            layer: nn.Module, inputs: tuple[Tensor, ...], layer_output: Tensor
        ) -> None:
            is_vector = layer_output.ndim == (2 if isinstance(layer, nn.Linear) else 4)
            if is_vector and inputs[0].shape[1] <= MAX_FEATURES:
                layers.pop(name, None)
                pooled = layer_output if layer_output.ndim == 2 else layer_output.mean((2, 3))
                layers[name] = inputs[0], pooled.clone()

        return record_activations

    hooks = [
        layer.register_forward_hook(create_hook(name))
        for name, layer in module.named_modules()
        if isinstance(layer, nn.Linear) or getattr(layer, "kernel_size", None) == (1, 1)
    ]
    try:
        with torch.no_grad():
            return module(torch.randn(2, 3, *size)), layers
    except (AssertionError, RuntimeError, TypeError, ValueError):
        return None
    finally:
        for hook in hooks:
            hook.remove()


def _find_classifier_layer(
    outputs: list[Tensor], layers: dict[str, tuple[Tensor, Tensor]]
) -> str | None:
    """Return the name of the layer that produces one of `outputs`, or None.

    Falls back to the last layer if its name matches `_CLASSIFIER_NAMES`.
    """
    for name, (_, layer_output) in reversed(layers.items()):
        if any(_is_activation_of_logits(output, layer_output) for output in outputs):
            return name
    if not layers:
        return None
    name, (layer_input, layer_output) = list(layers.items())[-1]
    has_classifier_name = any(part.startswith(_CLASSIFIER_NAMES) for part in name.split(".")[:2])
    reduces_dimension = layer_output.shape[1] < layer_input.shape[1]
    return (
        name
        if has_classifier_name
        and reduces_dimension
        and layer_output.shape in [output.shape for output in outputs]
        else None
    )


def _is_activation_of_logits(output: Tensor, logits: Tensor) -> bool:
    return output.shape == logits.shape and any(
        torch.allclose(output, activation(logits), atol=1e-6) for activation in _OUTPUT_ACTIVATIONS
    )


def _flatten_tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Mapping):
        result = list(result.values())
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in _flatten_tensors(item)]
    return [result] if isinstance(result, Tensor) else []
