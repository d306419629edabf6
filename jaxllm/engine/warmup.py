"""Compiles the programs that ordinary requests need, by running the smallest batch that needs each."""

import dataclasses
import itertools
import uuid
from collections.abc import Sequence
from typing import Any

from jaxllm.engine.drafts import NGRAM
from jaxllm.engine.engine import Engine
from jaxllm.engine.model import Model
from jaxllm.engine.request import Request
from jaxllm.engine.runner import bucket
from jaxllm.engine.settings import prepare

FREE: dict[str, Any] = {}
MASKED = {"no_repeat_ngram_size": 256}  # The host masks each token, as it does under a schema or in a tool call.
# A reply of zeros repeats its prompt, so even n-grams find a draft.
DRAFTED = {"max_new_tokens": 4, "logit_bias": {0: 100}}


def warm_up(model: Model, draft: Any = None) -> None:
    """Prefill in each size of step, and decode, for each size of batch, with and without a mask or a draft.

    Programs for `top_logprobs`, scored prompts, very long contexts and a pool that has grown compile on first use.
    """
    model = _scratch_copy(model)
    if isinstance(draft, Model):
        draft = _scratch_copy(draft)
        for tokens in _step_sizes(draft.engine, 1):  # It drafts for one sequence at a time.
            _run(draft, _requests(draft, [tokens], FREE))
    for rows in _batch_sizes(model.engine):
        for tokens, settings in itertools.product(_step_sizes(model.engine, rows), (FREE, MASKED)):
            _run(model, _requests(model, _split(tokens, rows), settings))
            if draft:
                drafted = _requests(model, [2 * NGRAM], DRAFTED | {"draft": draft})
                _run(model, drafted, then=_requests(model, _split(tokens, rows - 1), settings))


def check_draft(model: Model, draft: Any) -> None:
    """Raises now what every request with this `draft` would raise."""
    prepare(_scratch_copy(model), [0], draft=draft)


def _scratch_copy(model: Model) -> Model:
    """It shares the weights and the programs, and has a cache of its own, so these prompts leave nothing behind."""
    options = dataclasses.replace(model.cache_options, prompt_cache=None)
    return dataclasses.replace(model, defaults={}, cache_options=options)


def _batch_sizes(engine: Engine) -> list[int]:
    """For each number of rows that is compiled, the fewest sequences on a shard that need it."""
    most = engine.schedulers[0].config.max_batch
    sizes = [1]
    while (larger := bucket(sizes[-1], factor=engine.tuning.row_factor) + 1) <= most:
        sizes.append(larger)
    return sizes


def _step_sizes(engine: Engine, rows: int) -> list[int]:
    """For each number of tokens that is compiled, the fewest that need it. With one a row, a step would be a burst."""
    most = min(engine.schedulers[0].config.token_budget, rows * (engine.max_computed - 1))
    sizes = {max(smaller, rows) + 1 for smaller in (0, *engine.tuning.token_sizes)}
    return sorted(size for size in sizes if size <= most)


def _split(tokens: int, prompts: int) -> list[int]:
    return [tokens // prompts + (index < tokens % prompts) for index in range(prompts)]


def _requests(model: Model, lengths: list[int], settings: dict[str, Any]) -> list[Request]:
    """Each shard gets prompts of these lengths, since sequences are dealt to the shards in turn."""
    engine = model.engine
    prompts = [[0] * min(length, engine.max_computed) for length in lengths for _ in engine.schedulers]
    requests = prepare(model, prompts, **{"max_new_tokens": 2, "eos_token_id": []} | settings).requests
    for request in requests:
        request.owner = uuid.uuid4().hex  # A shared prefix would make the step smaller.
    return requests


def _run(model: Model, requests: list[Request], then: Sequence[Request] = ()) -> None:
    """`then` join the batch once the others are decoding."""
    engine = model.engine
    engine.submit(requests)
    engine.run_until(lambda: all(request.pieces or request.finished for request in requests))
    engine.submit(then)
    engine.run_until(lambda: engine.idle)
    for request in (*requests, *then):
        if request.error:
            raise request.error
