"""A conversation at the terminal: its turns, its settings, and the commands that change them."""

import bisect
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_type_hints

import jaxllm
from jaxllm.cli import compiling
from jaxllm.cli.chat_file import SavedChat, read_chat, write_chat
from jaxllm.cli.console import counted, note, parse_json, show
from jaxllm.cli.options import Settings, from_json
from jaxllm.cli.prompts import Framing
from jaxllm.cli.replies import cut_off, follow, show_reasoning
from jaxllm.engine.model import Model
from jaxllm.engine.prompts import template_arguments, token_ids
from jaxllm.engine.settings import DEFAULTS, prepare

HELP = """\
/undo             Drop the last turn.
/reset            Drop every turn. The system message stays.
/set              List the settings.
/set NAME VALUE   Change one, as in /set temperature 0.7 or /set system Be brief. Without a value, drop it.
/save FILE        Write the messages and the settings to a file.
/load FILE        Carry on from such a file.
/exit             Leave, as Ctrl-D does.
End a line with \\ to add another. Start a message with // to send one /."""
# A draft changes no reply, and may name a model, which no file should get to load.
SETTING_TYPES = {name: kind for name, kind in get_type_hints(Settings).items() if name != "draft"}


class Session:
    def __init__(self, model: Model, system: str | None, settings: dict[str, Any]) -> None:
        self.model, self.settings = model, settings
        self.is_templated = Framing().is_chat(model)
        self.chat = jaxllm.Chat(model, system)
        self._files: set[Path] = set()  # Those that hold this conversation, and so may be written again.

    def run_command(self, name: str, argument: str) -> None:
        plain: dict[str, Callable[[], None]] = {"undo": self._undo, "reset": self._reset, "help": lambda: note(HELP)}
        with_argument: dict[str, Callable[[str], None]] = {"set": self._set, "save": self._save, "load": self._load}
        if name in with_argument:
            with_argument[name](argument)
        elif name not in plain:
            raise ValueError(f"there is no command /{name}; /help lists them, and //{name} sends it as text")
        elif argument:
            raise ValueError(f"/{name} takes nothing after it")
        else:
            plain[name]()

    def answer(self, text: str) -> None:
        """A turn that fails or is interrupted changes nothing."""
        before = list(self.chat.messages)
        try:
            if self.is_templated:
                self._make_room(text)
            self._reply(text)
        except BaseException:
            self.chat.messages[:] = before
            raise

    def _reply(self, text: str) -> None:
        send = self.chat.send if self.is_templated else functools.partial(jaxllm.generate, self.model)
        stream = self.chat.stream if self.is_templated else functools.partial(jaxllm.stream, self.model)
        if (self.model.defaults | self.settings).get("num_beams", 1) > 1:
            with compiling.noticing():
                reply = send(text, **self.settings)
            show_reasoning(f"{reply.reasoning}\n\n" if reply.reasoning else "")
            show(f"{reply.text}\n")
        else:
            reply, _ = follow(stream(text, **self.settings))
        if remark := cut_off([reply]):
            note(remark)

    @property
    def _turn_starts(self) -> list[int]:
        return [index for index, message in enumerate(self.chat.messages) if message["role"] == "user"]

    def _make_room(self, text: str) -> None:
        """Drops the oldest turns, where the prompt would leave too little of the context for the reply."""
        messages = self.chat.messages
        starts = [*self._turn_starts, len(messages)]
        context = min(self.model.max_context, self.model.engine.max_computed)
        budget = (DEFAULTS | self.model.defaults)["max_new_tokens"]
        budget = self.settings.get("max_new_tokens", context if self.model.reasons else budget)
        limit = context - min(budget, context // 4)

        def length_without(turns: int) -> int:
            prompt = [*messages[: starts[0]], *messages[starts[turns] :], {"role": "user", "content": text}]
            return len(token_ids(self.model, prompt, **template_arguments(self.settings)))

        turns = len(starts) - 1
        if not turns or length_without(0) <= limit or length_without(turns) > context:  # Then the call says why.
            return
        # What is left has to be prefilled again, so enough goes for several more turns to fit.
        dropped = bisect.bisect_left(range(turns), True, key=lambda count: length_without(count) <= limit * 3 // 4)
        del messages[starts[0] : starts[dropped]]
        oldest = counted(dropped, "turn")
        note(f"The context of {context:,} tokens is full, so the model no longer sees its oldest {oldest}.")

    def _undo(self) -> None:
        starts = self._turn_starts
        note("Dropped the last turn." if starts else "There is nothing to undo.")
        if starts:
            del self.chat.messages[starts[-1] :]

    def _reset(self) -> None:
        note("Dropped every turn.")
        self.chat.messages[:] = self._system_messages

    @property
    def _system_messages(self) -> list[dict[str, Any]]:
        return [message for message in self.chat.messages[:1] if message["role"] == "system"]

    @property
    def _plain_settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name in SETTING_TYPES}

    def _set(self, argument: str) -> None:
        name, _, text = argument.partition(" ")
        name, text = name.replace("-", "_"), text.strip()
        if not name:
            system = [("system", message["content"]) for message in self._system_messages]
            values = [*system, *self._plain_settings.items()]
            lines = [f"{key} {json.dumps(value, ensure_ascii=False)}" for key, value in values]
            note("\n".join(lines) or "Every setting has its default.")
            return
        if name == "system":
            Framing(system=text or None).check(self.model)
            self.chat.messages[: len(self._system_messages)] = [{"role": "system", "content": text}] if text else []
        else:
            _check_name(name)
            others = {key: value for key, value in self.settings.items() if key != name}
            self._adopt(others | (_parsed_setting(name, text) if text else {}))
        note(f"Set {name}." if text else f"Dropped {name}.")

    def _adopt(self, settings: dict[str, Any]) -> None:
        prepare(self.model, Framing().prompt(self.model, "Hi"), **settings)  # It finds every mistake.
        self.settings = settings

    def _save(self, argument: str) -> None:
        path = _path(argument, "save")
        if path.exists() and path not in self._files:
            raise ValueError(f"{path} already exists; choose another name")
        write_chat(path, SavedChat(self.chat.messages, self._plain_settings))
        self._files.add(path)
        note(f"Saved {counted(len(self._turn_starts), 'turn')} in {path}.")

    def _load(self, argument: str) -> None:
        path = _path(argument, "load")
        saved = read_chat(path)
        if saved.messages and not self.is_templated:
            raise ValueError("this model has no chat template, so it cannot carry on a conversation")
        for name in saved.settings:
            _check_name(name)
        self._adopt(self.settings | from_json(saved.settings))
        self.chat.messages[:] = saved.messages
        self._files = {path}
        settings = f", and set {', '.join(saved.settings)}" if saved.settings else ""
        note(f"Loaded {counted(len(self._turn_starts), 'turn')}{settings}.")


def _check_name(name: str) -> None:
    if name not in SETTING_TYPES:
        raise ValueError(f"there is no setting {name!r:.80}; the settings are system, {', '.join(SETTING_TYPES)}")


def _parsed_setting(name: str, text: str) -> dict[str, Any]:
    """As the flag of that name would be read. `stop` is one string, or a JSON list of them."""
    is_text = SETTING_TYPES[name] == str | None
    if name == "stop" and not text.startswith('["'):
        return {name: [text]}
    value: Any = (
        text if is_text else parse_json(text.lower() if text in ("True", "False") else text, f"the value of {name}")
    )
    return Settings(**{name: value}).given()


def _path(argument: str, command: str) -> Path:
    if not argument:
        raise ValueError(f"/{command} needs the name of a file")
    return Path(argument).expanduser().resolve()
