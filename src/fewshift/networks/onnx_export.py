"""Exporting a PyTorch backbone to ONNX."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fewshift.data.preprocessing import Preprocessing
from fewshift.networks.backbone import Architecture, Arrays, Backbone
from fewshift.networks.hardware import Hardware
from fewshift.utils.errors import FewshiftError, require_extra


def export_backbone(
    architecture: Architecture, weights: Arrays, preprocessing: Preprocessing, opset: int
) -> Any:
    """Return a float32 `onnx.ModelProto` from `images` to `features`, for any batch size."""
    require_extra("onnx", "Exporting this backbone", "onnxscript")
    backbone = Backbone.from_description(
        architecture, weights, preprocessing, Hardware.select("cpu", "float32")
    )
    _ = backbone.width  # a traced module validates its graph in the first forward pass
    for tensor in backbone.parameters():
        tensor.data = tensor.data.contiguous()
    try:
        with _suppress_exporter_warnings():
            program = torch.onnx.export(
                backbone.module,
                (torch.zeros(2, 3, *preprocessing.size),),
                input_names=["images"],
                output_names=["features"],
                dynamic_shapes=({0: torch.export.Dim("batch")},),
                opset_version=opset,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise FewshiftError(f"PyTorch cannot export this backbone to ONNX: {reason}") from error
    assert program
    proto = program.model_proto
    for element in (*proto.graph.node, *proto.graph.initializer):
        del element.metadata_props[:]  # stack traces, which contain local paths
    return proto


@contextmanager
def _suppress_exporter_warnings() -> Iterator[None]:
    """Suppress the exporter's warnings and log messages, which concern PyTorch internals."""
    logger = logging.getLogger("torch.onnx")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(previous_level)
