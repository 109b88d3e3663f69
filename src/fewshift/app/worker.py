"""A background thread that processes only the latest request."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from fewshift.utils.progress import log, suppress_progress

Request = TypeVar("Request")


class BackgroundWorker(Generic[Request]):
    """A request replaces any other that is still pending."""

    def __init__(self, process: Callable[[Request], None]) -> None:
        self.error = ""  # why the last request failed, if it did
        self.is_busy = False
        self._process = process
        self._pending: list[Request] = []
        self._lock = threading.Lock()

    @property
    def has_pending(self) -> bool:
        return bool(self._pending)

    def submit(self, request: Request) -> None:
        with self._lock:
            self._pending = [request]
            if not self.is_busy:
                self.is_busy = True
                threading.Thread(target=self._process_pending, daemon=True).start()

    def _process_pending(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self.is_busy = False
                    return
                request = self._pending.pop()
            try:
                with suppress_progress():
                    self._process(request)
                self.error = ""
            except Exception as error:  # a failed refit must not stop labels from being saved
                log.warning("The model could not be refitted: %r", error)
                self.error = f"The model could not be refitted: {error!r}. Labels are still saved."
