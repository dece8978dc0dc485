"""A minimal WebDriver BiDi client for the system's Firefox. Playwright supports only its own build of Firefox."""

import json
import os
import shutil
import subprocess
import time
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

TIMEOUT_SECONDS = 120
ARROW_RIGHT = "\ue014"
ESCAPE = "\ue00c"


@contextmanager
def launch_firefox(profile_directory):
    """Yield a `FirefoxPage`, or skip the test if Firefox is not installed."""
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if not executable:
        pytest.skip("needs Firefox on PATH")
    client = pytest.importorskip("websockets.sync.client")

    command = [executable, "--headless", "--no-remote", "--profile", profile_directory, "--remote-debugging-port=0"]
    # As root, Firefox refuses a home directory that another user owns, as in a CI container.
    with subprocess.Popen(command, env=os.environ | {"HOME": str(profile_directory)}) as process:
        try:
            url = _wait_for_server_url(process, profile_directory)
            with client.connect(url, proxy=None, open_timeout=TIMEOUT_SECONDS) as connection:
                yield FirefoxPage(connection)
        finally:
            process.kill()


def _wait_for_server_url(process, profile_directory):
    path = Path(profile_directory, "WebDriverBiDiServer.json")
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if path.exists() and (text := path.read_text()):
            return "ws://{ws_host}:{ws_port}/session".format(**json.loads(text))
        time.sleep(0.1)
    raise RuntimeError(f"Firefox did not write {path} within {TIMEOUT_SECONDS} s. Its exit code is {process.poll()}.")


class FirefoxPage:
    """One tab, which receives native input events."""

    def __init__(self, connection):
        self._connection = connection
        self._command_ids = count()
        self._send_command("session.new", capabilities={})
        self._context = self._send_command("browsingContext.create", type="tab")["context"]

    def _send_command(self, method, **parameters):
        self._connection.send(json.dumps({"id": next(self._command_ids), "method": method, "params": parameters}))
        response = json.loads(self._connection.recv(TIMEOUT_SECONDS))  # Without subscriptions, there are no events.
        assert response["type"] == "success", response
        return response["result"]

    def open_file(self, path, viewport):
        self._send_command("browsingContext.setViewport", context=self._context, viewport=viewport)
        self._send_command("browsingContext.navigate", context=self._context, url=path.as_uri(), wait="complete")

    def evaluate(self, expression):
        """Return the value of a JavaScript expression, after pending layout and rendering."""
        next_frame = "new Promise(resolve => requestAnimationFrame(() => requestAnimationFrame(resolve)))"
        script = f"{next_frame}.then(() => JSON.stringify({expression} ?? null))"
        target = {"context": self._context}
        evaluation = self._send_command("script.evaluate", expression=script, target=target, awaitPromise=True)
        assert evaluation["type"] == "success", evaluation
        return json.loads(evaluation["result"]["value"])

    def get_text(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).innerText")

    def get_rectangle(self, selector):
        return self.evaluate(f"document.querySelector({selector!r}).getBoundingClientRect()")

    def click_element(self, selector):
        self.evaluate(f"document.querySelector({selector!r}).scrollIntoView({{block: 'center'}})")
        rectangle = self.get_rectangle(selector)
        self.click_at(rectangle["x"] + rectangle["width"] / 2, rectangle["y"] + rectangle["height"] / 2)

    def click_at(self, x, y):
        move = {"type": "pointerMove", "x": round(x), "y": round(y)}
        self._perform_actions(
            "pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        )

    def press_keys(self, keys):
        self._perform_actions("key", [{"type": event, "value": key} for key in keys for event in ("keyDown", "keyUp")])

    def _perform_actions(self, source_type, actions):
        source = {"type": source_type, "id": source_type, "actions": actions}
        self._send_command("input.performActions", context=self._context, actions=[source])
