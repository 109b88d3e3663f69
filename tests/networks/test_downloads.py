"""Download failures, tested against a local mock of the Hugging Face Hub."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants as hub_constants

import fewshift
from tests.helpers import TINY_BACKBONE, to_flags

DEFAULT_BACKBONE = "vit_small_patch14_dinov2.lvd142m"

# Disable the Hub client's retry backoff, which would take minutes.
NO_BACKOFF_SCRIPT = """
import time
time.sleep = lambda seconds: None
from fewshift.cli.main import main
main()
"""


class FailingHubHandler(BaseHTTPRequestHandler):
    """Sends headers and closes the connection without a body. As a proxy, it returns 407."""

    def do_HEAD(self):
        self.send_response(200)
        for name, value in {
            "ETag": "a" * 64,
            "X-Repo-Commit": "b" * 40,
            "Content-Length": 9999,
        }.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()

    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, template, *values):
        self.server.requests.append(self.command)


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), FailingHubHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("environment", "expected_method"),
    [
        # This timeout would overflow `poll` before any request, unless it is capped.
        ({"HF_ENDPOINT": "http://{hub}", "HF_HUB_ETAG_TIMEOUT": "1500000000"}, "GET"),
        ({"HF_ENDPOINT": "https://{hub}", "HTTPS_PROXY": "http://{hub}"}, "CONNECT"),
        ({"HF_ENDPOINT": "http://{hub}", "HF_HUB_OFFLINE": "1"}, None),
    ],
    ids=["connection closed", "proxy authentication required", "offline"],
)
def test_download_failure_reports_workaround_without_traceback(
    task, tmp_path, hub, environment, expected_method
):
    base_environment = {
        k: v for k, v in os.environ.items() if "PROXY" not in k.upper() and k[:3] != "HF_"
    }
    overrides = {k: v.format(hub=f"127.0.0.1:{hub.server_port}") for k, v in environment.items()}
    options = task | {"backbone": DEFAULT_BACKBONE, "image_size": 56, "device": "cpu"}
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            NO_BACKOFF_SCRIPT,
            "fit",
            *to_flags(**options, out=tmp_path / "run"),
        ],
        env=base_environment | overrides | {"HF_HOME": str(tmp_path / "hub")},
        capture_output=True,
        text=True,
    )
    assert expected_method in hub.requests if expected_method else not hub.requests
    assert (result.returncode, "Traceback" in result.stderr) == (2, False)
    assert f"--backbone FILE.safetensors --architecture {DEFAULT_BACKBONE}" in result.stderr


def test_timm_download_failure_reports_workaround(task, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(
        fewshift.InputError, match=f"FILE.safetensors --architecture {TINY_BACKBONE}"
    ):
        fewshift.fit(**task)
