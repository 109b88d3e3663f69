"""Access control and request validation of the app's HTTP server."""

import io
import json
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

from PIL import Image

import fewshift
from tests.helpers import read_csv, to_flags


def make_client(address):
    url = urlsplit(address)

    def send_request(route, body=None, **headers):
        with closing(HTTPConnection(url.netloc, timeout=20)) as connection:
            path = route if route.startswith("/") else url.path + route
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    return send_request


def test_server_rejects_cross_origin_requests_and_unknown_resources(project, launch, cli):
    address = launch().address
    send_request, url = make_client(address), urlsplit(address)
    image = json.loads(send_request("state")[1])["next"][0]["id"]
    answer = {"id": image, "label": "red", "picked": "informative"}
    payload = {"answers": [answer]}

    for route in ("/", "/state", f"{url.path[:-2]}/state", "/static/app.js", "/%ff/state"):
        assert send_request(route)[0] == 403
    for headers in (
        {"Host": "localhost.test"},
        {"Origin": "http://localhost:1"},
        {"Origin": "null"},
    ):
        assert (
            send_request("state", **headers)[0]
            == send_request("answers", payload, **headers)[0]
            == 403
        )
    assert b"proxy" in send_request("state", Host="notebook.test")[1]
    assert b"proxy" not in send_request("/state")[1]
    Path("run/predictions.csv").unlink()
    Path("run/predictions.csv").symlink_to("model.json")
    assert send_request("gallery?page=-1")[0] == 400
    for route in (
        "predictions.csv",
        "images/..%2Fmodel.json/full",
        "images/field/red/0.png",
        "static/../sheet.py",
        "details/unknown",
    ):
        assert send_request(route)[0] == 404
    for invalid_fields in (
        {"id": "field/red/0.png"},
        {"label": " "},
        {"label": "a\nb"},
        {"label": 7},
        {"picked": "x"},
    ):
        assert send_request("answers", {"answers": [answer | invalid_fields]})[0] == 400
    assert not project.labels.exists()

    assert Image.open(io.BytesIO(send_request(f"images/{image}/full")[1])).size == (56, 40)
    tunnel_headers = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert send_request("answers", payload, **tunnel_headers)[0] == 200
    assert [row["label"] for row in read_csv(project.labels)] == ["red"]

    # The server locks the run directory, and does not overwrite external edits to labels.csv.
    for arguments in (
        ["label", "run"],
        ["fit", *to_flags(**project.options, out="run", overwrite=True)],
    ):
        assert "Another fewshift process" in cli(*arguments).err
    fewshift.load("run").save("copy")
    assert f"Cannot use --port {url.port}" in cli("label", "copy", "--port", url.port).err
    project.labels.write_text(edited := project.labels.read_text().replace(",red,", ",blue,"))
    status, message = send_request("undo", {"step": 0})
    assert (status, project.labels.read_text()) == (400, edited)
    assert b"Another program has changed" in message


WITHOUT_TORCH_SCRIPT = """
import mimetypes, sys
from fewshift.app import launch
mimetypes.add_type("text/plain", ".js")  # as the Windows registry may
launch.serve_app = lambda app, listener: print(
    listener.getsockname()[0], "torch" in sys.modules, mimetypes.guess_type("app.js")[0]
)
from fewshift.cli.main import main
main()
"""


def test_server_binds_loopback_sets_script_type_and_skips_pytorch(project):
    arguments = [
        sys.executable,
        "-c",
        WITHOUT_TORCH_SCRIPT,
        "label",
        "run",
        "--no-browser",
        "--device",
        "cpu",
    ]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=60, check=True)
    assert result.stdout.splitlines()[1:] == ["127.0.0.1 False text/javascript"]
