"""transformers' `generation_config.json`, to and from a model's default settings.

Every key that changes transformers' tokens is kept. `generate` applies it, or refuses the calls that it would change.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from jaxllm.formats.fields import Fields

# What transformers samples with when `do_sample` is on and the key is absent.
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# The other keys that are applied, each with the value that asks for nothing.
_APPLIED = {
    "repetition_penalty": None,
    "max_new_tokens": None,
    "min_new_tokens": None,
    "max_length": None,
    "min_length": 0,
    "num_beams": 1,
    "length_penalty": 1,
    "stop_strings": [],
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "no_repeat_ngram_size": 0,
}
_COUNTS = ("top_k", "max_new_tokens", "min_new_tokens", "max_length", "min_length", "num_beams", "no_repeat_ngram_size")
_NUMBERS = ("temperature", "top_p", "min_p", "repetition_penalty")


class Unsupported(NamedTuple):
    changes: Literal["any", "greedy", "sampling", "beams"]  # The kind of decoding whose tokens the key changes.
    neutral: Any = None  # The value that asks for nothing.


UNSUPPORTED = {
    "assistant_ensemble_weight": Unsupported("any"),
    "cache_implementation": Unsupported("any"),
    "constraints": Unsupported("any"),
    "dola_layers": Unsupported("any"),
    "encoder_no_repeat_ngram_size": Unsupported("any", 0),
    "encoder_repetition_penalty": Unsupported("any", 1),
    "exponential_decay_length_penalty": Unsupported("any"),
    "force_words_ids": Unsupported("any"),
    "forced_bos_token_id": Unsupported("any"),
    "forced_eos_token_id": Unsupported("any"),
    "guidance_scale": Unsupported("any", 1),
    "max_time": Unsupported("any"),
    "num_return_sequences": Unsupported("any", 1),  # As a default, it would change the type of a call's result.
    "sequence_bias": Unsupported("any"),
    "token_healing": Unsupported("any", False),
    "watermarking_config": Unsupported("any"),
    "penalty_alpha": Unsupported("greedy", 0),
    "epsilon_cutoff": Unsupported("sampling", 0),
    "eta_cutoff": Unsupported("sampling", 0),
    "top_h": Unsupported("sampling"),
    "typical_p": Unsupported("sampling", 1),
    "early_stopping": Unsupported("beams", False),
    "num_beam_groups": Unsupported("beams", 1),
    "renormalize_logits": Unsupported("beams", False),
}
_NEUTRAL = _APPLIED | {key: entry.neutral for key, entry in UNSUPPORTED.items()}


def parse_defaults(fields: Fields) -> dict[str, Any]:
    defaults = Fields({key: fields[key] for key in _NEUTRAL if fields.get(key) not in (None, _NEUTRAL[key])})
    if fields.flag("do_sample"):
        defaults.update({key: fields[key] if fields.has(key) else implied for key, implied in _SAMPLING.items()})
    if defaults.get("top_k") == -1:  # How vLLM turns it off.
        defaults["top_k"] = 0
    if defaults.get("cache_implementation") != "quantized":  # The other caches are exact.
        defaults.pop("cache_implementation", None)
    if "stop_strings" in defaults:
        defaults["stop"] = defaults.pop("stop_strings")
    return check_defaults(defaults)


def check_defaults(defaults: Fields) -> dict[str, Any]:
    """Only the types of the numbers. `generate` knows each setting's limits."""
    counts = {key: defaults.size(key, low=0) for key in _COUNTS if defaults.has(key)}
    numbers = {key: defaults.number(key, low=0) for key in _NUMBERS if defaults.has(key)}
    return defaults | counts | numbers


def dump_defaults(defaults: dict[str, Any], eos_ids: tuple[int, ...]) -> dict[str, Any]:
    values = {key: defaults[key] for key in _NEUTRAL if key in defaults}
    if "stop" in defaults:
        values["stop_strings"] = defaults["stop"]
    sampling = {key: defaults[key] for key in _SAMPLING if key in defaults}
    if sampling and sampling.get("temperature") != 0:
        values |= {"do_sample": True, "top_k": 0} | sampling
    return values | {"eos_token_id": list(eos_ids) or None}


def override_defaults(defaults: dict[str, Any], overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    """The defaults, had the file held these keys. None takes a key out."""
    if overrides is None:
        return defaults
    if not isinstance(overrides, Mapping):
        raise ValueError("generation_config must be a dict of keys of generation_config.json")
    for key in overrides:
        if key not in (*_NEUTRAL, *_SAMPLING, "do_sample"):
            keys = ", ".join(["do_sample", *_SAMPLING, *_APPLIED])
            raise ValueError(f"generation_config cannot set {key!r}; it takes {keys}")
    fields = Fields(dump_defaults(defaults, ()))
    if any(overrides.get(key) is not None for key in _SAMPLING):
        fields["do_sample"] = True
    return parse_defaults(Fields({**fields, **overrides}))
