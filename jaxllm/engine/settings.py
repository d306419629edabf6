"""Turns prompts and settings into requests. Every mistake is found here, before anything runs."""

import difflib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxllm.engine.beams import Search
from jaxllm.engine.defaults import applicable_defaults, clash_cure, length_settings, refuse_unsupported
from jaxllm.engine.drafts import Drafts, ModelDrafts, NgramDrafts
from jaxllm.engine.model import Model, checked_model
from jaxllm.engine.prompts import encode, messages_end, split_prompts
from jaxllm.engine.replies import Replies, end_tokens, tool_choice_of
from jaxllm.engine.request import MAX_TOP_LOGPROBS, Request
from jaxllm.sampling import Sampling
from jaxllm.sampling.bans import BAN_SETTINGS, parse_bans, with_banned
from jaxllm.sampling.limits import SETTINGS, Limits, listed, per_row
from jaxllm.sampling.seeds import listed_seeds, seed_words
from jaxllm.text.grammar import ANSWER_SETTINGS
from jaxllm.text.stops import stops_for

PER_ROW = (*SETTINGS, "logit_bias")
DEFAULTS = {"max_new_tokens": 512, "num_beams": 1, "length_penalty": 1.0, "num_return_sequences": 1}
DEFAULTS |= {"logprobs": False, "top_logprobs": 0}
NAMES = (*PER_ROW, *DEFAULTS, "seed", "stop", "eos_token_id", "draft", "chat_template_kwargs", *ANSWER_SETTINGS)
NAMES += ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "max_reasoning_tokens")
NAMES += (*BAN_SETTINGS, "continue_final_message")
NEED_TEXT = ("stop", *ANSWER_SETTINGS, "tools", "max_reasoning_tokens")
BUDGET = Limits(np.int32, 0, math.inf, "an integer from 0 up")
LIMITS = {
    "num_beams": Limits(np.int32, 1, 256, "an integer in [1, 256]"),
    "num_return_sequences": Limits(np.int32, 1, 4096, "an integer in [1, 4096]"),
    "length_penalty": Limits(np.float32, -20, 20, "a number in [-20, 20]"),
    "logprobs": Limits(np.bool_, 0, 1, "True or False"),
    "top_logprobs": Limits(np.int32, 0, MAX_TOP_LOGPROBS, f"an integer in [0, {MAX_TOP_LOGPROBS}]"),
}


@dataclass(frozen=True)
class Job:
    requests: list[Request]  # A prompt's sequences are neighbours.
    single: bool  # Whether one result is expected, and not a list.


def prepare(model: Model, prompt: Any, scored: bool = False, /, **given: Any) -> Job:
    """With `scored`, each prompt's own tokens are scored on the way."""
    _check_names(given)
    given = {name: value for name, value in given.items() if value is not None}
    defaults = applicable_defaults(checked_model(model).defaults, given)
    settings = _checked(model, DEFAULTS | defaults | given)
    prompts, single = split_prompts(prompt)
    if not prompts:
        return Job([], False)
    copies, count = settings["num_return_sequences"], len(prompts) * settings["num_return_sequences"]

    def repeated(values: Sequence[Any]) -> list[Any]:
        return [value for value in values for _ in range(copies)]

    def column(name: str) -> list[Any]:
        return repeated(per_row(name, settings.get(name), len(prompts)))

    encoded = [encode(model, one, settings) for one in prompts]
    settings |= length_settings(defaults, [len(tokens) for tokens in encoded])
    budgets = [
        BUDGET.check("max_new_tokens", budget, row // copies) for row, budget in enumerate(column("max_new_tokens"))
    ]
    requests = []
    eos = end_tokens(model, prompts, settings)
    columns = {name: column(name) for name in PER_ROW}
    always_banned, bans = parse_bans(settings, model.config, eos)
    columns["logit_bias"] = [with_banned(bias, always_banned) for bias in columns["logit_bias"]]
    sampling = Sampling.create(count, vocab=model.config.vocab, eos_token_id=eos, seed=0, **columns)
    sampling = sampling.replace(seed=_seeds(model, settings.get("seed"), len(prompts), copies))
    refuse_unsupported(defaults, settings["num_beams"] > 1, (sampling.temperature > 0).tolist())
    _check_combination(settings, defaults, greedy=not sampling.temperature.any())
    rows = zip(repeated(encoded), repeated(prompts), budgets, strict=True)
    longest = min(model.max_context, model.engine.max_computed + 1)  # The last token is never computed.
    ends = [messages_end(model, one, tokens, settings) for one, tokens in zip(prompts, encoded, strict=True)]
    assert sampling.eos_ids is not None
    eos_ids = set(sampling.eos_ids[0].tolist()) - {-1}
    replies = model.tokenizer and Replies(model, prompts, settings, eos_ids)
    budget_is_default = "max_new_tokens" not in given and settings["num_beams"] == 1
    for index, (tokens, source, budget) in enumerate(rows):
        row = jax.tree.map(lambda values: values[index : index + 1], sampling)  # noqa: B023
        request = Request(tokens, row, min(budget, longest - len(tokens)), index, bans=bans)
        request.reply = replies and replies.new(source, tokens)
        if request.reply and request.reply.may_reason and budget_is_default:  # It would cut the reasoning off.
            request.budget = longest - len(tokens)
            request.answer_budget = budget if defaults.keys() & {"max_new_tokens", "max_length"} else math.inf
        request.messages_end = ends[index // copies]
        request.scored_from = 1 if scored else None
        request.wants_logprobs = bool(settings["logprobs"] or settings["top_logprobs"])
        request.top_logprobs = settings["top_logprobs"]
        request.drafter = _drafter(model, settings.get("draft"))
        if request.budget == 0 and not scored:
            request.finish("length")
        requests.append(request)
    for first in range(0, count, copies) if settings["num_beams"] > 1 else ():
        Search(requests[first : first + copies], settings["num_beams"], settings["length_penalty"])
    return Job(requests, single and copies == 1)


def _check_names(given: dict[str, Any]) -> None:
    for name in given.keys() - set(NAMES):
        close = difflib.get_close_matches(name, NAMES, n=1)
        cure = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(NAMES)}"
        raise ValueError(f"there is no setting {name!r}; {cure}")


def _checked(model: Model, settings: dict[str, Any]) -> dict[str, Any]:
    for name, limits in LIMITS.items():
        settings[name] = limits.check(name, settings[name])
    settings["stop"] = stops_for(listed(settings.get("stop", ())))
    if model.tokenizer is None and (needs_text := [name for name in NEED_TEXT if _is_set(settings, name)]):
        raise ValueError(f"{needs_text[0]} needs a tokenizer, and this model has none")
    return settings


def _is_set(settings: dict[str, Any], name: str) -> bool:
    """An empty schema and a budget of no tokens ask for something. An empty list of stops or tools does not."""
    return name in settings if name in (*ANSWER_SETTINGS, "max_reasoning_tokens") else bool(settings.get(name))


def _check_combination(settings: dict[str, Any], defaults: dict[str, Any], greedy: bool) -> None:
    beams, copies = settings["num_beams"], settings["num_return_sequences"]
    if beams > 1:
        unsupported = ("stop", "draft", "top_logprobs", *ANSWER_SETTINGS, "max_reasoning_tokens")
        clashes = [name for name in unsupported if _is_set(settings, name)]
        clashes += ["a temperature or a cut"] * (not greedy)
        if clashes:
            cure = clash_cure(defaults, "num_beams", clashes[0])
            raise ValueError(f"num_beams does not work with {clashes[0]}; {cure}")
        if copies > beams:
            raise ValueError(f"num_return_sequences is {copies}, but {beams} beams give at most {beams}")
    elif copies > 1 and greedy:
        raise ValueError("greedy decoding gives one sequence; num_return_sequences needs a temperature or num_beams")
    elif settings["length_penalty"] != 1 and "length_penalty" not in defaults:
        raise ValueError("length_penalty only ranks beams; set num_beams too")
    forcing = [name for name in ANSWER_SETTINGS if name in settings]
    forcing += ["tool_choice"] if tool_choice_of(settings).is_required else []
    if forcing and any(listed(settings.get("min_new_tokens"))):
        raise ValueError(f"{forcing[0]} does not work with min_new_tokens; {clash_cure(defaults, 'min_new_tokens')}")


def _seeds(model: Model, seed: Any, prompts: int, copies: int) -> np.ndarray:
    seeds = listed_seeds(seed)
    if len(seeds) == 1:
        words = seed_words(seeds, prompts * copies)
    else:
        words = np.concatenate([seed_words(one, copies) for one in per_row("seed", seeds, prompts)])
    if None in seeds and model.backend.mesh and model.backend.mesh.is_multi_process:
        words = multihost_utils.broadcast_one_to_all(words)
    return np.asarray(words)


def _drafter(model: Model, draft: Any) -> Drafts | None:
    if draft is None or draft == "ngram":
        return draft and NgramDrafts()
    if not isinstance(draft, Model):
        raise ValueError(f'draft is {draft!r}, but must be "ngram" or a Model')
    if draft.config.vocab != model.config.vocab and not _tokenize_alike(draft, model):
        sizes = f"{draft.config.vocab} tokens and this one {model.config.vocab}"
        raise ValueError(f"the draft model has {sizes}; they must share a vocabulary")
    return ModelDrafts(draft.draft_engine, model.config.vocab)


def _tokenize_alike(first: Model, second: Model) -> bool:
    """Models of one family pad their vocabularies differently. A few ids tell whether the rest is the same."""
    if first.tokenizer is None or second.tokenizer is None:
        return False
    size = min(first.tokenizer.size, second.tokenizer.size)
    ids = range(0, size, size // 64 + 1)
    return all(first.tokenizer.piece(token) == second.tokenizer.piece(token) for token in ids)
