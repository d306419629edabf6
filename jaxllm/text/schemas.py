"""Reads JSON schemas, and rewrites the keywords that llguidance does not know."""

from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

MAX_REFERENCES = 16  # In a row. A schema can refer to itself.
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "additionalItems", "anyOf", "oneOf", "allOf")
_MAP_TO_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_CONSTRAINTS = {*_HOLD_SCHEMAS, "properties", "patternProperties", "type", "enum", "const", "required", "$ref", "not"}
_CONSTRAINTS |= {"minLength", "maxLength", "pattern", "format", "minItems", "maxItems", "contains", "if", "multipleOf"}
_CONSTRAINTS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minProperties", "maxProperties"}
_CONSTRAINTS |= {"propertyNames", "dependentRequired", "dependentSchemas", "unevaluatedProperties", "unevaluatedItems"}


def enforceable(schema: Any, root: Any = None, base: str = "#") -> Any:
    """A copy for llguidance, in which references start from `base`.

    No grammar can tell whether items are unique, and a format that JSON Schema does not define is only a note.
    """
    root = schema if root is None else root
    if isinstance(schema, list):
        return [enforceable(item, root, base) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = _without_property_names(schema, root)
    copy.pop("uniqueItems", None)
    if copy.get("format") not in _FORMATS:
        copy.pop("format", None)
    if isinstance(copy.get("$ref"), str) and copy["$ref"].startswith("#"):
        copy["$ref"] = base + copy["$ref"][1:]
    for key, value in copy.items():
        if key in _HOLD_SCHEMAS:
            copy[key] = enforceable(value, root, base)
        elif key in _MAP_TO_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: enforceable(inner, root, base) for name, inner in value.items()}
    return copy


def _without_property_names(schema: Schema, root: Schema) -> Schema:
    """A dict whose keys are limited, as an object with properties."""
    if "propertyNames" not in schema or "properties" in schema or "patternProperties" in schema:
        return dict(schema)
    names, values = resolved(schema["propertyNames"], root), schema.get("additionalProperties", True)
    rest = {key: value for key, value in schema.items() if key != "propertyNames"}
    limits = constraints(names) - {"type"}
    if not limits:
        return rest
    if limits == {"pattern"} and isinstance(names["pattern"], str):
        return rest | {"patternProperties": {names["pattern"]: values}, "additionalProperties": False}
    if (keys := choices(names)) is not None:
        return rest | {"properties": dict.fromkeys(map(str, keys), values), "additionalProperties": False}
    return dict(schema)


def constraints(schema: Schema) -> set[str]:
    """The keywords that limit a value."""
    found = schema.keys() & _CONSTRAINTS
    return found if schema.get("format") in _FORMATS else found - {"format"}


def resolved(schema: Any, root: Schema) -> Schema:
    """What a schema stands for, if it is only a reference into `root`."""
    for _ in range(MAX_REFERENCES):
        if not isinstance(schema, dict) or constraints(schema) != {"$ref"} or str(schema["$ref"])[:1] != "#":
            break
        target: Any = root
        for part in unquote(schema["$ref"]).split("/")[1:]:
            target = target.get(part.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        if target is None:
            break
        schema = target
    if isinstance(schema, dict):
        return schema
    return {"not": {}} if schema is False else {}


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The schemas of which a value has to follow one."""
    schema = resolved(schema, root)
    if constraints(schema) == {"anyOf"} and isinstance(schema["anyOf"], list):
        return [branch for option in schema["anyOf"] for branch in _by_type(resolved(option, root))]
    return _by_type(schema)


def _by_type(schema: Schema) -> list[Schema]:
    if isinstance(schema.get("type"), list) and choices(schema) is None:
        return [schema | {"type": kind} for kind in schema["type"]]
    return [schema]


def choices(schema: Schema) -> list[Any] | None:
    """The values of a schema that only lists some strings, numbers, booleans or null."""
    limits = constraints(schema) - {"type"}
    values = [schema["const"]] if limits == {"const"} else schema["enum"] if limits == {"enum"} else None
    is_flat = isinstance(values, list) and values and not any(isinstance(value, list | dict) for value in values)
    return values if is_flat else None


def is_plain_string(schema: Schema) -> bool:
    return schema.get("type") == "string" and constraints(schema) <= {"type", "minLength", "maxLength"}


def is_free_text(schema: Schema) -> bool:
    return is_plain_string(schema) or not constraints(schema)


def properties(schema: Schema) -> dict[str, Any]:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def parameter(parameters: Schema, key: str) -> list[Schema]:
    """The branches of the schema for one argument."""
    top = resolved(parameters, parameters)
    return branches(properties(top).get(key, top.get("additionalProperties")), parameters)
