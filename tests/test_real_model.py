"""SmolLM2-135M against transformers."""

import dataclasses
import functools

import numpy as np
import pytest

import jaxllm

pytestmark = pytest.mark.slow


@functools.lru_cache(maxsize=1)
def smol(**options):
    return jaxllm.load("HuggingFaceTB/SmolLM2-135M-Instruct", **options)


def mean_change(model, cases):
    scores = jaxllm.score(model, [case["tokens"] for case in cases], context=[case["ids"] for case in cases])
    return np.abs(
        np.concatenate([np.subtract(s.logprobs, c["logprobs"]) for s, c in zip(scores, cases, strict=True)])
    ).mean()


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_float32_gives_transformers_tokens_alone_and_in_a_ragged_batch(from_transformers, backend):
    model, cases = smol(dtype="float32", backend=backend), from_transformers["greedy"]
    prompts, settings = [case["prompt"] for case in cases], {"max_new_tokens": 20, "logprobs": True}
    together = jaxllm.generate(model, prompts, **settings)
    uncached = dataclasses.replace(model)  # The same weights under an engine of its own.
    alone = [jaxllm.generate(uncached, prompt, **settings) for prompt in prompts[::-1]][::-1]
    assert alone[-1].cached_tokens == 0
    for result, case in zip(together + alone, cases * 2, strict=True):
        assert (result.prompt_tokens, result.tokens, result.text) == (case["ids"], case["tokens"], case["text"])
        np.testing.assert_allclose(result.logprobs, case["logprobs"], atol=2e-3)


def test_multiple_choice_scores_match_transformers_even_from_the_middle_of_a_token(from_transformers):
    model, cases = smol(dtype="float32", backend="auto"), from_transformers["choices"]
    scores = jaxllm.score(model, [case["text"] for case in cases], context=[case["context"] for case in cases])
    for score, case in zip(scores, cases, strict=True):
        assert (score.tokens, score.is_greedy) == (case["tokens"], case["is_greedy"])
        np.testing.assert_allclose(score.logprobs, case["logprobs"], atol=2e-3)
    assert model.tokenizer.decode(scores[3].tokens) == " Paris"


@pytest.mark.parametrize("kv_cache", [None, "int8"])
@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_bfloat16_and_the_int8_cache_stay_near_float32(from_transformers, backend, kv_cache):
    assert mean_change(smol(backend=backend, kv_cache=kv_cache), from_transformers["greedy"]) < 0.05
