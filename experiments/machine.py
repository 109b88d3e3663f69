"""Utilities for the timing scripts: timers, a FLOP counter and the hardware description."""

import platform
import subprocess
import sys
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

_WRAPPER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
seconds = time.perf_counter() - start_time
print(seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def measure_seconds(function, device, repeat_count=1):
    """Return the mean duration of `function`, synchronizing `device` before and after."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start_time = time.perf_counter()
    for _ in range(repeat_count):
        function()
    synchronize()
    return (time.perf_counter() - start_time) / repeat_count


def measure_process(*command):
    """Run `command`, and return its duration in seconds and its peak RSS in megabytes."""
    # Use an intermediate process, because a child's peak RSS includes its parent's RSS at fork.
    wrapper_command = [sys.executable, "-c", _WRAPPER_SCRIPT, *map(str, command)]
    return tuple(
        map(
            float,
            subprocess.run(wrapper_command, check=True, stdout=subprocess.PIPE).stdout.split(),
        )
    )


def count_flops(function):
    # The counter does not support every fused attention kernel.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def describe_hardware(hardware):
    """Print a description of `hardware`, and return its peak matmul throughput in FLOP/s."""
    matrix_size = 8192 if hardware.device.type == "cuda" else 2048
    matrix = torch.randn(matrix_size, matrix_size, device=hardware.device).to(
        getattr(torch, hardware.precision)
    )
    min_seconds = min(
        measure_seconds(lambda: matrix @ matrix, hardware.device, 3) for _ in range(5)
    )
    peak_flops = 2 * matrix_size**3 / min_seconds
    print(
        f"{hardware.name}, {platform.machine()} {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, PyTorch {torch.__version__}. "
        f"Peak in {hardware.precision}: {peak_flops / 1e9:,.0f} GFLOP/s.\n"
    )
    return peak_flops
