"""ONNX Runtime sessions. They do not need `onnx`, which is slow to import."""

import os
from typing import Any


def disable_telemetry() -> None:
    """Disable ONNX Runtime telemetry. Call this before the first import of `onnxruntime`."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def open_session(model: bytes) -> Any:
    """Create a CPU inference session that runs each call on the calling thread."""
    disable_telemetry()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # fatal only; errors are raised as exceptions
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
