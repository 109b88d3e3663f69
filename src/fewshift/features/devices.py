"""Device and precision validation, without importing PyTorch on CPU-only machines."""

import ctypes
import logging
import os
import platform
import sys
from contextlib import suppress

from fewshift.options.encoder import PRECISIONS
from fewshift.utils.cache import CacheFile
from fewshift.utils.errors import PYTORCH_MODULES, FewshiftError, InputError, has_pytorch

_NVIDIA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_AMD_DRIVER = "/dev/kfd"


def resolve_device(device: str) -> str:
    """Resolve the `device` option to `cpu`, `mps` or `cuda:N`."""
    if (device := device.lower()) == "cpu" or (device == "auto" and not _may_have_gpu()):
        return "cpu"
    if device == "auto" and not has_pytorch():
        _suggest_pytorch_once()
        return "cpu"
    from fewshift.networks.hardware import Hardware

    return str(Hardware.select(device).device)


def require_precision(precision: str) -> str:
    if precision.lower() not in PRECISIONS:
        raise InputError(
            f"--precision should be one of {', '.join(PRECISIONS)}; got {precision!r}."
        )
    return precision.lower()


def _suggest_pytorch_once() -> None:
    """Warn once per cache directory. If that is read-only, the warning is omitted."""
    if (marker := CacheFile("notice", ["gpu", platform.node()])).get() is None:
        with suppress(FewshiftError):
            marker.put(b"")
            logging.getLogger("fewshift").warning(
                "This machine seems to have a GPU, but fewshift is using the CPU. With the 'torch' "
                "extra, the GPU extracts features, which is most of the time of a first fit: "
                f"pip install {' '.join(PYTORCH_MODULES)}"
            )


def _may_have_gpu() -> bool:
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    with suppress(OSError):
        return bool(ctypes.CDLL(_NVIDIA_DRIVER))
    return os.path.exists(_AMD_DRIVER)
