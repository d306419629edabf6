"""How a checkpoint's default settings combine with those of a call."""

import reprlib
from collections.abc import Mapping
from typing import Any

from jaxllm.formats.generation_config import UNSUPPORTED
from jaxllm.sampling.limits import listed
from jaxllm.text.grammar import ANSWER_SETTINGS

RANDOM = ("temperature", "top_k", "top_p", "min_p")


def applicable_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that the call's own settings do not replace."""
    replaced = set(given)
    if listed(given.get("num_beams", 1)) != [1]:  # The checkpoint's are for sampling.
        replaced.update(RANDOM)
    is_forced = given.get("tool_choice", "auto") not in ("auto", "none")
    if is_forced or any(name in given for name in ANSWER_SETTINGS):  # A grammar says where the reply ends.
        replaced.update(("stop", "min_length"))
    for new_tokens, length in ("max_new_tokens", "max_length"), ("min_new_tokens", "min_length"):
        if new_tokens in defaults or new_tokens in given:
            replaced.add(length)
    return {name: value for name, value in defaults.items() if name not in replaced}


def length_settings(defaults: Mapping[str, Any], prompt_lengths: list[int]) -> dict[str, list[int]]:
    """`max_length` and `min_length` count the prompt too. Gives them as counts of new tokens, one for each prompt."""
    settings = {}
    if "min_length" in defaults:
        settings["min_new_tokens"] = [max(defaults["min_length"] - length, 0) for length in prompt_lengths]
    if "max_length" in defaults:
        if max(prompt_lengths) >= defaults["max_length"]:
            sizes = f"{max(prompt_lengths)} tokens, and the checkpoint's max_length is {defaults['max_length']}"
            raise ValueError(f"the prompt has {sizes}; set max_new_tokens, or {how_to_drop('max_length')}")
        settings["max_new_tokens"] = [defaults["max_length"] - length for length in prompt_lengths]
    return settings


def refuse_unsupported(defaults: Mapping[str, Any], beams: bool, sampled: list[bool]) -> None:
    """Raises if a default that is not implemented would change these rows' tokens."""
    in_use = {"any": True, "beams": beams, "sampling": any(sampled), "greedy": not beams and not all(sampled)}
    for key, entry in UNSUPPORTED.items():
        if key in defaults and in_use[entry.changes]:
            cause = f"the checkpoint's generation config sets {key} to {reprlib.repr(defaults[key])}"
            raise ValueError(f"{cause}, which is not supported; {how_to_drop(key)}")


def clash_cure(defaults: Mapping[str, Any], *names: str) -> str:
    """What to do about settings that cannot be combined. A call cannot just leave out one of the checkpoint's."""
    for name in names:
        if name in defaults:
            key = "stop_strings" if name == "stop" else name
            return f"the checkpoint sets {key}, so {how_to_drop(key)}"
    return "leave one of them out"


def how_to_drop(key: str) -> str:
    python, command = f'generation_config={{"{key}": None}}', f"--generation-config '{{\"{key}\": null}}'"
    return f"load the model with {python} ({command})"
