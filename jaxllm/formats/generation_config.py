"""transformers' `generation_config.json`, to and from the settings of `generate`."""

from typing import Any

from jaxllm.formats.fields import Fields

# What transformers samples with when `do_sample` is on and the key is absent.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_ALWAYS = {"repetition_penalty": float, "min_new_tokens": int, "max_new_tokens": int}


def parse_defaults(fields: Fields) -> dict[str, Any]:
    kinds = {key: kind for key, kind in _ALWAYS.items() if fields.has(key)}
    if fields.flag("do_sample"):
        fields = Fields(_SAMPLING | {key: value for key, value in fields.items() if value is not None})
        kinds |= {key: type(value) for key, value in _SAMPLING.items()}
    if fields.get("top_k") == -1:  # How vLLM turns it off.
        fields = Fields(fields, top_k=0)
    return {key: fields.size(key, low=0) if kind is int else fields.number(key, low=0) for key, kind in kinds.items()}


def dump_defaults(defaults: dict[str, Any], eos_ids: tuple[int, ...]) -> dict[str, Any]:
    values = {key: defaults[key] for key in _ALWAYS if key in defaults}
    sampling = {key: defaults[key] for key in _SAMPLING if key in defaults}
    if sampling and sampling.get("temperature") != 0:
        values |= {"do_sample": True, "top_k": 0} | sampling
    return values | {"eos_token_id": list(eos_ids) or None}
