"""`tool_choice`. A call is forced by a grammar for the bare JSON form, which is parsed for any model."""

from typing import Any

from jaxllm.serve.errors import ApiError

_FORM = '{"type": "function", "function": {"name": ...}}'
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def forced_call(tools: list[dict[str, Any]], choice: str | dict[str, Any] | None) -> dict[str, Any] | None:
    """The JSON schema that the reply must follow, or None if the model may choose."""
    functions = [_function(tool, "tools") for tool in tools]
    if choice == "none":
        return None
    if choice in (None, "auto"):
        if any(function.get("strict") for function in functions):
            raise ApiError(
                400, 'strict needs a tool_choice that is "required" or names a function; or drop it', "tools"
            )
        return None
    if isinstance(choice, dict):
        name = _function(choice, "tool_choice")["name"]
        functions = [function for function in functions if function["name"] == name]
    if not functions:
        raise ApiError(400, "tool_choice asks for a function that is not in tools; add it there", "tool_choice")
    # With an $id of their own, a function's parameters stay the root that their $refs start from.
    parameters = {
        str(index): {"type": "object", **(function.get("parameters") or _NO_PARAMETERS), "$id": f"urn:tool:{index}"}
        for index, function in enumerate(functions)
    }
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": function["name"]}, key: {"$ref": f"urn:tool:{index}"}},
            "required": ["name", key],
            "additionalProperties": False,
        }
        for index, function in enumerate(functions)
        for key in ("arguments", "parameters")  # Hermes' word and Llama's.
    ]
    return {"$defs": parameters, "anyOf": calls}


def _function(tool: dict[str, Any], param: str) -> dict[str, Any]:
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ApiError(400, f"{param} takes only functions; write each as {_FORM}", param)
    if not isinstance(function.get("parameters"), dict | None):
        raise ApiError(400, "a function's parameters must be a JSON schema; give an object", param)
    return function
