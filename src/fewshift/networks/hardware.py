"""PyTorch device and precision selection."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from numpy.typing import NDArray
from torch import Tensor

from fewshift.options.encoder import INT8_UNSUPPORTED_MESSAGE
from fewshift.utils.errors import InputError
from fewshift.utils.parallel import get_thread_count
from fewshift.utils.processes import get_process_group
from fewshift.utils.progress import log

_RESERVED_GPU_BYTES = 8 * 2**30
_MAX_HOST_BYTES_PER_DATASET = 2**28


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    bfloat16: bool

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        if precision == "int8":
            raise InputError(INT8_UNSUPPORTED_MESSAGE)
        if torch.get_num_threads() > (limit := get_thread_count()):  # it ignores a CPU quota
            torch.set_num_threads(limit)
        selected_device = _select_device(device, get_process_group().local_rank)
        use_bfloat16 = (
            _has_native_bfloat16(selected_device)
            if precision == "auto"
            else precision == "bfloat16"
        )
        return cls(selected_device, use_bfloat16)

    @property
    def precision(self) -> Literal["bfloat16", "float32"]:
        return "bfloat16" if self.bfloat16 else "float32"

    @property
    def name(self) -> str:
        is_gpu = self.device.type == "cuda"
        return torch.cuda.get_device_name(self.device) if is_gpu else self.device.type

    @property
    def inference_batch(self) -> int:
        # CPU throughput is highest when a batch's activations fit in the CPU cache.
        return {"cpu": 8, "mps": 32, "cuda": 128}[self.device.type]

    def get_memory_budget(self) -> int:
        """Return the memory budget, in bytes, for preloading one more dataset on this device."""
        if self.device.type != "cuda":
            return _MAX_HOST_BYTES_PER_DATASET
        return (torch.cuda.mem_get_info(self.device)[0] - _RESERVED_GPU_BYTES) // 2

    def autocast(self) -> torch.autocast:
        # CUDA graphs require cache_enabled=False; a forward pass casts each weight once anyway.
        return torch.autocast(self.device.type, torch.bfloat16, self.bfloat16, cache_enabled=False)

    @contextmanager
    def disable_tf32(self) -> Iterator[None]:
        """Disable TF32 (10-bit mantissa), CUDA's default for float32 convolutions."""
        backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn.conv]  # type: ignore[attr-defined]
        active_backends = backends if self.device.type == "cuda" and not self.bfloat16 else []
        previous_precisions = [backend.fp32_precision for backend in active_backends]
        for backend in active_backends:
            backend.fp32_precision = "ieee"
        try:
            yield
        finally:
            for backend, precision in zip(active_backends, previous_precisions, strict=True):
                backend.fp32_precision = precision

    def set_seed(self, seed: int) -> None:
        """Seed the CPU and device RNGs. `torch.manual_seed` is too slow to call every step."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    @contextmanager
    def fork_rng(self) -> Iterator[None]:
        """Restore the CPU and device RNG states on exit."""
        devices = [] if self.device.type == "cpu" else [self.device]
        with torch.random.fork_rng(devices, device_type=self.device.type):
            yield


def copy_to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy `array` to `device`. On CUDA, the copy is asynchronous, from pinned memory."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def release_memory() -> None:
    """Free the tensors and CUDA graphs of finished trainers, which are in reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()


def _select_device(name: str, local_rank: int | None) -> torch.device:
    device_counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    available_types = [device_type for device_type, count in device_counts.items() if count]
    device_type, _, index_text = (available_types[0] if name == "auto" else name.lower()).partition(
        ":"
    )
    if not (index_text or "0").isdecimal() or int(index_text or 0) >= device_counts.get(
        device_type, 0
    ):
        gpu_names = [f"cuda:{index}" for index in range(device_counts["cuda"])]
        raise InputError(
            f"--device {name}: this machine has {', '.join(available_types + gpu_names)}."
        )
    if device_type == "cuda" and local_rank is not None:
        torch.cuda.set_device(int(index_text) if index_text else local_rank % device_counts["cuda"])
    if device_type != "cuda":
        return torch.device(device_type)
    device = torch.device(
        device_type, int(index_text) if index_text else torch.cuda.current_device()
    )
    if kernel_error := _detect_kernel_error(device):
        message = f"This build of PyTorch cannot run on {device} ({kernel_error})"
        if name != "auto":
            raise InputError(
                f"--device {name}: {message}. Install a compatible build, or use the CPU."
            )
        log.warning("%s, so the CPU is used.", message)
        return torch.device("cpu")
    return device


def _detect_kernel_error(device: torch.device) -> str | None:
    """Return the error from a test kernel, or None. A build may not support this GPU model."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


def _has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        avx512_disabled = torch.backends.cpu.get_cpu_capability() != "AVX512"
        return (
            bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
            and not avx512_disabled
        )
    return False  # on MPS, PyTorch cannot distinguish native from emulated bfloat16
