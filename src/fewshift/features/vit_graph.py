"""Building DINOv2's vision transformer as an ONNX graph directly from timm's weights."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fewshift.features.description import EncoderDescription, Weights
from fewshift.features.onnx_graph import GraphWriter, Value
from fewshift.utils.arrays import Floats, Mask, to_proportions

PATCH_SIZE = 14
_HEAD_DIM = 64
_LAYER_NORM_EPSILON = 1e-6
# Quantize weights to 7 bits: 8-bit products overflow on CPUs without VNNI.
_MAX_QUANTIZED_WEIGHT = 63
# Keep the first block in float32: its activation outliers cause most of the quantization error.
_FLOAT_BLOCK_COUNT = 1


def count_blocks(weights: Weights) -> int:
    return sum(name.endswith(".attn.qkv.weight") for name in weights)


def write_vit(
    graph: GraphWriter, images: Value, description: EncoderDescription, weights: Weights
) -> Value:
    """Add the nodes that map normalized `images` to features, and return the output name.

    Use batch size 1 in int8, because dynamic quantization ranges are shared across the batch.
    """
    depth = count_blocks(weights)
    if max(description.pooled_blocks, default=0) >= depth:
        raise ValueError(
            f"pooled_blocks={description.pooled_blocks} must all be less than the depth, {depth}"
        )
    tokens, statistics = _write_embedding(graph, images, weights), []
    for index in range(depth):
        block = _BlockWriter(graph, weights, index, description.precision)
        tokens = block(tokens, only_class_token=index == depth - 1)
        if index + 1 in description.pooled_blocks:
            patches = write_patch_tokens(graph, tokens, weights)
            deviations = graph.Sub(patches, mean := graph.ReduceMean(patches, [1]))
            variance = graph.ReduceMean(graph.Mul(deviations, deviations), [1])
            statistics += [mean, graph.Sqrt(variance)]
    features = graph.Concat(_write_layer_norm(graph, tokens, weights, "norm"), *statistics, axis=2)
    return str(graph.Squeeze(features, [1]))


def write_masked_vit(
    graph: GraphWriter,
    image: Value,
    description: EncoderDescription,
    weights: Weights,
    is_visible: Mask,
) -> Value:
    """Like `write_vit` for one image, with a float32 row for each (masks, patches) `is_visible`."""
    mask_count, prefix_count = len(is_visible), _count_prefix_tokens(weights)
    token_count = prefix_count + is_visible.shape[1]
    # Each mask's copy of the class token attends to itself in place of the original.
    can_attend = np.eye(token_count + mask_count, dtype=bool)
    can_attend[:token_count, :token_count] = can_attend[token_count:, 1:prefix_count] = True
    can_attend[token_count:, prefix_count:token_count] = is_visible
    attention_bias = graph.Identity(np.where(can_attend, 0, -np.inf))
    averaging, statistics = graph.Identity(to_proportions(is_visible)), []
    token_indices = np.r_[:token_count, np.zeros(mask_count, np.int64)]
    tokens = graph.Gather(_write_embedding(graph, image, weights), token_indices, axis=1)
    for index in range(count_blocks(weights)):
        tokens = _BlockWriter(graph, weights, index, "float32", attention_bias)(tokens, False)
        if index + 1 in description.pooled_blocks:
            originals = graph.Slice(tokens, [0], [token_count], [1])
            patches = write_patch_tokens(graph, originals, weights)
            mean = graph.MatMul(averaging, patches)
            mean_square = graph.MatMul(averaging, graph.Mul(patches, patches))
            variance = graph.Relu(graph.Sub(mean_square, graph.Mul(mean, mean)))
            statistics += [mean, graph.Sqrt(variance)]
    copies = graph.Slice(tokens, [token_count], [2**31], [1])
    features = graph.Concat(_write_layer_norm(graph, copies, weights, "norm"), *statistics, axis=2)
    return str(graph.Squeeze(features, [0]))


def write_patch_tokens(graph: GraphWriter, tokens: Value, weights: Weights) -> Value:
    """Add the nodes that drop the prefix tokens and apply the final layer normalization."""
    patches = graph.Slice(tokens, [_count_prefix_tokens(weights)], [2**31], [1])
    return _write_layer_norm(graph, patches, weights, "norm")


def normalize_patch_tokens(tokens: Floats, weights: Weights) -> Floats:
    """Apply `write_patch_tokens` in NumPy, to the output of either engine."""
    patches = tokens[:, _count_prefix_tokens(weights) :]
    patches = patches - patches.mean(axis=2, keepdims=True)
    patches /= np.sqrt((patches * patches).mean(axis=2, keepdims=True) + _LAYER_NORM_EPSILON)
    return np.asarray(patches * weights["norm.weight"] + weights["norm.bias"])


def write_frozen_layers(
    graph: GraphWriter,
    images: Value,
    description: EncoderDescription,
    weights: Weights,
    last_blocks: int,
) -> Value:
    """Add the nodes that map normalized `images` to the input tokens of the last blocks."""
    tokens = _write_embedding(graph, images, weights)
    for index in range(count_blocks(weights) - last_blocks):
        tokens = _BlockWriter(graph, weights, index, description.precision)(tokens, False)
    return tokens


def _count_prefix_tokens(weights: Weights) -> int:
    """Return the number of class and register tokens that precede the patch tokens."""
    return 1 + int(weights.get("reg_token", np.empty((1, 0))).shape[1])


def _write_embedding(graph: GraphWriter, images: Value, weights: Weights) -> Value:
    kernel, bias = weights["patch_embed.proj.weight"], weights["patch_embed.proj.bias"]
    patches = graph.Conv(images, kernel, bias, strides=kernel.shape[2:])
    patches = graph.Transpose(graph.Reshape(patches, [0, len(bias), -1]), perm=[0, 2, 1])
    if "reg_token" in weights:  # position embeddings apply only to patch tokens in these models
        token_offsets = np.hstack(
            [weights[name] for name in ("cls_token", "reg_token", "pos_embed")]
        )
    else:
        token_offsets = weights["pos_embed"].copy()
        token_offsets[:, :1] += weights["cls_token"]
    return str(
        graph.Add(graph.Pad(patches, [0, _count_prefix_tokens(weights), 0, 0, 0, 0]), token_offsets)
    )


def _write_layer_norm(graph: GraphWriter, tokens: Value, weights: Weights, name: str) -> Value:
    scale, shift = weights[f"{name}.weight"], weights[f"{name}.bias"]
    return str(graph.LayerNormalization(tokens, scale, shift, epsilon=_LAYER_NORM_EPSILON))


class _BlockWriter:
    def __init__(
        self,
        graph: GraphWriter,
        weights: Weights,
        index: int,
        precision: str,
        attention_bias: Value | None = None,
    ) -> None:
        self._attention_bias = attention_bias
        self._graph, self._weights, self._name = graph, weights, f"blocks.{index}"
        self._is_quantized = precision == "int8" and index >= _FLOAT_BLOCK_COUNT

    def __call__(self, tokens: Value, only_class_token: bool) -> Value:
        graph = self._graph
        normalized = _write_layer_norm(graph, tokens, self._weights, f"{self._name}.norm1")
        width = len(self._weights["norm.bias"])
        # Fold the attention scale, 1 / sqrt(_HEAD_DIM), into the query projection.
        weight, bias = self._get_layer_weights(
            "attn.qkv", np.repeat([_HEAD_DIM**-0.5, 1, 1], width)
        )
        if only_class_token:
            tokens, class_token = (
                graph.Slice(sequence, [0], [1], [1]) for sequence in (tokens, normalized)
            )
            query = self._write_linear(class_token, weight[:width], bias[:width])
            key_value = self._write_linear(normalized, weight[width:], bias[width:])
            key, value = graph.Split(key_value, output_count=2, num_outputs=2, axis=2)
        else:
            qkv = self._write_linear(normalized, weight, bias)
            query, key, value = graph.Split(qkv, output_count=3, num_outputs=3, axis=2)
        attention_output = self._write_attention(query, key, value, width)
        tokens = graph.Add(
            tokens,
            self._write_linear(attention_output, *self._fold_layer_scale("attn.proj", "ls1")),
        )
        normalized = _write_layer_norm(graph, tokens, self._weights, f"{self._name}.norm2")
        hidden = graph.Gelu(self._write_linear(normalized, *self._get_layer_weights("mlp.fc1")))
        return str(
            graph.Add(tokens, self._write_linear(hidden, *self._fold_layer_scale("mlp.fc2", "ls2")))
        )

    def _write_attention(self, query: Value, key: Value, value: Value, width: int) -> Value:
        graph = self._graph

        def split_heads(tokens: Value, *permutation: int) -> Value:
            reshaped = graph.Reshape(tokens, [0, 0, width // _HEAD_DIM, _HEAD_DIM])
            return str(graph.Transpose(reshaped, perm=permutation))

        scores = graph.MatMul(split_heads(query, 0, 2, 1, 3), split_heads(key, 0, 2, 3, 1))
        if self._attention_bias:
            scores = graph.Add(scores, self._attention_bias)
        context = graph.MatMul(graph.Softmax(scores, axis=-1), split_heads(value, 0, 2, 1, 3))
        return str(graph.Reshape(graph.Transpose(context, perm=[0, 2, 1, 3]), [0, 0, width]))

    def _fold_layer_scale(self, name: str, layer_scale: str) -> tuple[NDArray[Any], NDArray[Any]]:
        return self._get_layer_weights(name, self._weights[f"{self._name}.{layer_scale}.gamma"])

    def _get_layer_weights(self, name: str, scale: Any = None) -> tuple[NDArray[Any], NDArray[Any]]:
        weight, bias = (self._weights[f"{self._name}.{name}.{k}"] for k in ("weight", "bias"))
        if scale is None:
            return weight, bias
        scale = scale.astype(np.float32)
        return weight * scale[:, None], bias * scale

    def _write_linear(self, tokens: Value, weight: NDArray[Any], bias: NDArray[Any]) -> Value:
        graph = self._graph
        if not self._is_quantized:
            return str(graph.Add(graph.MatMul(tokens, weight.T), bias))
        # ONNX Runtime fuses the following operators into one kernel.
        weight_scales = np.abs(weight).max(axis=1) / np.float32(_MAX_QUANTIZED_WEIGHT) + np.float32(
            1e-12
        )
        quantized_weight = np.rint(weight / weight_scales[:, None]).astype(np.int8).T
        quantized_tokens, input_scale, zero_point = graph.DynamicQuantizeLinear(
            tokens, output_count=3
        )
        product = graph.Cast(
            graph.MatMulInteger(quantized_tokens, quantized_weight, zero_point), to=1
        )
        return str(graph.Add(graph.Mul(product, graph.Mul(input_scale, weight_scales)), bias))
