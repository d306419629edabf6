"""Each kind of RoPE scaling, folded into the frequencies. The arithmetic is float32, as in transformers."""

import math
from typing import Any

import numpy as np
from jaxtyping import Float32

from jaxllm.config import Rope
from jaxllm.formats.fields import Fields

Frequencies = Float32[np.ndarray, " pairs"]


def rope_settings(fields: Fields) -> Fields:
    """The settings in transformers 5's form, from either version's."""
    own = fields.section("rope_scaling") or fields.section("rope_parameters")
    shared = {key: fields.get(key) for key in ("rope_theta", "partial_rotary_factor", "max_position_embeddings")}
    settings = Fields(shared | {"rope_type": own.get("type", "default")} | own)
    original = "original_max_position_embeddings"
    settings[original] = fields.size(original, settings.size(original, fields.size("max_position_embeddings")))
    return settings


def with_rope(fields: Fields, rope: dict[str, Any], base: Any = None) -> Fields:
    """The config of one type of layer. With RoPE settings for each type, transformers skips two keys."""
    return Fields(
        fields,
        rope_parameters=rope | {"truncate": True},
        rope_scaling=None,
        rope_theta=base,
        original_max_position_embeddings=None,
    )


def ropes_by_type(fields: Fields) -> Fields:
    ropes = fields.section("rope_parameters")
    if ropes.keys() - {"full_attention", "sliding_attention"}:
        fields.refuse("rope_parameters", "settings under full_attention and sliding_attention")
    return ropes


def parse_rope(settings: Fields, head_dim: int) -> Rope:
    settings.forbid("mrope_section", "short_mscale", "long_mscale", "full_attention", "sliding_attention")
    is_proportional = settings["rope_type"] == "proportional"
    dims = head_dim if is_proportional else int(head_dim * settings.number("partial_rotary_factor", 1.0))
    if dims % 2 or not 0 < dims <= head_dim:
        raise ValueError(f"RoPE turns pairs of dimensions, so it cannot turn {dims} of the model's {head_dim}.")
    base = settings.number("rope_theta", 10_000.0, low=1.001)
    with np.errstate(all="ignore"):
        plain = 1 / np.float32(base) ** (np.arange(0, dims, 2, dtype=np.float32) / dims)
        rope = settings.choice("rope_type", SCALINGS)(settings, plain)
    if not np.isfinite([*rope.frequencies, *(rope.long_frequencies or ()), rope.scale]).all():
        raise ValueError("The model's RoPE settings give frequencies that are not finite. Correct them.")
    return rope


def scaled_context(settings: Fields) -> int:
    """People turn YaRN on to lengthen the context, and leave `max_position_embeddings` as it was."""
    context = settings.size("max_position_embeddings")
    if settings["rope_type"] != "yarn":
        return context
    return max(context, min(int(_original(settings) * _stretch(settings)), 2**30))


def _rope(frequencies: Frequencies, scale: float = 1.0) -> Rope:
    return Rope(tuple(frequencies.astype(np.float32).tolist()), scale)


def _original(settings: Fields) -> int:
    return settings.size("original_max_position_embeddings", low=2)


def _stretch(settings: Fields) -> float:
    return settings.number("factor", settings.size("max_position_embeddings") / _original(settings))


def _plain(settings: Fields, plain: Frequencies) -> Rope:
    return _rope(plain)


def _dynamic(settings: Fields, plain: Frequencies) -> Rope:
    """Past `max_position_embeddings` each length has frequencies of its own. That is where the context ends."""
    return Rope(_rope(plain).frequencies, max_length=settings.size("max_position_embeddings"))


def _linear(settings: Fields, plain: Frequencies) -> Rope:
    return _rope(plain / settings.number("factor"))


def _proportional(settings: Fields, plain: Frequencies) -> Rope:
    """The frequencies are those of a whole head, and the lowest ones are zero."""
    turning = int(settings.number("partial_rotary_factor", 1.0) * 2 * len(plain) // 2)
    return _rope(np.where(np.arange(len(plain)) < turning, plain, 0) / settings.number("factor", 1.0))


def _llama3(settings: Fields, plain: Frequencies) -> Rope:
    low, high = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = _original(settings) * plain / (2 * math.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return _rope(plain * kept + plain / settings.number("factor") * (1 - kept))


def _yarn(settings: Fields, plain: Frequencies) -> Rope:
    factor, pairs = _stretch(settings), len(plain)

    def pair_that_turns(key: str, fallback: float) -> float:
        turns = settings.number(key) if settings.get(key) else fallback
        return pairs * math.log(_original(settings) / (2 * math.pi * turns), settings.number("rope_theta", 10_000.0))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    weighted = settings.get("mscale") and settings.get("mscale_all_dim")
    scale = gain(settings.number("mscale")) / gain(settings.number("mscale_all_dim")) if weighted else gain(1)
    return _rope(plain / factor * slowed + plain * (1 - slowed), settings.number("attention_factor", scale))


def _longrope(settings: Fields, plain: Frequencies) -> Rope:
    short, long = (
        _rope(plain / np.array(settings.numbers(key, len(plain)), np.float32)).frequencies
        for key in ("short_factor", "long_factor")
    )
    scale = math.sqrt(1 + math.log(max(_stretch(settings), 1), _original(settings)))
    return Rope(short, settings.number("attention_factor", scale), long, _original(settings))


SCALINGS = {
    "default": _plain,
    "dynamic": _dynamic,
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
