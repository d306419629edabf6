"""Chat templates. A template comes with a checkpoint, so it runs in a sandbox and sees only plain data."""

import json
import time
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

MAX_DEPTH = 64  # Of the lists and objects in messages and tools.
MAX_SECONDS = 10.0
MAX_REPEAT = 1_000_000  # The longest result of `"x" * n` in a template.

_deadline: ContextVar[float] = ContextVar("deadline")


def render(
    template: str, fixed: Mapping[str, Any], given: Mapping[str, Any], escape: Callable[[str], str] = str
) -> str:
    """Runs a template. The `given` variables come from the user, and `escape` is applied to every string in them."""
    variables = {**fixed, **{name: _plain(value, escape) for name, value in given.items()}}
    tools = variables.get("tools")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError('tools must be a list of JSON objects such as {"type": "function", "function": {...}}')
    prompt = _run(template, variables)
    if tools:
        without_tools = None
        with suppress(ValueError):  # A template that fails without tools does not ignore them.
            without_tools = _run(template, variables | {"tools": None})
        if prompt == without_tools:
            raise ValueError("this model's chat template ignores tools; drop them, or load a model that calls tools")
    return prompt


def checked_messages(messages: Messages) -> list[dict[str, Any]]:
    """A copy of the messages as templates expect them: text as one string, and call arguments as objects."""
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError('messages must be a list of at least one {"role": ..., "content": ...}')
    return [_checked_message(message, f"message {index}") for index, message in enumerate(messages)]


def _checked_message(message: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f'{name} has no role; write it as {{"role": "user", "content": "..."}}')
    role = unicodedata.normalize("NFKC", message["role"]).lower().strip(" .:")
    if role != message["role"] and role in ("system", "user", "assistant", "tool"):  # A template would just copy it.
        raise ValueError(f"{name} has the role {message['role']!r}; write it as {role!r}")
    if "content" not in message and not message.get("tool_calls"):
        raise ValueError(f'{name} has no content; write it as {{"role": "user", "content": "..."}}')
    checked = {key: value for key, value in message.items() if value is not None}
    content = checked.setdefault("content", "")
    if isinstance(content, list | tuple) and all(map(_is_text_part, content)):
        checked["content"] = "".join(part["text"] for part in content)
    elif not isinstance(content, str):
        raise ValueError(f'{name} has content that is not text; give a string or {{"type": "text", "text": ...}} parts')
    if "tool_calls" in checked:
        calls = checked.pop("tool_calls")
        if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) for call in calls):
            raise ValueError(f"{name} has malformed tool_calls; give a list of objects")
        if calls:  # Templates take the mere presence of the key for a call.
            checked["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return checked


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's protocol sends arguments as JSON text, which a template would quote a second time."""
    function = call.get("function")
    if isinstance(function, Mapping) and isinstance(function.get("arguments"), str):
        with suppress(ValueError, RecursionError):
            return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call


def _plain(value: Any, escape: Callable[[str], str], depth: int = 0) -> Any:
    """A copy made of JSON's types alone: other objects have methods that the sandbox knows nothing about."""
    if depth > MAX_DEPTH:
        raise ValueError(f"the messages or tools nest more than {MAX_DEPTH} levels deep; flatten them")
    if isinstance(value, str):
        return escape(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        return {_plain(key, escape, depth + 1): _plain(item, escape, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, escape, depth + 1) for item in value]
    raise ValueError(f"a chat template cannot take a {type(value).__name__}; give strings, numbers, lists and dicts")


def _run(template: str, variables: Mapping[str, Any]) -> str:
    _deadline.set(time.monotonic() + MAX_SECONDS)
    try:
        return _compile(template).render(variables)
    except Exception as error:  # A template can raise whatever a Python expression can.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ValueError(f"the model's chat template failed on these messages: {reason}") from error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:  # pyright: ignore
        if time.monotonic() > _deadline.get():
            raise SecurityError(f"it ran for more than {MAX_SECONDS:g} seconds")
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, Sequence) else abs(side) for side in (left, right)]
        repeats = isinstance(left, Sequence) or isinstance(right, Sequence)
        if (repeats or operator == "**") and sizes[0] * sizes[1] > MAX_REPEAT:
            raise SecurityError(f"the result of a {operator} is too large")
        return super().call_binop(context, operator, left, right)


class _Namespace(Namespace):
    """Python itself looks up attributes such as `__html__`, past the sandbox, so a template must not set them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"the attribute {name!r} is unsafe")
        super().__setitem__(name, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    sandbox.filters["tojson"] = _tojson
    functions = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs),  # Functions, to keep classes out of reach.
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
        "_identity": lambda items: items,
    }
    tree = sandbox.parse(template)
    for loop in list(tree.find_all(nodes.For)):  # Calls check the deadline, so every loop starts with one.
        loop.iter = nodes.Call(nodes.Name("_identity", "load"), [loop.iter], [], None, None)
    return sandbox.from_string(tree.set_lineno(1).set_environment(sandbox), globals=functions)  # pyright: ignore
