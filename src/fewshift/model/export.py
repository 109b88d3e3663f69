"""Export a model as one ONNX file with metadata, verified against `predict` before writing."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.compose

from fewshift.data.preprocessing import Preprocessing
from fewshift.features.description import is_dinov2
from fewshift.features.encoder import Encoder
from fewshift.features.loading import open_saved_encoder
from fewshift.features.onnx_engine import generate_probe_images
from fewshift.features.onnx_graph import (
    OPSET,
    GraphWriter,
    Shape,
    Value,
    make_model,
)
from fewshift.features.onnx_session import disable_telemetry, open_session
from fewshift.features.tiles import PatchEncoder
from fewshift.features.vit_graph import write_vit
from fewshift.model.classifier import translate_model_errors
from fewshift.model.model import Model
from fewshift.model.symbolic import SymbolicTensor
from fewshift.utils.errors import FewshiftError, InputError
from fewshift.utils.files import is_stream, open_atomically

_TILES_INPUT = "images_tiled"
_TOLERANCE = 1e-3  # maximum absolute error of a probability
_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's 2 GiB limit, minus 16 MiB reserved for the graph


def resolve_export_precision(model: Model, precision: str) -> str:
    """Resolve "auto" to int8 or float32. ONNX Runtime has no bfloat16 CPU kernels."""
    if precision not in ("auto", "float32", "int8"):
        raise InputError(f"--precision should be auto, float32 or int8; got {precision!r}.")
    default_precision = "int8" if model.encoder.description.precision == "int8" else "float32"
    return default_precision if precision == "auto" else precision


def export_model(model: Model, out: Path, overwrite: bool, precision: str) -> float:
    """Write `model` to `out`, and return the maximum absolute error relative to `predict`."""
    if out.exists() and not (overwrite or is_stream(out)):
        raise InputError(f"--out {out} exists. Choose another name, or use --overwrite.")
    precision = resolve_export_precision(model, precision)
    first, *extras = [(each.description, each.weights) for each in model.encoder.components]
    encoder = open_saved_encoder(*first, "cpu", precision, extras)
    weight_bytes = sum(
        array.nbytes for each in encoder.components for array in each.weights.values()
    )
    if weight_bytes > _MAX_WEIGHT_BYTES:
        raise InputError(
            f"The model's weights ({weight_bytes:,} bytes) exceed the 2 GB limit of an ONNX file."
        )
    patches = model.patches and model.patches._replace(
        encoder=PatchEncoder(encoder, model.patches.encoder.tiling)
    )
    model = replace(model, encoder=encoder, patches=patches)
    with translate_model_errors(model.directory):
        proto = _build_onnx_model(model)
        onnx.helper.set_model_props(proto, _build_metadata(model))
        serialized_model = proto.SerializeToString()
        max_error = _compute_max_difference(serialized_model, model)
    if not max_error <= _TOLERANCE:
        raise FewshiftError(
            f"The ONNX outputs differ from `predict` by up to {max_error:.2g}, which exceeds the "
            f"tolerance of {_TOLERANCE}. Nothing was written."
        )
    with open_atomically(out) as file:
        file.write(serialized_model)
    return max_error


def _get_encoders_by_input(encoder: Encoder) -> dict[Value, Encoder]:
    """Name an input for each backbone: `images`, `images_2`, `images_3` and so on."""
    extras = {f"images_{number}": each for number, each in enumerate(encoder.extra_encoders, 2)}
    return {"images": encoder, **extras}


def _get_preprocessing_by_input(model: Model) -> dict[Value, Preprocessing]:
    encoders = _get_encoders_by_input(model.encoder)
    inputs = {name: each.description.preprocessing for name, each in encoders.items()}
    return inputs | ({_TILES_INPUT: model.patches.encoder.preprocessing} if model.patches else {})


def _concatenate_features(encoder: Encoder, outputs: list[Any]) -> Any:
    first, *extras = outputs
    extras = [rows[:, :width] for rows, width in zip(extras, encoder.extra_widths, strict=True)]
    return np.hstack([first, *extras]) if extras else first


def _build_onnx_model(model: Model) -> onnx.ModelProto:
    graph, encoders = GraphWriter("fewshift."), _get_encoders_by_input(model.encoder)
    features = [
        SymbolicTensor(graph, _write_backbone(graph, each, name)) for name, each in encoders.items()
    ]
    tokens = model.patches and SymbolicTensor(
        graph, model.patches.encoder.write_graph(graph, _TILES_INPUT)
    )
    outputs = _compute_outputs(model, features, tokens)
    shapes: dict[Value, Shape] = {
        graph.name_output(tensor.value, name): ["batch"] for name, tensor in outputs.items()
    }
    shapes["probabilities"].append(len(model.classes))
    inputs: dict[Value, Shape] = {
        name: ["batch", 3, *each.size] for name, each in _get_preprocessing_by_input(model).items()
    }
    proto = make_model(graph.build_graph(inputs, shapes))
    for decision in proto.graph.output[1:]:
        decision.type.tensor_type.elem_type = onnx.TensorProto.BOOL
    return proto


def _write_backbone(graph: GraphWriter, encoder: Encoder, input_name: Value) -> Value:
    description = encoder.description
    if is_dinov2(description.architecture):
        return _write_dinov2(graph, encoder, input_name)
    from fewshift.networks.onnx_export import export_backbone

    disable_telemetry()
    backbone = export_backbone(
        description.architecture, encoder.weights, description.preprocessing, OPSET
    ).graph
    if input_name != "images":  # PyTorch generates the same tensor names for each backbone
        onnx.compose.add_prefix_graph(backbone, f"{input_name}.", inplace=True)
        graph.name_output(input_name, backbone.input[0].name)
    graph.nodes += backbone.node
    graph.constants += backbone.initializer
    return str(backbone.output[0].name)


def _write_dinov2(graph: GraphWriter, encoder: Encoder, input_name: Value) -> Value:
    description = encoder.description
    if description.precision != "int8":
        return write_vit(graph, input_name, description, encoder.weights)
    # Scan over single images, so that int8 quantization ranges do not depend on the batch.
    body = GraphWriter("image.")
    embedding = write_vit(body, body.Unsqueeze("image", [0]), description, encoder.weights)
    embedding = body.Squeeze(embedding, [0])
    body_graph = body.build_graph(
        {"image": [3, *description.preprocessing.size]}, {embedding: [description.total_width]}
    )
    return str(graph.Scan(input_name, body=body_graph, num_scan_inputs=1))


def _compute_outputs(model: Model, backbone_outputs: list[Any], tokens: Any) -> dict[str, Any]:
    features = _concatenate_features(model.encoder, backbone_outputs)
    if model.patches:
        features = np.hstack([features, model.patches.detector.compute_logits(tokens)])
    decisions = model.decide(features)
    outputs = {"probabilities": decisions.probabilities, "none": decisions.none}
    outputs["review"] = decisions.review
    return {name: value for name, value in outputs.items() if value is not None}


def _build_metadata(model: Model) -> dict[str, str]:
    metadata = {"classes": json.dumps(model.classes), "model_id": model.id}
    for name, preprocessing in _get_preprocessing_by_input(model).items():
        spec = _describe_preprocessing(model, preprocessing)
        metadata[name.replace("images", "preprocessing")] = json.dumps(spec)
    return metadata


def _describe_preprocessing(model: Model, preprocessing: Preprocessing) -> dict[str, Any]:
    resize_step = "Resize the whole frame to size (height, width) with Pillow's interpolation."
    if preprocessing.centre_crop:
        resize_step = (
            "Resize the whole frame to resize_to (height, width) with Pillow's "
            "interpolation, and crop its centre to size."
        )
    return asdict(preprocessing) | {
        "resize_to": preprocessing.training_size
        if preprocessing.centre_crop
        else preprocessing.size,
        "jpeg_draft": preprocessing.min_decoded_side,
        "levels": {dtype: level._asdict() for dtype, level in model.levels.items()},
        "steps": "Let a JPEG decoder shrink the image to no less than jpeg_draft a side. "
        "Map deep samples to 0-255 by levels. Apply the EXIF orientation, put transparency on "
        f"white and convert to RGB. {resize_step} Divide by 255, subtract mean and divide by std. "
        "Stack as float32 (batch, 3, height, width).",
    }


def _compute_max_difference(serialized_model: bytes, model: Model) -> float:
    """Return the maximum absolute error at batch sizes 1 and 5. A boolean mismatch counts as 1."""
    session = open_session(serialized_model)
    errors = []
    for batch_size in (1, 5):
        inputs, pixels = {}, {}
        for name, preprocessing in _get_preprocessing_by_input(model).items():
            pixels[name] = generate_probe_images(preprocessing.size, batch_size)
            inputs[name] = preprocessing.normalize(pixels[name])
        encoders = _get_encoders_by_input(model.encoder)
        features = [each.engine.run(pixels[name]) for name, each in encoders.items()]
        tokens = model.patches and np.stack([*map(model.patches.encoder.run, pixels[_TILES_INPUT])])
        expected = _compute_outputs(model, features, tokens)
        actual = session.run(list(expected), inputs)
        errors += [
            np.abs(a.astype(float) - b).max()
            for a, b in zip(expected.values(), actual, strict=True)
        ]
    return float(np.max(errors))
