"""OpenAI's `/v1/chat/completions`."""

import json
from functools import cached_property
from typing import Any, ClassVar, Literal

from pydantic import Field

from jaxllm.engine.model import Model
from jaxllm.engine.request import Request
from jaxllm.engine.results import Piece
from jaxllm.serve.errors import ApiError
from jaxllm.serve.protocols.base import Json, Part
from jaxllm.serve.protocols.choices import (
    IMPOSSIBLE,
    ChoicesBody,
    ChoicesReply,
    TopCount,
    joined_text,
    scored_tokens,
    spelled,
)
from jaxllm.serve.protocols.fields import Count, Effort, TemplateFields, Verbosity
from jaxllm.serve.protocols.tools import Mode, tool_call, tool_settings
from jaxllm.serve.query import Query


class Message(Part):
    """The template may read any field, so the others are passed on as they are."""

    role: Literal["developer", "system", "user", "assistant", "tool"]

    def for_template(self) -> Json:
        role = "system" if self.role == "developer" else self.role  # Templates know the older name.
        message = {"role": role, **(self.model_extra or {})}
        if isinstance(message.get("content"), list):
            message["content"] = [_refusal_as_text(part) for part in message["content"]]
        if message.get("refusal") and not message.get("content"):
            message["content"] = message.pop("refusal")
        return message


def _refusal_as_text(part: Any) -> Any:
    is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {"type": "text", "text": part.get("refusal")} if is_refusal else part


class ChatBody(ChoicesBody, TemplateFields):
    NEUTRAL: ClassVar = ChoicesBody.NEUTRAL | {
        "add_special_tokens": False,
        "echo": False,
        "function_call": "none",
        "functions": [],
        "modalities": ["text"],
        "suffix": "",
    }

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: list[Json] = Field([])
    tool_choice: Mode | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None

    @cached_property
    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", "top_logprobs")
        settings = {
            "max_new_tokens": self.budget(None) if self.max_completion_tokens is None else self.max_completion_tokens,
            "stop": self.stop or None,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
            **tool_settings(self.tools, self.tool_choice, self.parallel_tool_calls),
            **self.template_settings(self.reasoning_effort, self.verbosity),
        }
        conversation = [message.for_template() for message in self.messages]
        return self.make_query([conversation], settings, self.response_format.setting(), self.n)

    def reply(self, model: Model, requests: list[Request]) -> "ChatReply":
        return ChatReply(model, requests, self)


class ChatReply(ChoicesReply):
    def __init__(self, model: Model, requests: list[Request], body: ChatBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(model, requests, body, "chatcmpl-", kind)
        self._streamed = body.stream

    def first_events(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self.chunk({"index": request.index, **opening}) for request in self.requests]

    def choice(self, request: Request, pieces: list[Piece]) -> Json | None:
        choice = {
            "index": request.index,
            "logprobs": self._logprobs(request, pieces) if request.wants_logprobs else None,
            "finish_reason": pieces[-1].finish_reason,
        }
        if not self._streamed:
            return choice | {"message": _message(request)}
        delta = _delta(pieces)
        return choice | {"delta": delta} if delta or choice["logprobs"] or choice["finish_reason"] else None

    def _logprobs(self, request: Request, pieces: list[Piece]) -> Json:
        content = [
            self._logprob(token, logprob) | {"top_logprobs": [self._logprob(*other) for other in best]}
            for token, logprob, best in scored_tokens(pieces)
            if token not in request.eos_ids
        ]
        return {"content": content, "refusal": None}

    def _logprob(self, token: int, logprob: float) -> Json:
        piece = self.tokenizer.piece(token)
        return {"token": spelled(piece), "logprob": max(logprob, IMPOSSIBLE), "bytes": list(piece)}


def _message(request: Request) -> Json:
    generation = request.generation
    message: Json = {"role": "assistant", "content": generation.text, "refusal": None}
    if generation.reasoning:
        message["reasoning_content"] = generation.reasoning
    if generation.tool_calls:
        message["content"] = generation.text or None
        message["tool_calls"] = [
            tool_call(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False))
            for call in generation.tool_calls
        ]
    return message


def _delta(pieces: list[Piece]) -> Json:
    calls: dict[int, Json] = {}  # Clients expect one entry for each call in a chunk.
    for piece in pieces:
        for part in piece.call_deltas:
            if part.name is not None:
                calls[part.index] = {"index": part.index, **tool_call(part.id or "", part.name, "")}
            call = calls.setdefault(part.index, {"index": part.index, "function": {"arguments": ""}})
            call["function"]["arguments"] += part.arguments
    delta = {
        "reasoning_content": "".join([piece.reasoning or "" for piece in pieces]),
        "content": joined_text(pieces),
        "tool_calls": list(calls.values()),
    }
    return {name: value for name, value in delta.items() if value}
