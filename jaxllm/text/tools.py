"""Tools, the choice among them, and calls to them."""

import secrets
import string
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ID_LENGTH = 9  # Mistral's templates take nine letters or digits, and the others take anything.
_ID_CHARACTERS = string.ascii_letters + string.digits
_FORM = '{"type": "function", "function": {"name": ...}}'
_NO_PARAMETERS = {"type": "object", "properties": {}}


def new_call_id() -> str:
    return "".join(secrets.choice(_ID_CHARACTERS) for _ in range(ID_LENGTH))


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=new_call_id, compare=False, repr=False)


@dataclass(frozen=True)
class CallDelta:
    """A part of a call. The first has its id and name, and the `arguments` of all of them join to its JSON."""

    index: int  # Which call of the reply.
    id: str | None
    name: str | None
    arguments: str


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # A JSON schema.
    is_strict: bool


@dataclass(frozen=True)
class ToolChoice:
    tools: tuple[Tool, ...] = ()  # Those that may be called.
    is_required: bool = False
    is_single: bool = False  # The reply ends with its first call.


def choose_tools(tools: Any, choice: Any = "auto", parallel: Any = True) -> ToolChoice:
    """Checks the settings `tools`, `tool_choice` and `parallel_tool_calls`."""
    if not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list of JSON objects such as {_FORM}")
    if not isinstance(parallel, bool):
        raise ValueError(f"parallel_tool_calls is {parallel!r:.80}, but must be True or False")
    known = {tool.name: tool for tool in map(_tool, tools)}
    kind = choice.get("type") if isinstance(choice, Mapping) else None
    if kind == "function":
        return ToolChoice(_named(known, [choice]), is_required=True, is_single=True)
    allowed = tuple(known.values())
    if kind == "allowed_tools":
        subset = choice.get("allowed_tools", choice)
        if not isinstance(subset, Mapping) or not isinstance(subset.get("tools"), list):
            raise ValueError('the allowed_tools of tool_choice must be {"mode": "auto" or "required", "tools": [...]}')
        allowed, choice = _named(known, subset["tools"]), subset.get("mode", "auto")
    if choice not in ("auto", "none", "required"):
        raise ValueError(f'tool_choice is {choice!r:.80}, but must be "auto", "none", "required" or {_FORM}')
    if choice == "required" and not allowed:
        raise ValueError("tool_choice asks for a call, but there are no tools; give some")
    return ToolChoice(() if choice == "none" else allowed, choice == "required", not parallel)


def _named(known: dict[str, Tool], references: list[Any]) -> tuple[Tool, ...]:
    names = dict.fromkeys(_tool(reference).name for reference in references)
    if missing := names.keys() - known.keys():
        raise ValueError(f"tool_choice asks for {missing.pop()!r:.80}, which is not in tools; add it there")
    return tuple(known[name] for name in names)


def _tool(tool: Any) -> Tool:
    function = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError(f"a function in tools or tool_choice has no name; write it as {_FORM}")
    parameters = function.get("parameters")
    if not isinstance(parameters, Mapping | None):
        raise ValueError(f"in tools, the parameters of {function['name']!r:.80} must be a JSON schema; give an object")
    return Tool(function["name"], dict(parameters or _NO_PARAMETERS), bool(function.get("strict")))
