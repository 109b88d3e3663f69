"""Distribute work across `torchrun` processes. With a single process, calls run locally."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

from fewshift.utils.errors import FewshiftError

Item = TypeVar("Item")
Result = TypeVar("Result")

# In a benchmark grid, a finished rank can block for the duration of another rank's run.
# `torchrun` terminates the job if any rank fails.
_TIMEOUT = timedelta(days=30)


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    count: int = 1
    local_rank: int | None = None  # rank within this node; selects the GPU

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, the only process that writes files and prints output."""
        return self.rank == 0

    def to_single_process(self) -> "ProcessGroup":
        """Return a group that contains only this process, with the same `local_rank`."""
        return ProcessGroup(local_rank=self.local_rank)

    def gather(self, value: Item) -> list[Item]:
        if self.count == 1:
            return [value]
        from torch import distributed as dist

        values: list[Any] = [None] * self.count
        dist.all_gather_object(values, value)
        return values

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Shard `items` across ranks, and return all results in order on every rank.

        A `FewshiftError` on any rank is raised on all ranks, to avoid a deadlock.
        """
        try:
            shards: list[Any] = self.gather(
                [function(item) for item in items[self.rank :: self.count]]
            )
        except FewshiftError as error:
            self.gather(error)
            raise
        for shard in shards:
            if isinstance(shard, FewshiftError):
                raise shard
        return [shards[index % self.count][index // self.count] for index in range(len(items))]

    def run_on_leader(self, function: Callable[[], Result]) -> Result:
        return self.map(lambda call: call(), [function])[0]


SINGLE_PROCESS = ProcessGroup()
_current_group = ContextVar("processes", default=SINGLE_PROCESS)


def get_process_group() -> ProcessGroup:
    return _current_group.get()


@contextmanager
def run_locally() -> Iterator[None]:
    """Disable distributed execution within this context."""
    token = _current_group.set(get_process_group().to_single_process())
    try:
        yield
    finally:
        _current_group.reset(token)


@contextmanager
def distributed() -> Iterator[None]:
    """Distribute the fewshift calls in this context across the `torchrun` processes.

    Every rank must make the same calls. Distribution is opt-in, because a program may call
    `predict` on one rank only. If `WORLD_SIZE` is unset or 1, this has no effect.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    import torch
    from torch import distributed as dist

    if owns_group := not dist.is_initialized():
        use_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo", timeout=_TIMEOUT)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    token = _current_group.set(ProcessGroup(dist.get_rank(), dist.get_world_size(), local_rank))
    try:
        yield
    finally:
        _current_group.reset(token)
        if owns_group:
            dist.destroy_process_group()
