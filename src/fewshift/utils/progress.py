"""Progress reporting and logging, both to stderr."""

import logging
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import partial
from typing import NamedTuple

log = logging.getLogger("fewshift")

# C0 and C1 controls other than newline and tab, and the bidirectional overrides.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_LOG_INTERVAL_SECONDS = 15
_quiet = ContextVar("quiet", default=False)


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that class and file names cannot inject terminal sequences."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def _escape_log_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), ()
    return True


log.addFilter(_escape_log_record)


class ProgressEvent(NamedTuple):
    """A callback's argument. `values` holds the mean of each loss term since the last event."""

    step: int
    steps: int
    values: dict[str, float]


Callback = Callable[[ProgressEvent], object]
_callbacks: ContextVar[tuple[Callback, ...]] = ContextVar("callbacks", default=())


@contextmanager
def register_callbacks(*callbacks: Callback | None) -> Iterator[None]:
    token = _callbacks.set(tuple(callback for callback in callbacks if callback is not None))
    try:
        yield
    finally:
        _callbacks.reset(token)


def notify_callbacks(event: ProgressEvent) -> None:
    for callback in _callbacks.get():
        callback(event)


@contextmanager
def suppress_progress(quiet: bool = True) -> Iterator[None]:
    """Suppress progress output within this context if `quiet`. Warnings are still logged."""
    token = _quiet.set(quiet or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def print_status(text: str) -> None:
    """Print a persistent status line to stderr, unless progress is suppressed."""
    if not _quiet.get():
        print(escape_control_characters(text), file=sys.stderr, flush=True)


def print_terminal_status(text: str) -> None:
    """Print a status line only if stderr is a terminal."""
    if sys.stderr.isatty():
        print_status(text)


@contextmanager
def track_progress(description: str, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar, or logs periodically without a terminal."""
    if not _quiet.get() and (sys.stderr.isatty() or "ipykernel" in sys.modules):
        with _show_progress_bar(description, total, done) as advance:
            yield advance
        return
    start_time = last_log_time = time.monotonic()
    initial_count = done

    def log_progress(count: int) -> None:
        nonlocal done, last_log_time
        done += count
        now = time.monotonic()
        if now - last_log_time > _LOG_INTERVAL_SECONDS and done > initial_count:
            last_log_time = now
            remaining_seconds = (now - start_time) * (total - done) / (done - initial_count)
            remaining_time = timedelta(seconds=round(remaining_seconds))
            print_status(f"{description}: {done:,}/{total:,}, {remaining_time} left")

    yield log_progress


@contextmanager
def _show_progress_bar(description: str, total: int, done: int) -> Iterator[Callable[[int], None]]:
    from rich import progress as rich
    from rich.console import Console

    with rich.Progress(
        rich.TextColumn("{task.description}"),
        rich.BarColumn(),
        rich.MofNCompleteColumn(),
        rich.TimeRemainingColumn(),
        rich.TextColumn("left"),
        console=Console(stderr=True, markup=False, highlight=False),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        speed_estimate_period=120,
    ) as bar:
        yield partial(bar.advance, bar.add_task(description, total=total, completed=done))
