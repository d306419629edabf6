"""Checks a conversation, and copies it in the form that chat templates expect."""

import json
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

MAX_DEPTH = 64  # Of the lists and objects in messages and tools.
TOOL_ROLES = ("tool", "ipython", "function")  # The roles under which templates take a tool's result.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def checked_messages(messages: Messages) -> list[dict[str, Any]]:
    """A copy of the messages as templates expect them: with call arguments as objects.

    Content is a string, unless it has several text parts.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError('messages must be a list of at least one {"role": ..., "content": ...}')
    return [_checked_message(message, f"message {index}") for index, message in enumerate(messages)]


def _checked_message(message: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f'{name} has no role; write it as {{"role": "user", "content": "..."}}')
    role = unicodedata.normalize("NFKC", message["role"]).lower().strip(" .:")
    if role != message["role"] and role in ("system", "user", "assistant", "tool"):  # A template would just copy it.
        raise ValueError(f"{name} has the role {message['role']!r}; write it as {role!r}")
    if "content" not in message and not any(map(message.get, ("tool_calls", *REASONING_FIELDS))):
        raise ValueError(f'{name} has no content; write it as {{"role": "user", "content": "..."}}')
    checked = {key: value for key, value in message.items() if value is not None}
    content = checked.setdefault("content", "")
    if isinstance(content, list | tuple):
        content = [_refusal_as_text(part) for part in content]
    if isinstance(content, list) and all(map(_is_text_part, content)):
        checked["content"] = content if len(content) > 1 else text_of(content)
    elif not isinstance(content, str):
        raise ValueError(f'{name} has content that is not text; give a string or {{"type": "text", "text": ...}} parts')
    if reasoning := [checked[field] for field in REASONING_FIELDS if field in checked]:  # Each template reads one.
        checked = {"thinking": reasoning[0], "reasoning": reasoning[0], **checked, "reasoning_content": reasoning[0]}
    if "tool_calls" in checked:
        calls = checked.pop("tool_calls")
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise ValueError(f"{name} has malformed tool_calls; give a list of objects")
        if calls:  # Templates take the mere presence of the key for a call.
            checked["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return checked


def text_of(content: str | Sequence[Mapping[str, Any]]) -> str:
    """A message's content as one string. Parts are separate texts, so a newline keeps them apart."""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def _refusal_as_text(part: Any) -> Any:
    """OpenAI's clients send back what an assistant declined with as a part of its own kind."""
    is_refusal = isinstance(part, Mapping) and part.get("type") == "refusal"
    return {"type": "text", "text": part.get("refusal")} if is_refusal else part


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's protocol sends arguments as JSON text, which a template would quote a second time."""
    function = call.get("function")
    if isinstance(function, Mapping) and isinstance(function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call


def plain(value: Any, escape: Callable[[str], str], depth: int = 0) -> Any:
    """A copy made of JSON's types alone: other objects have methods that the sandbox knows nothing about."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the messages or tools nest more than {MAX_DEPTH} levels deep; flatten them")
    if isinstance(value, str):
        return escape(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {plain(key, escape, depth + 1): plain(item, escape, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, escape, depth + 1) for item in value]
    raise ValueError(f"a chat template cannot take a {type(value).__name__}; give strings, numbers, lists and dicts")
