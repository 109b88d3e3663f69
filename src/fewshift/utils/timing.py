"""Microbenchmarks for estimating run times."""

import time
from collections.abc import Callable

_MIN_DURATION_SECONDS = 0.3


def time_call(function: Callable[[], object], wait: Callable[[], None] = lambda: None) -> float:
    """Return the mean seconds per call of `function`. `wait` synchronizes the device."""
    function()  # warm-up: the first call includes allocation and kernel selection
    wait()
    start_time, call_count = time.perf_counter(), 0
    while time.perf_counter() - start_time < _MIN_DURATION_SECONDS:
        function()
        call_count += 1
    wait()
    return (time.perf_counter() - start_time) / call_count
