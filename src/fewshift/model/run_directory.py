"""A run's directory: locking it, and replacing its result atomically."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from fewshift.model import format
from fewshift.model.format import DESCRIPTION_FILE, WEIGHTS_FILE, StoredModel
from fewshift.model.migration import migrate_record
from fewshift.model.record import RunRecord
from fewshift.utils.errors import InputError
from fewshift.utils.files import open_atomically, translate_write_errors
from fewshift.utils.limits import MAX_RECORD_BYTES
from fewshift.utils.outputs import hash_file
from fewshift.utils.progress import log

RECORD_FILE = "record.json"
METRICS_FILE = "metrics.json"
PREDICTIONS_FILE = "predictions.csv"
REPORT_FILE = "report.html"
FEATURES_FILE = "features.safetensors"
HELD_OUT_FILE = "held_out.csv"
_FIRST_FORMAT_WITH_RECORD = 5
# In the order of their installation. The predictions are first, because a spreadsheet may have
# locked them. The description is last, because its presence marks the others as complete.
_RESULT_FILES = (
    *(PREDICTIONS_FILE, HELD_OUT_FILE, REPORT_FILE, FEATURES_FILE, WEIGHTS_FILE),
    *(METRICS_FILE, RECORD_FILE, DESCRIPTION_FILE),
)


@dataclass(frozen=True)
class StoredRecord:
    """A record that is read with its model but parsed on demand, since `predict` needs none."""

    file: Path
    data: bytes
    weights_sha256: str

    def parse(self) -> RunRecord | None:
        """Return None, with a warning, for a damaged file. The model is complete without it."""
        try:
            document = json.loads(self.data)
            if self.file.name == METRICS_FILE:
                return migrate_record(document, self.file.with_name(PREDICTIONS_FILE))
            record = RunRecord.model_validate(document)
        except (RecursionError, ValueError) as error:
            log.warning("%s is damaged, and is ignored: %s", self.file, str(error)[:200])
            return None
        if record.weights_sha256 != self.weights_sha256:
            log.warning("%s is from another run, and is ignored.", self.file)
            return None
        return record


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / ".fewshift-work"
        self._staged = self._work / "staged"
        self.checkpoint = self._work / "checkpoint.safetensors"

    @classmethod
    @contextmanager
    def lock(cls, path: Path) -> Iterator["RunDirectory"]:
        """Exclude other processes. If nothing is stored, a new directory is removed again."""
        from fewshift.utils.locks import acquire_lock  # `predict` does not need `filelock`

        directory, existed = cls(path), path.exists()
        work, lock_file = directory._work, directory._work / "lock"
        own_paths = (work, lock_file, directory._staged, directory.checkpoint)
        if link := next((each for each in own_paths if each.is_symlink()), None):
            raise InputError(f"{link} is a link, which fewshift did not make. Remove it.")
        with ExitStack() as stack:
            with translate_write_errors(path):
                work.mkdir(parents=True, exist_ok=True)
                if not stack.enter_context(acquire_lock(lock_file, blocking=False)):
                    raise InputError(f"Another fewshift process is writing to {path}.")
            try:
                directory._install_staged()
                directory._reject_foreign_files()
                yield directory
            finally:
                stack.close()  # Windows cannot delete a locked file
                if not (directory.checkpoint.exists() or directory._has_staged_result()):
                    shutil.rmtree(work, ignore_errors=True)
                    with suppress(OSError):
                        if not existed:
                            path.rmdir()

    def read_model(self) -> tuple[StoredModel, StoredRecord | None]:
        """Read the old run or the new one, at any moment of a replacement.

        Once the new weights are installed, their description may still be staged.
        """
        try:
            model = format.deserialize_model(self.path, [self.path, self._staged])
        except InputError:  # another process may have moved a file between two reads
            model = format.deserialize_model(self.path, [self.path, self._staged])
        return model, self._read_stored_record([model.described_in, self.path], model.document)

    def read_record(self) -> RunRecord | None:
        """Read the record of the installed run, without its weights."""
        if not self.is_finished:
            return None
        stored = self._read_stored_record([self.path], format.read_document(self.path))
        return stored.parse() if stored else None

    def _read_stored_record(
        self, directories: list[Path], document: dict[str, Any]
    ) -> StoredRecord | None:
        has_record = self._has_record(document)
        files = (path / (RECORD_FILE if has_record else METRICS_FILE) for path in directories)
        if (file := next((file for file in files if file.exists()), None)) is None:
            return None
        try:
            data = format.read_bytes(file, MAX_RECORD_BYTES)
        except InputError as error:
            log.warning("%s", error)
            return None
        return StoredRecord(file, data, str(document.get("weights_sha256")))

    @property
    def is_finished(self) -> bool:
        return (self.path / DESCRIPTION_FILE).exists()

    def contains(self, files: dict[str, bytes]) -> bool:
        paths = {self.path / name: data for name, data in files.items()}
        return all(path.exists() and path.read_bytes() == data for path, data in paths.items())

    def require_unused(self) -> None:
        if self.checkpoint.exists():
            raise InputError(
                f"{self.path} holds an unfinished run. Use --resume to go on with it, "
                "or --overwrite to start again."
            )
        if self.is_finished:
            raise InputError(
                f"{self.path} holds a finished run. Choose another directory, or use --overwrite."
            )

    def reject_result_as_input(self, file: Path, option: str) -> None:
        """Users correct `predictions.csv` in place and pass it back, and a run would replace it."""
        if file.resolve() in [(self.path / name).resolve() for name in _RESULT_FILES]:
            raise InputError(
                f"{option} {file} would be replaced by this run. Give it another name first."
            )

    def publish(self, files: dict[str, bytes]) -> None:
        """Stage the whole result, and only then install it."""
        shutil.rmtree(self._staged, ignore_errors=True)
        for name in sorted(files, key=_RESULT_FILES.index):
            with open_atomically(self._staged / name) as file:
                file.write(files[name])
        # A file that the new result lacks would otherwise be taken for part of it.
        for name in (name for name in _RESULT_FILES if name not in files):
            with translate_write_errors(self.path / name):
                self._preserve_edits(name)
                (self.path / name).unlink(missing_ok=True)
        self._install_staged()

    def _has_staged_result(self) -> bool:
        return (self._staged / DESCRIPTION_FILE).exists()

    def _install_staged(self) -> None:
        """This also completes the installation of a process that was killed during it."""
        if self._has_staged_result():
            for name in _RESULT_FILES:
                remedy = "move it. Repeating the command with --resume then finishes saving"
                with translate_write_errors(self.path / name, remedy):
                    if (self._staged / name).exists():
                        self._preserve_edits(name)
                        (self._staged / name).replace(self.path / name)
            self.checkpoint.unlink(missing_ok=True)

    def _preserve_edits(self, name: str) -> None:
        """Corrected predictions are labels, so keep the file unless it is known to be unedited."""
        file = self.path / name
        if name != PREDICTIONS_FILE or not file.is_file():
            return
        if (record := self.read_record()) and record.predictions_sha256 == hash_file(file):
            return
        names = (file.with_stem(f"predictions-edited-{number}") for number in count(1))
        file.rename(kept := next(path for path in names if not path.exists()))
        log.warning("%s may have been edited, so it is kept as %s.", file, kept.name)

    def _reject_foreign_files(self) -> None:
        present = [name for name in _RESULT_FILES if (self.path / name).exists()]
        with suppress(InputError):
            if self._has_record(format.read_document(self.path)):
                return
            # An earlier format did not write these two files, so they are the user's.
            present = [name for name in present if name in (FEATURES_FILE, HELD_OUT_FILE)]
        if present:
            raise InputError(
                f"{self.path / present[0]} is not part of a run that fewshift recognises, so "
                "it will not be replaced. Move it, or choose another directory."
            )

    @staticmethod
    def _has_record(document: dict[str, Any]) -> bool:
        return document.get("format_version") not in range(_FIRST_FORMAT_WITH_RECORD)


def read_checkpoint_metadata(path: Path, key: str) -> dict[str, Any]:
    try:
        with safe_open(path, "numpy") as file:
            return dict(json.loads(file.metadata()[key]))
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged. Start again with --overwrite.") from error
