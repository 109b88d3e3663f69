"""Locks between processes, on any file system."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout


@contextmanager
def acquire_lock(path: Path, blocking: bool) -> Iterator[bool]:
    """Yield whether the lock was acquired, which with `blocking` it always is."""
    try:
        lock: BaseFileLock = FileLock(path)
        try:
            lock.acquire(blocking=blocking)
        except OSError as error:
            if error.errno != errno.ENOLCK:  # from NFS without a lock manager
                raise
            (lock := SoftFileLock(path.with_name(f"{path.name}.soft"))).acquire(blocking=blocking)
    except Timeout:
        yield False
        return
    try:
        yield True
    finally:
        lock.release()
