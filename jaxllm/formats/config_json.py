"""A `Config` from the JSON of its fields. Nothing in it is trusted: kernels take their bounds from it."""

import dataclasses
import reprlib
from types import NoneType
from typing import Any, Literal, get_args, get_origin, get_type_hints

from jaxllm.config import Config
from jaxllm.formats.fields import MAX_EXPERTS, MAX_HEAD_DIM, MAX_LAYERS, MAX_SIZE, Fields


def config_from_json(values: Fields) -> Config:
    config = _decode(Config, dict(values), "config")
    for key in "vocab", "width", "hidden", "heads", "kv_heads", "context":
        values.size(key)
    values.size("layers", high=MAX_LAYERS)
    values.size("head_dim", high=MAX_HEAD_DIM)
    if config.experts:
        experts = values.section("experts")
        experts.size("per_token", high=experts.size("count", high=MAX_EXPERTS))
    if config.heads % config.kv_heads:
        values.refuse("kv_heads", f"a number that divides its {config.heads} heads")
    if len(config.windows) not in (0, config.layers) or 0 in config.windows:
        values.refuse("windows", "one positive size or null for each layer")
    for key in "rope", "window_rope":
        rope = getattr(config, key)
        pairs = {len(rope.frequencies), len(rope.long_frequencies or rope.frequencies)} if rope else {0}
        if len(pairs) > 1 or 2 * max(pairs) > config.head_dim:
            values.refuse(key, "at most one frequency for each pair of a head's dimensions")
    return config


def _decode(kind: Any, value: Any, key: str) -> Any:
    options = get_args(kind)
    if NoneType in options:
        return None if value is None else _decode(options[0], value, key)
    if get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_decode(options[0], item, key) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind)
        needed = {field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING}
        if wrong := (value.keys() - hints.keys()) | (needed - value.keys()):
            raise ValueError(f"The saved {key} lacks or should not have {min(wrong)!r:.80}. Save the model again.")
        return kind(**{name: _decode(hints[name], item, name) for name, item in value.items()})
    if (
        (get_origin(kind) is Literal and value in options)
        or (kind in (bool, str) and type(value) is kind)
        or (kind is int and type(value) is int and 0 <= value <= MAX_SIZE)
        or (kind is float and type(value) in (int, float) and abs(value) < 1e30)
    ):
        return value
    raise ValueError(f"The saved {key} cannot be {reprlib.repr(value)}. Save the model again.")
