"""A conversation. Its history is usually still in the cache, so only the new turn is prefilled."""

import contextlib
from collections.abc import Generator
from typing import Any

from jaxllm.engine.calls import generate, stream
from jaxllm.engine.model import Model, checked_model
from jaxllm.engine.prompts import opens_turn
from jaxllm.engine.results import Generation, Piece


class Chat:
    """`messages` is the whole state, and may be edited. A turn that fails or is not read to its end is left out."""

    def __init__(self, model: Model, system: str | None = None) -> None:
        self.model = checked_model(model)
        self.messages: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]

    def send(self, text: str, **settings: Any) -> Generation:
        reply = generate(self.model, self._asking(text, settings), **settings)
        self._record(text, reply)
        return reply

    def stream(self, text: str, **settings: Any) -> Generator[Piece, None, None]:
        return self._recorded(text, stream(self.model, self._asking(text, settings), **settings))

    def _asking(self, text: str, settings: dict[str, Any]) -> list[dict[str, Any]]:
        if settings.get("num_return_sequences") not in (None, 1):
            raise ValueError("a chat takes one reply a turn; leave num_return_sequences out")
        messages = [*self.messages, {"role": "user", "content": text}]
        if not opens_turn(messages, settings):
            raise ValueError("a chat's reply is a new message; give continue_final_message to generate instead")
        return messages

    def _recorded(self, text: str, pieces: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
        with contextlib.closing(pieces):
            for piece in pieces:
                if piece.generation:
                    self._record(text, piece.generation)
                yield piece

    def _record(self, text: str, reply: Generation) -> None:
        answer: dict[str, Any] = {"role": "assistant", "content": reply.text}
        if reply.reasoning:
            answer["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            answer["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in reply.tool_calls
            ]
        self.messages += [{"role": "user", "content": text}, answer]
