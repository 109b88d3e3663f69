"""Launch the labelling app for a run directory."""

import os
import secrets
import socket
import sys
import threading
import webbrowser
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from fewshift.app.reopening import ReopenedRun
from fewshift.app.server import create_app
from fewshift.app.session import LabelSession
from fewshift.model.model import Model
from fewshift.model.run_directory import RunDirectory
from fewshift.utils.errors import InputError, translate_memory_errors
from fewshift.utils.parallel import limit_native_threads
from fewshift.utils.progress import log, print_status, print_terminal_status
from fewshift.workflow.sheets import describe_unfitted_answers

_LOOPBACK_IP = "127.0.0.1"
_GIL_SWITCH_SECONDS = 0.0005  # limits how long a refit blocks request handlers


def run_app(
    directory: Path, port: int, open_browser: bool, device: str, on_finish: Callable[[Model], None]
) -> None:
    """Serve the app until Ctrl-C, locking `directory` against `fit` and other app instances."""
    model = Model.load(directory, device, "auto")
    with (
        RunDirectory.lock(directory) as run_directory,
        open_listener(port) as listener,
        limit_native_threads(),
    ):
        run = ReopenedRun(run_directory, model)
        print_terminal_status(f"Opening {directory}. That takes about as long as fitting it again.")
        if model.settings.get("tune"):
            print_status("The app's figure is for the model without --tune. Finish tunes it again.")
        with translate_memory_errors():
            session = LabelSession(run.load_state(), run.file, run.learner, run.renamed)
        session.set_saved_record(model.get_relocated_record())
        _warn_if_outdated(session, directory)

        def finish_run() -> Model:
            with translate_memory_errors():
                on_finish(final_model := run.finish())
            return final_model

        token = secrets.token_urlsafe(18)
        app = create_app(session, model, finish_run, token)
        with suppress(KeyboardInterrupt):
            _announce_url(listener.getsockname()[1], token, run.file.path, open_browser)
            serve_app(app, listener)
        _warn_if_outdated(session, directory)


def _warn_if_outdated(session: LabelSession, directory: Path) -> None:
    if session.unfitted_count:
        log.warning("%s", describe_unfitted_answers(directory, session.unfitted_count))


def serve_app(app: ASGIApp, listener: socket.socket) -> None:
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none")).run(
        [listener]
    )


def open_listener(port: int) -> socket.socket:
    try:
        listener = socket.create_server((_LOOPBACK_IP, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise InputError(f"Cannot use --port {port}: {reason}. Choose another port.") from error
    # Accepted sockets inherit TCP_NODELAY. Nagle's algorithm can delay a response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _announce_url(port: int, token: str, label_path: Path, open_browser: bool) -> None:
    print(url := f"http://{_LOOPBACK_IP}:{port}/{token}/", flush=True)
    print_status(
        f"Label at that address. Each label is saved at once in {label_path}. Ctrl-C stops the app."
    )
    if "SSH_CONNECTION" in os.environ:
        print_status(
            f"On your own computer, first run: ssh -N -L {port}:{_LOOPBACK_IP}:{port} THIS-MACHINE"
        )
    elif open_browser:
        threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
