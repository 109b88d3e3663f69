"""Feature extraction: the encoder, its PyTorch and ONNX Runtime engines, and the feature cache."""
