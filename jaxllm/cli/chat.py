"""`jaxllm chat`."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from jaxllm.cli.console import complain, describe, note
from jaxllm.cli.options import Loading, Settings, System, with_draft_model
from jaxllm.cli.prompts import Framing

if TYPE_CHECKING:
    from jaxllm.cli.chat_session import Session

_COMMAND = re.compile(r"/(?P<name>[\w?-]*)(?:[ \t]+(?P<argument>.*))?")  # One line, and not a path such as /usr/bin.


def chat(*, system: System = None, loading: Loading, flags: Settings) -> None:
    """Talk with a model."""
    settings = flags.given()
    model = loading.load()
    Framing(system=system).check(model)
    from jaxllm.cli.chat_session import Session

    session, interactive = Session(model, system, with_draft_model(settings, loading)), sys.stdin.isatty()
    if not session.is_templated:
        complain("warning", "this model has no chat template, so it continues each line by itself")
    if interactive:
        note("/help lists the commands, and /exit or Ctrl-D leaves.")
    for text in _inputs(_line_editor() if interactive else lambda _: input(), interactive):
        if text.strip() in ("/exit", "/quit"):
            break
        try:
            _take(session, text)
        except (KeyboardInterrupt, ValueError, OSError) as error:
            # A script's later turns would rest on one that never happened.
            if not interactive or isinstance(error, BrokenPipeError):
                raise
            outcome = "Nothing has changed" if _COMMAND.fullmatch(text.strip()) else "That turn is left out"
            note(f"{outcome}: {describe(error) or 'interrupted'}.")


def _take(session: "Session", text: str) -> None:
    if command := _COMMAND.fullmatch(text.strip()):
        session.run_command(command["name"], command["argument"] or "")
    elif text.strip():
        session.answer(re.sub(r"^/(?=/\w)", "", text))


def _line_editor() -> Callable[[str], str]:
    """It keeps a history, and takes a paste whole, so that a newline in one sends nothing."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.output import create_output

    return PromptSession(output=create_output(always_prefer_tty=True)).prompt


def _inputs(read_line: Callable[[str], str], interactive: bool) -> Iterator[str]:
    with contextlib.suppress(EOFError):
        while True:
            try:
                text = read_line(">>> ")
                while text.endswith("\\"):
                    text = f"{text[:-1]}\n{read_line('... ')}"
            except KeyboardInterrupt:
                if not interactive:
                    raise
                note("The conversation is kept. /exit or Ctrl-D leaves.")
            else:
                yield text
