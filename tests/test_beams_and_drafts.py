"""Beam search against transformers, and speculation against plain decoding."""

import dataclasses

import numpy as np
import pytest
from conftest import TINY, watching_steps

import jaxllm
from jaxllm import generate, stream
from jaxllm.formats import open_checkpoint

REPEATING = [5, 6, 7, 8, 9] * 6


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
def test_beams_give_transformers_sequences(from_transformers, backend):
    checkpoint = open_checkpoint(TINY)
    config = dataclasses.replace(checkpoint.config, token_limit=None)  # transformers draws the spare rows too.
    model = jaxllm.load(dataclasses.replace(checkpoint, config=config, tokenizer=None), backend=backend, max_batch=8)
    reasons = set()
    for case in from_transformers["beams"]:
        results = generate(model, case["prompts"], **case["settings"])
        assert [result.tokens for result in results] == case["sequences"]
        reasons |= {result.finish_reason for result in results}
    assert reasons == {"stop", "length"}


def test_beams_prefill_the_prompt_once_and_report_true_logprobs(tiny):
    model = dataclasses.replace(tiny)
    with watching_steps() as steps:
        results = generate(model, REPEATING, num_beams=6, num_return_sequences=2, max_new_tokens=40, logprobs=True)
    assert [len(work.tokens) for step in steps for work in step if len(work.tokens) > 1] == [len(REPEATING)]
    for result in results:
        assert result.logprobs == pytest.approx(jaxllm.score(tiny, result.tokens, REPEATING).logprobs, abs=1e-4)


@pytest.mark.parametrize("backend", ["auto", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "settings",
    [
        {"logit_bias": {5: 3, 6: 3}, "top_logprobs": 2},
        {"temperature": 0.5, "top_k": 2, "seed": 4, "frequency_penalty": 0.05, "logit_bias": {5: 4, 6: 4}},
        {"temperature": 1.0, "seed": 5, "repetition_penalty": 1.3},
    ],
    ids=["greedy", "narrow", "open"],
)
def test_drafts_give_plain_decodings_tokens(backend, settings):
    model, small = jaxllm.load(TINY, backend=backend), jaxllm.load(TINY, backend=backend, dtype="bfloat16")
    prompts, settings = [REPEATING, [1, 40]], {"max_new_tokens": 70, **settings}
    expected = [result.tokens for result in generate(model, prompts, **settings)]
    for draft in "ngram", small:
        assert [result.tokens for result in generate(model, prompts, draft=draft, **settings)] == expected
        assert [t for piece in stream(model, REPEATING, draft=draft, **settings) for t in piece.tokens] == expected[0]


def test_drafts_lengthen_while_they_hold_and_shorten_when_they_fail(tiny):
    def lengths(draft):
        with watching_steps() as steps:
            generate(tiny, [1, 40], draft=draft, max_new_tokens=60, eos_token_id=[])
        return [work.draws - 1 for (work,) in steps if work.draws > 1 and len(work.tokens) > 1]

    assert lengths(tiny)[:3] == [4, 8, 15]
    assert lengths(tiny.replace(params=jaxllm.random_params(tiny.config)))[:4] == [4, 2, 1, 1]


@pytest.mark.parametrize("rows", [296, 320])
def test_a_draft_model_may_be_padded_otherwise(tiny, rows):
    checkpoint = open_checkpoint(TINY)

    def read(name):
        tensor = checkpoint.read(name)
        return np.resize(tensor, (rows, tensor.shape[1])) if name in ("embedding", "head") else tensor

    config = dataclasses.replace(checkpoint.config, vocab=rows)
    draft = jaxllm.load(dataclasses.replace(checkpoint, config=config, read=read))
    for prompt in REPEATING, [300, 5]:
        settings = {"max_new_tokens": 30, "eos_token_id": [], "logit_bias": {299: 1}}
        assert generate(tiny, prompt, draft=draft, **settings) == generate(tiny, prompt, **settings)
