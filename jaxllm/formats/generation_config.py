"""transformers' `generation_config.json`, to and from the settings of `generate`."""

from typing import Any

from jaxllm.formats.fields import Fields

# What transformers samples with when `do_sample` is on and the key is absent.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
_ALWAYS = ("repetition_penalty", "min_new_tokens", "max_new_tokens")
_COUNTS = ("top_k", "min_new_tokens", "max_new_tokens")


def parse_defaults(fields: Fields) -> dict[str, Any]:
    implied = _SAMPLING if fields.flag("do_sample") else {}
    defaults = Fields(implied | {key: fields[key] for key in (*implied, *_ALWAYS) if fields.has(key)})
    if defaults.get("top_k") == -1:  # How vLLM turns it off.
        defaults["top_k"] = 0
    return check_defaults(defaults)


def check_defaults(defaults: Fields) -> dict[str, Any]:
    """Only the types of the numbers. `generate` knows each setting's limits."""
    numbers = [key for key in (*_SAMPLING, *_ALWAYS) if defaults.has(key)]
    return defaults | {key: (defaults.size if key in _COUNTS else defaults.number)(key, low=0) for key in numbers}


def dump_defaults(defaults: dict[str, Any], eos_ids: tuple[int, ...]) -> dict[str, Any]:
    values = {key: defaults[key] for key in _ALWAYS if key in defaults}
    sampling = {key: defaults[key] for key in _SAMPLING if key in defaults}
    if sampling and sampling.get("temperature") != 0:
        values |= {"do_sample": True, "top_k": 0} | sampling
    return values | {"eos_token_id": list(eos_ids) or None}
