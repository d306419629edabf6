"""Chat templates. A template comes with a checkpoint, so it runs in a sandbox and sees only plain data."""

import atexit
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

MAX_SECONDS = 10.0  # Of processor time.
# The child finds Jinja where this process does, but the standard library comes before any file of the user's.
START = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


def render(template: str, variables: dict[str, Any]) -> str:
    tools = variables["tools"]
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError('tools must be a list of JSON objects such as {"type": "function", "function": {...}}')
    ran, text = sandbox.run(template, variables)
    if not ran:
        raise ValueError(f"the model's chat template failed on these messages: {text}")
    if tools and sandbox.run(template, variables | {"tools": None}) == (ran, text):
        raise ValueError("this model's chat template ignores tools; drop them, or load a model that calls tools")
    return text


class _Sandbox:
    """The process of `sandbox.py`. All templates and threads share one, which is replaced if it ends."""

    def __init__(self) -> None:
        self._process: Any = None
        self._turn = threading.RLock()
        atexit.register(self._stop)
        # A fork would inherit a lock that another thread holds, and nobody there would release it.
        release = self._turn.release
        os.register_at_fork(before=self._turn.acquire, after_in_parent=release, after_in_child=release)

    def start(self) -> None:
        """Returns at once, so that the process can get ready while a model loads."""
        with self._turn:
            if self._process is None or self._process.poll() is not None:  # After a fork too: it is not our child.
                self._stop()
                self._process = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-S",
                        "-c",
                        START,
                        Path(__file__).with_name("sandbox.py"),
                        *map(str, sys.path),
                    ],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,  # Ctrl-C is for us.
                )

    def run(self, template: str, variables: dict[str, Any]) -> tuple[bool, str]:
        """Whether the template ran, and its prompt or what went wrong."""
        with self._turn:
            self.start()
            process = self._process
            try:
                with suppress(BrokenPipeError):
                    pickle.dump((template, variables, MAX_SECONDS), process.stdin)
                    process.stdin.flush()
                answer = process.stdout.readline()
            except BaseException:  # The next caller must not get this one's answer.
                self._stop()
                raise
            if answer.endswith(b"\n"):
                return tuple(json.loads(answer))
            if process.wait() == -signal.SIGPROF:
                return False, f"it ran for more than {MAX_SECONDS:g} seconds"
            return False, f"its process ended with status {process.returncode}"

    def _stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:  # Closes its pipes, and waits.
                self._process.kill()


sandbox = _Sandbox()
