"""`jaxllm chat`."""

import contextlib
import functools
import importlib
import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jaxllm
from jaxllm.cli.console import complain, note, show
from jaxllm.cli.options import Loading, Settings, System, with_draft_model
from jaxllm.cli.prompts import Framing
from jaxllm.cli.replies import follow

if TYPE_CHECKING:
    from jaxllm import Chat

HELP = "/undo drops the last turn, /reset all of them, and /exit or Ctrl-D leaves. End a line with \\ to add another."


def chat(*, system: System = None, loading: Loading, flags: Settings) -> None:
    """Talk with a model."""
    settings = flags.given()
    model = loading.load()
    framing, interactive = Framing(system=system), sys.stdin.isatty()
    framing.check(model)
    settings = with_draft_model(settings, loading)
    conversation = jaxllm.Chat(model, system)
    messages, opening = conversation.messages, len(conversation.messages)
    if not (templated := framing.is_chat(model)):
        complain("warning", "this model has no chat template, so it continues each line by itself")
    if interactive:
        note(HELP)
    for text in _turns(interactive):
        match text.strip():
            case "/exit" | "/quit":
                break
            case "/undo":
                note("Dropped the last turn." if len(messages) > opening else "There is nothing to undo.")
                del messages[max(len(messages) - 2, opening) :]
            case "/reset":
                note("Dropped every turn.")
                del messages[opening:]
            case command if re.fullmatch(r"/\w*", command):
                note(HELP)
            case "":
                pass
            case _:
                try:
                    _answer(conversation, templated, text, settings)
                except (KeyboardInterrupt, ValueError) as error:
                    if not interactive:  # A script's later turns would rest on one that never happened.
                        raise
                    note(f"That turn is left out: {str(error) or 'interrupted'}.")


def _turns(interactive: bool) -> Iterator[str]:
    if interactive:
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # Gives `input` line editing and a history.
    with contextlib.suppress(EOFError):
        while True:
            text = input(">>> " * interactive)
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input('... ' * interactive)}"
            yield text
    if interactive:
        show("\n")


def _answer(conversation: "Chat", templated: bool, text: str, settings: dict[str, Any]) -> None:
    send = conversation.send if templated else functools.partial(jaxllm.generate, conversation.model)
    stream = conversation.stream if templated else functools.partial(jaxllm.stream, conversation.model)
    if (conversation.model.defaults | settings).get("num_beams", 1) > 1:
        reply = send(text, **settings)
        show(f"{reply.text}\n")
    else:
        reply, _ = follow(stream(text, **settings))
    if reply.finish_reason == "length":
        note("(length limit reached)")
