"""Chat templates. A template comes with a checkpoint, so it runs in a sandbox and sees only plain data."""

import atexit
import json
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from jaxllm.text.markers import Markers, secret_number
from jaxllm.text.messages import REASONING_FIELDS, text_of

MAX_SECONDS = 10.0  # Of processor time.
# The child finds Jinja where this process does, but the standard library comes before any file of the user's.
START = "import runpy, sys; sys.path += sys.argv[2:]; runpy.run_path(sys.argv[1], run_name='__main__')"


# Arguments of transformers' `apply_chat_template` that would change the ids, with the values that ask for nothing.
_UNSUPPORTED = {
    "conversation": None,
    "padding": False,
    "truncation": False,
    "max_length": None,
    "tokenizer_kwargs": {},
    "sanitize_control_tokens": True,
}


def check_variables(variables: dict[str, Any]) -> None:
    for name, neutral in _UNSUPPORTED.items():
        if variables.get(name) not in (None, neutral):
            raise ValueError(f"the chat template's argument {name} is not supported; leave it out")


def render(template: str, variables: dict[str, Any], continue_final_message: bool | str, markers: Markers) -> str:
    tools, messages = variables["tools"], variables["messages"]
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError('tools must be a list of JSON objects such as {"type": "function", "function": {...}}')
    has_parts = any(isinstance(message["content"], list) for message in messages)
    if has_parts and not _takes_parts(template, variables, markers):
        messages = [message | {"content": text_of(message["content"])} for message in messages]
    end_tag = secret_number()
    if continue_final_message:
        field = "content" if continue_final_message is True else continue_final_message
        messages = [*messages[:-1], _with_suffix(messages[-1], field, f"{end_tag} ")]
    variables = variables | {"messages": messages}
    other_names = {"xml_tools": tools} if tools and "xml_tools" in template else {}  # SmolLM3's reads only this one.
    ran, text = sandbox.run(template, other_names | variables)
    if not ran:
        raise ValueError(f"the model's chat template failed on these messages: {text.replace(end_tag, '')}")
    if tools and sandbox.run(template, variables | {"tools": None}) == (ran, text):
        raise ValueError("this model's chat template ignores tools; drop them, or load a model that calls tools")
    return _cut_at(text, end_tag) if continue_final_message else text


def _takes_parts(template: str, variables: dict[str, Any], markers: Markers) -> bool:
    """Whether the template writes out each text part, found by giving it a tag in the place of each.

    One that takes a string fails on a list, drops it, or prints it with its keys.
    """
    tag, parts, probe = secret_number(), 0, []
    for message in variables["messages"]:
        if isinstance(message["content"], list):
            texts = [part["text"].strip() for part in message["content"]]
            if markers.count("".join(texts)) > sum(map(markers.count, texts)):  # Joined, they would make a marker.
                return False
            parts += len(texts)
            message = message | {"content": [{"type": "text", "text": tag}] * len(texts)}
        probe.append(message)
    ran, text = sandbox.run(template, variables | {"messages": probe})
    return ran and text.count(tag) >= parts and not re.search(rf"""text['"]: ?['"]{tag}""", text)


def _with_suffix(message: dict[str, Any], field: Any, suffix: str) -> dict[str, Any]:
    if not isinstance(field, str):
        raise ValueError("continue_final_message must be True, False or the name of a field of the last message")
    value = message.get(field)
    if field == "content" and isinstance(value, list):
        return message | {field: [*value[:-1], _with_suffix(value[-1], "text", suffix)]}
    if not isinstance(value, str):
        raise ValueError(f"continue_final_message is set, but the last message has no text in {field!r}")
    same = [name for name in REASONING_FIELDS if message.get(name) == value] if field in REASONING_FIELDS else [field]
    return message | dict.fromkeys(same, value + suffix)


def _cut_at(text: str, end_tag: str) -> str:
    before, found, after = text.rpartition(end_tag)
    if not found:
        raise ValueError("continue_final_message is set, but the model's chat template leaves that text out")
    # If the space after the tag is gone, the template trims, and would have trimmed the message's own end.
    return (before if after.startswith(" ") else before.rstrip()).replace(f"{end_tag} ", "").replace(end_tag, "")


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
