"""The one kind of request that every protocol's body becomes, and the engine's requests that answer it."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Self

from jaxllm.engine.defaults import RANDOM, how_to_drop
from jaxllm.engine.model import Model
from jaxllm.engine.request import Request
from jaxllm.engine.settings import prepare
from jaxllm.sampling.limits import listed
from jaxllm.sampling.settings import EOS_BUCKET


@dataclass(frozen=True)
class Query:
    prompts: list[Any]  # Texts, token ids or conversations, as `generate` takes them.
    settings: dict[str, Any]  # Those of `generate`. None stands for the default.
    choices: int = 1  # For each prompt.
    stream: bool = False
    scores_prompt: bool = False
    ignore_eos: bool = False
    stop_token_ids: list[int] = field(default_factory=list)
    cache_salt: str | None = None

    @property
    def sequences(self) -> int:
        return len(self.prompts) * self.choices


@dataclass(frozen=True)
class Usage:
    """Counts of tokens. A prompt counts once, however many choices it has."""

    prompt: int
    cached: int  # Of the prompt's.
    generated: int
    reasoning: int  # Of the generated ones.

    @classmethod
    def of(cls, requests: list[Request], choices: int) -> Self:
        first_choices = requests[::choices]
        completed = [request.generation for request in requests if request.finished and not request.error]
        return cls(
            prompt=sum(len(request.prompt) for request in first_choices),
            cached=sum(request.cached_tokens for request in first_choices),
            generated=sum(len(request.tokens) - len(request.prompt) for request in requests),
            reasoning=sum(generation.reasoning_tokens for generation in completed),
        )


def context_length(model: Model) -> int:
    """The most tokens of a prompt and its reply. The last one is never computed, so it needs no room in the cache."""
    return min(model.max_context, model.engine.max_computed + 1)


def prepare_requests(query: Query, model: Model, draft: Any, api_key: str | None) -> list[Request]:
    """One for each choice. It tokenises, runs the template and builds grammars, so keep it off the event loop."""
    if query.scores_prompt and model.config.prefix_lm:
        raise ValueError("the tokens of this model's prompt see each other, and so have no logprobs")
    # Unlike num_return_sequences, repeated prompts may be greedy. Their seeds are the same either way.
    prompts = [prompt for prompt in query.prompts for _ in range(query.choices)]
    requests = prepare(model, prompts, query.scores_prompt, draft=draft, **_settings(query, model)).requests
    if any(request.search for request in requests):
        raise ValueError(f"the checkpoint sets num_beams, and the server runs no beams; {how_to_drop('num_beams')}")
    if query.stop_token_ids and len(requests[0].eos_ids) > EOS_BUCKET:  # Everyone would wait for a new program.
        raise ValueError(f"stop_token_ids and the model's end tokens may be at most {EOS_BUCKET} together; give fewer")
    owner = _cache_owner(api_key, query.cache_salt)
    for request in requests:
        request.owner = owner
    return requests


def _settings(query: Query, model: Model) -> dict[str, Any]:
    """The query's own settings, and the server's defaults where they differ from those of `generate`."""
    settings = {name: value for name, value in query.settings.items() if value is not None}
    decided = settings.keys() | model.defaults.keys()
    if decided.isdisjoint({"max_new_tokens", "max_length"}):
        settings["max_new_tokens"] = model.max_context
    if query.choices > 1 and decided.isdisjoint(RANDOM):
        settings["temperature"] = 1.0  # Whoever asks for several choices wants them to differ.
    if query.ignore_eos or query.stop_token_ids:
        own = [] if query.ignore_eos else listed(model.defaults.get("eos_token_id", model.config.eos_ids))
        settings["eos_token_id"] = sorted({*own, *query.stop_token_ids})
    return settings


def _cache_owner(api_key: str | None, salt: str | None) -> str | None:
    """Prefixes are shared only within one owner. It is a digest, since it reaches the prompt cache on disk."""
    if api_key is None and salt is None:
        return None
    return hashlib.sha256(json.dumps([api_key, salt]).encode()).hexdigest()
