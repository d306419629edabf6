"""A `Config` as the JSON of its fields, and back. Nothing in it is trusted: kernels take their bounds from it."""

import dataclasses
import reprlib
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from jaxllm.config import Attention, Config, Experts, Multiplier
from jaxllm.formats.fields import MAX_EXPERTS, MAX_HEAD_DIM, MAX_LAYERS, MAX_SIZE, Fields
from jaxllm.model.mixers import MIXERS

KIND = "kind"  # Names the class of a mixer or a feed-forward.


def config_to_json(value: Any, is_tagged: bool = False) -> Any:
    """A field at its default is left out, so a field that a later release adds changes no JSON."""
    if isinstance(value, tuple):
        return [config_to_json(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    changed = (field.name for field in dataclasses.fields(value) if getattr(value, field.name) != field.default)
    fields = {name: config_to_json(getattr(value, name), name in ("mixer", "ffn")) for name in changed}
    return {KIND: type(value).__name__} | fields if is_tagged else fields


def config_from_json(values: Fields) -> Config:
    config = _decode(Config, dict(values), "config")
    for key in "vocab", "width", "hidden", "heads", "kv_heads", "context":
        values.size(key)
    values.size("layers", high=MAX_LAYERS)
    values.size("head_dim", high=MAX_HEAD_DIM)
    if config.heads % config.kv_heads:
        values.refuse("kv_heads", f"a number that divides its {config.heads} heads")
    if len(config.windows) not in (0, config.layers) or 0 in config.windows:
        values.refuse("windows", "one positive size or null for each layer")
    in_layers = (part for layer in config.layer_configs for part in (layer.mixer, layer.ffn, layer.ngrams))
    for part in {*in_layers, *config.attentions, config.streams, config.layer_inputs} - {None}:
        _check_part(part)
    return config


def _check_part(part: Any) -> None:
    """Of a mixer, a feed-forward or an addition to them."""
    values = Fields(vars(part))
    for field in dataclasses.fields(part):
        if field.type is int and field.default is dataclasses.MISSING and not field.name.endswith("_id"):
            values.size(field.name, high=MAX_HEAD_DIM if field.name.endswith("_dim") else MAX_SIZE)
    if isinstance(part, Experts):
        values.size("per_token", high=values.size("count", high=MAX_EXPERTS))
    if isinstance(part, Attention):
        values.size("window", fallback=1)
        values.size("query_growth_period")
        if part.heads % part.kv_heads:
            values.refuse("kv_heads", f"a number that divides its {part.heads} heads")
        rope = part.rope
        pairs = {len(rope.frequencies), len(rope.long_frequencies or rope.frequencies)} if rope else {0}
        if len(pairs) > 1 or 2 * max(pairs) > part.head_dim:
            values.refuse("rope", "at most one frequency for each pair of a head's dimensions")


def _decode(kind: Any, value: Any, key: str) -> Any:
    options = get_args(kind)
    if get_origin(kind) in (Union, UnionType):
        if value is None and NoneType in options:
            return None
        if isinstance(value, dict) and KIND in value:
            known = [*MIXERS][::-1] if key == "mixer" else options  # A user's mixer may have been registered anew.
            named = [option for option in known if option.__name__ == value[KIND]]
            if key == "mixer" and not named:
                raise ValueError(
                    f"The saved model has the mixer {value[KIND]!r:.80}. Call register_family for it first."
                )
            return _decode(named[0] if named else None, value, key)
        return _decode(options[0], value, key)
    if get_origin(kind) is tuple and isinstance(value, list):
        return tuple(_decode(options[0], item, key) for item in value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = get_type_hints(kind)
        value = {name: item for name, item in value.items() if (name, item) != (KIND, kind.__name__)}
        needed = {field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING}
        if wrong := (value.keys() - hints.keys()) | (needed - value.keys()):
            raise ValueError(f"The saved {key} lacks or should not have {min(wrong)!r:.80}. Save the model again.")
        return kind(**{name: _decode(hints[name], item, name) for name, item in value.items()})
    if (
        (get_origin(kind) is Literal and value in options)
        or (kind in (bool, str) and type(value) is kind)
        or (kind is int and type(value) is int and 0 <= value <= MAX_SIZE)
        or (kind is Multiplier and type(value) is int and 0 <= value < 2**63)
        or (kind is float and type(value) in (int, float) and abs(value) < 1e30)
    ):
        return value
    raise ValueError(f"The saved {key} cannot be {reprlib.repr(value)}. Save the model again.")
