"""Thread counts, and mapping over many items in chunks and in threads."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each thread may hold a full-size image, so this also bounds memory.
_MAX_THREADS = 16


@cache
def count_usable_cpus() -> int:
    """Allow for the process's affinity and for a container's CPU quota."""
    from joblib import cpu_count

    return int(cpu_count())


def get_thread_count() -> int:
    """Return `OMP_NUM_THREADS` or else the usable CPUs, or PyTorch's setting if that is lower."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    count = (given.isdecimal() and int(given)) or count_usable_cpus()
    torch = sys.modules.get("torch")
    return min(count, int(torch.get_num_threads())) if torch else count


def limit_native_threads() -> AbstractContextManager[object]:
    """BLAS sizes its thread pool by the host's cores, whatever the container's quota."""
    from threadpoolctl import ThreadpoolController

    pools, count = ThreadpoolController().select(user_api="blas"), get_thread_count()
    if any(pool["num_threads"] > count for pool in pools.info()):
        return pools.limit(limits=count)  # type: ignore[no-any-return]
    return nullcontext()


def split_chunks(items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Decoders, hash functions and ONNX Runtime all release the global interpreter lock."""
    if len(items) <= 1 or (thread_count := min(get_thread_count(), _MAX_THREADS, len(items))) == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(function, items))
