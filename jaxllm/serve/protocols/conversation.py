"""Builds the messages that a chat template takes, for protocols that send a turn as separate items or blocks."""

from collections.abc import Sequence
from typing import Protocol

from jaxllm.serve.protocols.base import Json
from jaxllm.serve.protocols.tools import tool_call


class HasText(Protocol):
    text: str


def texts_of(content: str | Sequence[HasText]) -> list[str]:
    return [content] if isinstance(content, str) else [part.text for part in content]


class Conversation:
    """Neighbours of one role become one message, since many templates insist that roles alternate."""

    def __init__(self) -> None:
        self.messages: list[Json] = []
        self._called: dict[str, str] = {}  # The function's name, by the call's id.

    def add_text(self, role: str, texts: list[str]) -> None:
        self._message(role)["content"] += _parts(texts)

    def add_reasoning(self, text: str) -> None:
        if text:
            message = self._message("assistant")
            earlier = message.get("reasoning_content")
            message["reasoning_content"] = f"{earlier}\n{text}" if earlier else text

    def add_call(self, call_id: str, name: str, arguments: Json | str) -> None:
        self._called[call_id] = name
        self._message("assistant").setdefault("tool_calls", []).append(tool_call(call_id, name, arguments))

    def add_result(self, call_id: str, texts: list[str]) -> None:
        # Some templates write the function's name beside its result.
        name = self._called.get(call_id)
        self.messages.append({"role": "tool", "tool_call_id": call_id, "name": name, "content": _parts(texts)})

    def _message(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": []})
        return self.messages[-1]


def _parts(texts: list[str]) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts if text]
