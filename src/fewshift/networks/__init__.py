"""Backbones, the classification head, augmentation, batch sampling and device selection."""

from fewshift.utils.errors import require_pytorch

require_pytorch("A GPU, bfloat16, or a backbone other than DINOv2 in timm's safetensors")
