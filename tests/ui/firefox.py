"""A minimal client for Marionette, Firefox's own protocol. Playwright needs a patched Firefox."""

import json
import socket
import subprocess
import time
from contextlib import contextmanager

ELEMENT_KEY = "element-6066-11e4-a52e-4f735466cecf"  # fixed by the WebDriver specification
TIMEOUT_SECONDS = 120


def wait_until(get_value):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


class Firefox:
    def __init__(self, stream, download_directory):
        self._stream, self.download_directory = stream, download_directory
        self._receive()  # the greeting
        capabilities = {"timeouts": {"implicit": 1000 * TIMEOUT_SECONDS}}
        self.send("NewSession", **capabilities)

    def _receive(self):
        length = b"".join(iter(lambda: self._stream.read(1).strip(b":"), b""))
        return json.loads(self._stream.read(int(length)))

    def send(self, command, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive()
        assert not error, error
        return result and result.get("value")

    def find_element(self, selector):
        """Wait until the page accepts input, and has an element for `selector`."""
        selector = f"body[aria-busy=false] {selector}"
        return self.send("FindElement", using="css selector", value=selector)[ELEMENT_KEY]

    def click(self, selector):
        self.send("ElementClick", id=self.find_element(selector))

    def get_property(self, selector, name="textContent"):
        return self.send("GetElementProperty", id=self.find_element(selector), name=name)

    def press_key(self, key):
        """Press `key`, and return the name of the image displayed before the key press."""
        name, actions = self.get_property("#name"), ("keyDown", "keyUp")
        keyboard = {"type": "key", "id": "keys"}
        keyboard["actions"] = [{"type": action, "value": key} for action in actions]
        self.send("PerformActions", actions=[keyboard])
        return name


@contextmanager
def launch_firefox(executable, profile):
    (downloads := profile / "downloads").mkdir(parents=True)
    preferences = {
        "marionette.port": 0,  # any free port, which Firefox writes to `port_file`
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
        "browser.download.alwaysOpenPanel": False,
        "dom.ipc.processPrelaunch.enabled": False,
        "network.dns.disabled": True,  # so that Firefox's own services reach no host
    }
    lines = (f"user_pref({json.dumps(k)}, {json.dumps(v)});\n" for k, v in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    arguments = [executable, "--headless", "--marionette", "--no-remote", "--profile", profile]
    port_file = profile / "MarionetteActivePort"
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL) as process:
        try:
            port = wait_until(lambda: port_file.exists() and port_file.read_text().strip())
            with (
                socket.create_connection(("127.0.0.1", int(port)), 2 * TIMEOUT_SECONDS) as client,
                client.makefile("rwb") as stream,
            ):
                yield Firefox(stream, downloads)
        finally:
            process.kill()
