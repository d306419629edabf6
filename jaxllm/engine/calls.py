"""`generate`, `stream` and `score`."""

import sys
from collections import deque
from collections.abc import Generator
from functools import partial
from typing import Any

from tqdm import tqdm

from jaxllm.engine.model import Model, checked_model
from jaxllm.engine.prompts import fitted, scored_ids, split_prompts
from jaxllm.engine.request import Request
from jaxllm.engine.results import Piece, Score
from jaxllm.engine.settings import prepare
from jaxllm.sampling import Sampling


def generate(model: Model, prompt: Any, **settings: Any) -> Any:
    """Continue text, messages or token ids. Gives a `Generation`, or a flat list of them for several."""
    job = prepare(model, prompt, **settings)
    _complete(model, job.requests)
    results = [request.generation for request in job.requests]
    return results[0] if job.single else results


def stream(model: Model, prompt: Any, **settings: Any) -> Generator[Piece, None, None]:
    """`generate`, a `Piece` at a time. Closing the stream frees its pages."""
    job = prepare(model, prompt, **settings)
    if any(request.search for request in job.requests):
        cause = "beams cannot be streamed, since the best one is known only at the end"
        raise ValueError(f"{cause}; use generate, or set num_beams to 1")
    return _pieces(model, job.requests)


def score(model: Model, text_or_ids: Any, context: Any = None) -> Any:
    """The log-probability of every token that has one before it. Gives a `Score`, or a list of them for several."""
    checked_model(model)
    texts, single = split_prompts(text_or_ids)
    contexts, single_context = split_prompts(context)
    if not contexts:  # Token ids, and none of them.
        contexts, single_context = [None], True
    if single_context or single:
        texts, contexts = texts * len(contexts), contexts * len(texts)
    if len(contexts) != len(texts):
        raise ValueError(f"there are {len(contexts)} contexts for {len(texts)} texts; give one, or one for each")
    greedy = Sampling.create(1, seed=0, eos_token_id=[])
    joined = [scored_ids(model, context, text) for context, text in zip(contexts, texts, strict=True)]
    requests = [Request(fitted(model, tokens), greedy, 0, scored_from=max(first, 1)) for tokens, first in joined]
    _complete(model, requests)
    results = [_score_of(request) for request in requests]
    return results[0] if single and single_context else results


def _score_of(request: Request) -> Score:
    scores = request.scores or []
    return Score(
        tokens=request.prompt[request.scored_from :],
        logprobs=[score.logprob for score in scores],
        is_greedy=[score.is_greedy for score in scores],
    )


def _complete(model: Model, requests: list[Request]) -> None:
    watched = len(requests) > 1 and ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()))
    try:
        model.engine.submit(requests)
        for request in tqdm(requests, delay=2, leave=False, unit="prompt") if watched else requests:
            model.engine.run_until(lambda: request.finished)  # noqa: B023
            if request.error:
                raise request.error
    finally:
        for request in requests:
            request.cancel()


def _pieces(model: Model, requests: list[Request]) -> Generator[Piece, None, None]:
    given = dict.fromkeys(requests, 0)  # How many pieces of each unfinished request.
    moved: deque[Request] = deque()  # Those that a step has touched, so that the rest cost nothing while they wait.
    try:
        for request in requests:
            request.streamed, request.on_progress = True, partial(moved.append, request)
        model.engine.submit(requests)
        while given:
            model.engine.run_until(lambda: bool(moved))
            if (request := moved.popleft()).error:
                raise request.error
            for piece in request.pieces[given[request] :] if request in given else ():
                given[request] += 1
                if piece.finish_reason:
                    del given[request]
                yield piece
    finally:
        for request in requests:
            request.cancel()
