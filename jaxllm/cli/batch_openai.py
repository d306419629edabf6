"""Translates a line of OpenAI's batch format into a row's own fields. Unlike the server, it needs no extra."""

from dataclasses import dataclass
from typing import Any

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RENAMED = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "n": "num_return_sequences"}
# The model is the command's. The rest say how a request is billed, stored or delivered, and never what its answer is.
IGNORED = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "stream"}
NEUTRAL = {"echo": False, "best_of": 1}  # These ask for nothing.


@dataclass(frozen=True)
class OpenAiRequest:
    fields: dict[str, Any]  # One that has no counterpart keeps its name, and is refused as a setting.
    raw: bool  # A completion has no chat template.


def is_openai_line(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("body"), dict) and fields.get("prompt") is None and fields.get("messages") is None


def read_openai_line(line: dict[str, Any]) -> OpenAiRequest:
    url = line.get("url", CHAT)
    if not isinstance(url, str) or f"/v1{url.removeprefix('/v1')}" not in (CHAT, COMPLETIONS):
        raise ValueError(f"url is {url!r:.80}, but must be {CHAT} or {COMPLETIONS}")
    body: dict[str, Any] = line["body"]
    fields = {
        RENAMED.get(name, name): value
        for name, value in body.items()
        if name not in IGNORED and value not in (None, NEUTRAL.get(name))
    }
    is_completion = "prompt" in fields
    if is_completion and type(fields.get("logprobs")) is int:  # Here it counts the likeliest tokens.
        fields |= {"logprobs": True, "top_logprobs": fields["logprobs"]}
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_with_known_role(message) for message in fields["messages"]]
    if "response_format" in fields:
        fields["schema"] = _schema(fields.pop("response_format"))
    return OpenAiRequest(fields, raw=is_completion)


def _with_known_role(message: Any) -> Any:
    """Templates know the developer by the older name."""
    is_developer = isinstance(message, dict) and message.get("role") == "developer"
    return message | {"role": "system"} if is_developer else message


def _schema(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    form = '{"type": "json_schema", "json_schema": {"schema": {...}}}'
    raise ValueError(f"response_format is malformed; give a schema as {form}")
