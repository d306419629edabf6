"""Tools as settings of `generate`, whose form is that of OpenAI's chat. Other protocols convert theirs first."""

from typing import Literal

from jaxllm.serve.errors import ApiError
from jaxllm.serve.protocols.base import Json, Part

Mode = Literal["none", "auto", "required"]


class Function(Part):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


def function_tool(function: Function) -> Json:
    return {"type": "function", "function": function.model_dump(include=set(Function.model_fields), exclude_none=True)}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_call(call_id: str, name: str, arguments: Json | str) -> Json:
    """As an assistant's message holds it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_settings(tools: list[Json], choice: Mode | Json | None, parallel: bool | None) -> Json:
    if any(tool.get("type") != "function" or not isinstance(tool.get("function"), dict) for tool in tools):
        form = '{"type": "function", "function": {"name": ...}}'
        raise ApiError(400, f"tools takes only functions; write each as {form}", "tools")
    if not tools and choice not in (None, "auto", "none"):
        raise ApiError(400, "tool_choice asks for a function that is not in tools; add it there", "tool_choice")
    if not tools or choice == "none":
        return {}
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": parallel}
