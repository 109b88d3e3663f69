"""The benchmark results directory: one JSON file and one safetensors file per run."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from fewshift.benchmark.datasets import DomainPair
from fewshift.benchmark.grid import Variant
from fewshift.model.format import read_json, to_json
from fewshift.options.learner import ORACLES
from fewshift.utils.errors import InputError
from fewshift.utils.files import open_atomically, translate_write_errors
from fewshift.utils.locks import acquire_lock

FORMAT_VERSION = 1
_IDENTITY_FIELDS = {"dataset", "task", "shots", "seed", "method", "variant", "options", "versions"}


class Run(BaseModel):
    """The stored record of a planned, failed or finished run. Only a finished run has `scores`."""

    format: Literal["fewshift-run"] = "fewshift-run"
    format_version: int = FORMAT_VERSION
    dataset: str
    task: DomainPair
    shots: int
    seed: int
    method: str
    variant: Variant
    options: dict[str, Any]
    versions: dict[str, str]  # digests of the method's code, the images and the backbone's weights
    training_code: str = ""  # TRAINING_VERSION, the part of the code digest common to all methods
    classes: list[str]
    # Options that differ from the paper's; None if it did not use this dataset, split or method.
    departures: dict[str, Any] | None
    device: str = ""
    seconds: float = 0
    pretraining_steps: int = 0
    error: str | None = None
    scores: dict[str, float] = {}
    selection: dict[str, Any] = {}
    curve: list[dict[str, float]] = []
    losses: list[dict[str, float]] = []

    @property
    def id(self) -> str:
        identity = json.dumps(
            self.model_dump(mode="json", include=_IDENTITY_FIELDS), sort_keys=True
        )
        return hashlib.sha256(identity.encode()).hexdigest()[:20]

    @property
    def is_oracle(self) -> bool:
        return self.options.get("corrector") in ORACLES


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._runs_directory = path / "runs"
        self._work_directory = path / ".fewshift-work"
        self._versions_file = path / "current.json"

    def is_finished(self, run: Run) -> bool:
        return self._get_record_path(run).exists() and bool(
            _read_run(self._get_record_path(run)).scores
        )

    def register_runs(self, runs: list[Run]) -> None:
        """Store a record for each unfinished run, and mark the runs' `versions` as current.

        Tables then report these runs as missing instead of showing outdated results.
        """
        with translate_write_errors(self.path):
            self._work_directory.mkdir(parents=True, exist_ok=True)
        with acquire_lock(self._work_directory / "current.lock", blocking=True):
            versions = self._read_versions()
            for run in runs:
                versions |= run.versions
                with self._try_lock(run) as is_acquired:
                    if is_acquired and not self.is_finished(run):
                        self.save_run(run)  # clears `error`, so a failed run is retried
            with open_atomically(self._versions_file) as file:
                file.write(to_json(versions))

    @contextmanager
    def claim_run(self, run: Run) -> Iterator[bool]:
        """Yield True if `run` is pending and its lock was acquired. A process exit releases it."""
        with self._try_lock(run) as is_acquired:
            stored = _read_run(self._get_record_path(run))
            yield is_acquired and not (stored.scores or stored.error)

    def _try_lock(self, run: Run) -> AbstractContextManager[bool]:
        return acquire_lock(self._work_directory / f"{run.id}.lock", blocking=False)

    def get_checkpoint_path(self, run: Run) -> Path:
        return self._work_directory / f"{run.id}.safetensors"

    def save_run(self, run: Run, arrays: dict[str, Tensor] | None = None) -> None:
        if arrays:
            with open_atomically(self._get_record_path(run).with_suffix(".safetensors")) as file:
                file.write(save({name: value.contiguous() for name, value in arrays.items()}))
        with open_atomically(self._get_record_path(run)) as file:
            file.write(run.model_dump_json().encode())
        if run.scores:
            self.get_checkpoint_path(run).unlink(missing_ok=True)

    def load_arrays(self, run: Run) -> dict[str, Tensor]:
        file = self._get_record_path(run).with_suffix(".safetensors")
        try:
            return load_file(file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read {file}: {error}") from error

    def load_runs(self) -> tuple[list[Run], list[Run]]:
        """Return the current runs, and the finished runs whose `versions` are outdated."""
        runs, versions = (
            list(map(_read_run, sorted(self._runs_directory.glob("*.json")))),
            self._read_versions(),
        )
        if not runs:
            raise InputError(f"{self.path} contains no benchmark runs.")

        def is_current(run: Run) -> bool:
            return all(
                versions.get(name, digest) == digest for name, digest in run.versions.items()
            )

        outdated = [run for run in runs if run.scores and not is_current(run)]
        return list(filter(is_current, runs)), outdated

    def _read_versions(self) -> dict[str, str]:
        return dict(read_json(self._versions_file)) if self._versions_file.exists() else {}

    def _get_record_path(self, run: Run) -> Path:
        return self._runs_directory / f"{run.id}.json"


def _read_run(file: Path) -> Run:
    document = read_json(file)
    if isinstance(document, dict) and document.get("format_version", 1) != FORMAT_VERSION:
        raise InputError(
            f"{file} has format_version {document['format_version']}; expected {FORMAT_VERSION}. "
            "Upgrade fewshift."
        )
    try:
        return Run.model_validate(document)
    except ValidationError:
        raise InputError(
            f"{file} is damaged, or is not a benchmark run. Remove it from the directory."
        ) from None
