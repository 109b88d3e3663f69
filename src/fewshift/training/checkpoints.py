"""Save, load and schedule the checkpoints from which an interrupted run resumes."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load, save
from torch import Tensor

from fewshift.model.run_directory import read_checkpoint_metadata
from fewshift.utils.files import open_atomically
from fewshift.utils.processes import SINGLE_PROCESS, ProcessGroup

_MIN_INTERVAL_SECONDS = 10
_MAX_OVERHEAD_PROPORTION = 0.02


class CheckpointState(NamedTuple):
    tensor_groups: dict[str, dict[str, Tensor]]
    metadata: dict[str, Any]  # JSON-serialisable


class Checkpoints:
    """Manages one checkpoint file. It stores `identity`, so that only the same run can resume."""

    def __init__(
        self,
        path: Path,
        identity: dict[str, Any],
        resume: bool,
        processes: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        self._processes = processes
        self._path = path
        self._identity = identity
        self._resume = resume
        self._next_save_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    def should_save(self, last: bool) -> bool:
        return self._processes.is_leader and (last or time.monotonic() >= self._next_save_time)

    def save(self, state: CheckpointState) -> None:
        start_time = time.monotonic()
        metadata = {"identity": json.dumps(self._identity), "facts": json.dumps(state.metadata)}
        # Copy each tensor, because safetensors rejects tensors that share memory.
        tensors = {
            f"{group_name}/{name}": value.to("cpu", copy=True).contiguous()
            for group_name, group in state.tensor_groups.items()
            for name, value in group.items()
        }
        with open_atomically(self._path) as file:
            file.write(save(tensors, metadata))
        save_seconds = time.monotonic() - start_time
        self._next_save_time = time.monotonic() + max(
            _MIN_INTERVAL_SECONDS, save_seconds / _MAX_OVERHEAD_PROPORTION
        )

    def load(self) -> CheckpointState | None:
        """Return the saved state, or None. Only the leader process reads the file."""
        return self._processes.run_on_leader(self._read_state)

    def _read_state(self) -> CheckpointState | None:
        if not (self._resume and self._path.exists()):
            return None
        tensor_groups: dict[str, dict[str, Tensor]] = {}
        # Do not memory-map the file: Windows cannot replace a memory-mapped file.
        for key, value in load(self._path.read_bytes()).items():
            group_name, _, name = key.partition("/")
            tensor_groups.setdefault(group_name, {})[name] = value
        return CheckpointState(tensor_groups, read_checkpoint_metadata(self._path, "facts"))
