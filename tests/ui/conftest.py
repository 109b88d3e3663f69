import os
import shutil
import subprocess
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

import fewshift
from tests.helpers import TINY, build_command, write_set
from tests.ui.firefox import launch_firefox


def find_browser(*names):
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not on the PATH")
    return path


@pytest.fixture(scope="module")
def browser():
    path = find_browser("chromium", "google-chrome")
    with sync_playwright() as playwright:
        # Without the flag, Chromium composites each frame on an emulated GPU, which is slow.
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


@pytest.fixture
def firefox(tmp_path):
    with launch_firefox(find_browser("firefox-esr", "firefox"), tmp_path / "firefox") as client:
        yield client


@pytest.fixture
def visit(browser):
    """Return a function that opens a file or the app's URL in a new tab.

    The test fails on any page error, and on any request outside that URL or the file's directory.
    """
    context, errors = browser.new_context(has_touch=True), []
    context.set_default_timeout(20_000)

    def record_console_message(message):
        # Some tests kill the server or cause HTTP errors on purpose.
        if "Failed to load resource" not in message.text:
            errors.append(message.text)

    def open_page(location, width=1200, height=800):
        address, page = (
            location if isinstance(location, str) else location.as_uri(),
            context.new_page(),
        )
        page.set_viewport_size({"width": width, "height": height})
        page.on("pageerror", errors.append)
        page.on("console", record_console_message)
        page.on("dialog", lambda dialog: dialog.accept())
        allowed = address if isinstance(location, str) else location.parent.as_uri()
        page.on("request", lambda r: r.url.startswith(allowed) or errors.append(r.url))
        page.goto(address)
        return page

    yield open_page
    context.close()
    assert errors == []


PROJECT_OPTIONS = TINY | {"source": "source", "unlabeled": "field"}


@pytest.fixture(scope="session")
def project_template(tmp_path_factory):
    """The images of `project`, and a cache of their features."""
    directory = tmp_path_factory.mktemp("template")
    write_set(directory / "project/source", 8, seed=1)
    write_set(directory / "project/field", 40, seed=2, tint=35)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEWSHIFT_CACHE", str(directory / "cache"))
        patch.chdir(directory / "project")
        fewshift.fit(**PROJECT_OPTIONS)
    return directory


@pytest.fixture
def project(project_template, tmp_path, private_cache, monkeypatch):
    """A run with no labels, fitted with relative paths in the working directory."""
    shutil.copytree(project_template / "cache", private_cache, dirs_exist_ok=True)
    monkeypatch.chdir(
        directory := shutil.copytree(project_template / "project", tmp_path / "project")
    )
    fewshift.fit(**(options := dict(PROJECT_OPTIONS)), out="run")
    return SimpleNamespace(
        directory=directory, options=options, labels=directory / "run/labels.csv"
    )


@pytest.fixture
def launch():
    """Return a function that starts `fewshift label` in a subprocess."""
    processes = []

    def start_app(run="run", *arguments, **options):
        arguments = build_command("label", run, "--no-browser", *arguments)
        processes.append(
            process := subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True, **options)
        )
        process.address = process.stdout.readline().strip()
        assert process.address.startswith("http://127.0.0.1:")
        return process

    yield start_app
    for process in processes:
        process.kill()
        process.communicate()
