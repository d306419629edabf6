"""Puts earlier calls and reasoning in the form that a family's template takes, whichever client they come from."""

import hashlib
import re
from collections import deque
from collections.abc import Callable
from typing import Any

from jaxllm.text.messages import REASONING_FIELDS, text_of
from jaxllm.text.reply_formats import CallSyntax, Functions, family_format
from jaxllm.text.tools import ID_LENGTH

Message = dict[str, Any]


def fitted_history(messages: list[Message], template: str) -> list[Message]:
    """The markers that this writes are control tokens, so the messages must have been escaped already."""
    if "[TOOL_CALLS]" in template:
        messages = _with_short_ids(messages)
    if "[THINK]" in template and "reasoning_content" not in template:
        messages = [_with_inline_reasoning(message) for message in messages]
    if "<|channel|>" in template:
        messages = [_with_text_as_reasoning(message) for message in messages]
    for syntax in family_format(template).calls if "tool_calls" not in template else ():
        if isinstance(syntax, CallSyntax) and syntax.write:
            messages = [_with_inline_calls(message, syntax.write) for message in messages]
    return messages


def _with_inline_calls(message: Message, write: Callable[[Functions], str]) -> Message:
    """Some templates show the tools, and expect a call to come back as the text that the model wrote."""
    functions = [call.get("function", call) for call in message.get("tool_calls", ())]
    if not all(
        isinstance(function, dict) and isinstance(function.get("arguments", {}), dict) for function in functions
    ):
        raise ValueError('a message has malformed tool_calls; give each a "function" with an object of "arguments"')
    calls = [{"name": function.get("name"), "arguments": function.get("arguments", {})} for function in functions]
    return message | {"content": text_of(message["content"]) + write(calls)} if calls else message


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates refuse any id but nine letters or digits. A result without one answers the oldest call."""
    unanswered: deque[str] = deque()
    fitted = []
    for index, message in enumerate(messages):
        if calls := message.get("tool_calls"):
            ids = [_short_id(call.get("id") or f"{index}.{place}") for place, call in enumerate(calls)]
            message = message | {"tool_calls": [call | {"id": one} for call, one in zip(calls, ids, strict=True)]}
            unanswered = deque(ids)
        elif message["role"] == "tool":
            oldest = unanswered.popleft() if unanswered else index
            message = message | {"tool_call_id": _short_id(message.get("tool_call_id") or oldest)}
        fitted.append(message)
    return fitted


def _short_id(given: Any) -> str:
    if re.fullmatch(f"[a-zA-Z0-9]{{{ID_LENGTH}}}", str(given)):
        return str(given)
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:ID_LENGTH]


def _with_inline_reasoning(message: Message) -> Message:
    """Mistral's templates read reasoning from the content alone."""
    if message["role"] != "assistant" or not message.get("reasoning_content"):
        return message
    return message | {"content": f"[THINK]{message['reasoning_content']}[/THINK]{text_of(message['content'])}"}


def _with_text_as_reasoning(message: Message) -> Message:
    """Harmony's template writes whatever comes before a call as reasoning, and refuses to be given both."""
    if not (message.get("tool_calls") and message.get("reasoning_content") and message["content"]):
        return message
    reasoning = f"{message['reasoning_content']}\n{text_of(message['content'])}"
    return message | dict.fromkeys(REASONING_FIELDS, reasoning) | {"content": ""}
