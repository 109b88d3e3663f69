"""Atomic file writes, and translation of write errors."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from fewshift.utils.errors import FewshiftError, InputError

PathLike = str | os.PathLike[str]

DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DEFAULT_HINT = "choose another path"


@contextmanager
def translate_write_errors(path: Path | str, hint: str = _DEFAULT_HINT) -> Iterator[None]:
    """Convert an `OSError` to a `FewshiftError` that includes `path`, the cause and `hint`."""
    try:
        yield
    except BrokenPipeError:
        raise  # the reader closed the pipe, for example `head`
    except OSError as error:
        message = f"Cannot write {path}: {error.strerror or error}."
        if error.errno in DISK_FULL_ERRNOS:
            raise FewshiftError(f"{message} Free some disk space, or {hint}.") from error
        raise InputError(
            f"{message} Close any program that has it open, check the path and its permissions, "
            f"or {hint}."
        ) from error


def is_stream(path: Path) -> bool:
    """Return whether `path` is a device or a pipe, which has no content to overwrite."""
    return path.exists() and not path.is_file() and not path.is_dir()


@contextmanager
def open_atomically(
    path: Path, mode: str = "wb", hint: str = _DEFAULT_HINT, **open_kwargs: Any
) -> Iterator[IO[Any]]:
    """Open a temporary file that atomically replaces `path` after it is written and synced.

    For a symlink, the target is replaced. A device or pipe is written directly.
    """
    with translate_write_errors(path, hint):
        if is_stream(path):
            with path.open(mode, **open_kwargs) as file:
                yield file
            return
        target = Path(os.path.realpath(path))
        temporary_path = target.with_name(f".{target.name[:40]}.{uuid.uuid4().hex[:8]}.partial")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open(mode, **open_kwargs) as file:
                with suppress(OSError):  # preserve permissions, if the file system supports them
                    shutil.copymode(target, temporary_path)
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
