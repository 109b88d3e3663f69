"""Run an exported model with only ONNX Runtime, Pillow and NumPy.

python predict_onnx.py model.onnx IMAGE...
"""

import json
import os
import sys

import numpy as np
from PIL import Image, ImageOps

# ONNX Runtime sends telemetry unless this variable is set before the import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime


def load_image(path, preprocessing):
    image = Image.open(path)
    image.draft(None, (preprocessing["jpeg_draft"], preprocessing["jpeg_draft"]))
    image = ImageOps.exif_transpose(image).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    height, width = preprocessing["size"]
    resample = Image.Resampling[preprocessing["interpolation"].upper()]
    image = image.resize(preprocessing.get("resize_to", preprocessing["size"])[::-1], resample)
    left, top = (image.width - width) // 2, (image.height - height) // 2  # 0 without a centre crop
    image = image.crop((left, top, left + width, top + height))
    # Keep float32 and this operation order: int8 quantization is sensitive to rounding errors.
    mean, std = np.float32(preprocessing["mean"]), np.float32(preprocessing["std"])
    return ((np.asarray(image, np.float32) / 255 - mean) / std).transpose(2, 0, 1)


def run_inference(model_path, image_paths):
    """Return the class names and the model's outputs by name, each with one row per image.

    `probabilities` is always present. The boolean outputs `none` and `review` are optional.
    """
    session = onnxruntime.InferenceSession(model_path)
    metadata = session.get_modelmeta().custom_metadata_map
    inputs = {}
    for name in (each.name for each in session.get_inputs()):  # for each backbone, and any tiles
        preprocessing = json.loads(metadata[name.replace("images", "preprocessing")])
        inputs[name] = np.stack([load_image(path, preprocessing) for path in image_paths])
    output_names = [output.name for output in session.get_outputs()]
    outputs = dict(zip(output_names, session.run(output_names, inputs), strict=True))
    return json.loads(metadata["classes"]), outputs


def predict(model_path, image_paths):
    """Return the class names and the probabilities, of shape (image_count, class_count)."""
    classes, outputs = run_inference(model_path, image_paths)
    return classes, outputs["probabilities"]


if __name__ == "__main__":
    classes, outputs = run_inference(sys.argv[1], sys.argv[2:])
    for index, path in enumerate(sys.argv[2:]):
        probabilities = outputs["probabilities"][index]
        prediction = f"{classes[probabilities.argmax()]} {probabilities.max():.3f}"
        if "none" in outputs and outputs["none"][index]:
            prediction = "(none)"
        if "review" in outputs and outputs["review"][index]:
            prediction += " (review)"
        print(path, prediction)
