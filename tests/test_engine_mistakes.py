"""What the engine refuses, and that it works afterwards."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from conftest import FIXTURES, TINY
from test_engine import FREE, altered

import jaxllm
from jaxllm import generate, score, stream
from jaxllm.formats import open_checkpoint


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ("", {}, "empty"),
        ([[]], {}, "empty"),
        (["a", ""], {}, "empty"),
        (None, {}, "must be text"),
        ([1, 2.5], {}, "must be text"),
        ([1, 301], {}, "301"),
        ([1, -4], {}, "-4"),
        ([1, 2**40], {}, str(2**40)),
        ("a", {"logit_bias": {999: 1}}, "999"),
        ("a", {"eos_token_id": [2, 777]}, "777"),
        ("a", {"temprature": 1}, "'temprature'; did you mean temperature"),
        (["a", "b"], {"top_p": [1, 1.5]}, "top_p is 1.5 in row 1"),
        (["a", "b"], {"top_k": [1, 2, 3]}, "3 values for a batch of 2"),
        ("a", {"max_new_tokens": -1}, "max_new_tokens is -1"),
        ("a", {"top_logprobs": 21}, "top_logprobs is 21"),
        ("a", {"num_beams": 257}, "256"),
        ("a", {"num_return_sequences": 4097, "temperature": 1}, "4096"),
        ("a", {"stop": ["a" * 1000] * 201}, "200,000"),
        ("a", {"num_return_sequences": 2}, "greedy"),
        ("a", {"num_beams": 2, "temperature": 1}, "num_beams does not work with a temperature"),
        ("a", {"num_beams": 2, "num_return_sequences": 3}, "at most 2"),
        ("a", {"length_penalty": 2}, "num_beams"),
        ([{"role": "user", "content": "a"}], {"chat_template_kwargs": {"tokenize": False}}, "tokenize"),
        ("a", {"draft": "small"}, "ngram"),
        ("a", {"tools": [{"name": "f"}]}, "messages"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tiny, prompt, settings, message):
    tiny.engine.run_until(lambda: tiny.engine.idle)  # An earlier test's cancelled request leaves with the next step.
    for call in generate, stream:
        with pytest.raises(ValueError, match=message):
            call(tiny, prompt, **settings)
    assert tiny.engine.idle and len(generate(tiny, "a", **FREE).tokens) == 12


def test_a_text_that_cannot_fit_is_refused_before_it_is_tokenized(tiny, monkeypatch):
    text = "a" * (2**20 + 1)
    monkeypatch.setattr(tiny.tokenizer, "backend", None)
    for call, prompt in itertools.product([generate, score], [text, [{"role": "user", "content": text}]]):
        with pytest.raises(ValueError, match="1,048,577 characters"):
            call(tiny, prompt)
    for context in "a", [5]:
        with pytest.raises(ValueError, match="characters"):
            score(tiny, text, context)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "int8"},
        {"kv_cache": "int4"},
        {"max_batch": 0},
        {"max_cache_bytes": 0.5},
        {"prompt_cache": 3},
        {"max_prompt_cache_bytes": 9},
        {"backend": "c"},
        {"quantise": 1},
    ],
    ids=str,
)
def test_a_wrong_option_of_load_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        jaxllm.load(TINY, **options)


def test_a_model_too_large_for_the_machine_is_refused_before_it_is_read():
    checkpoint = open_checkpoint(TINY)
    with pytest.raises(ValueError, match=r"at least 864,000\.\d GB"):
        jaxllm.load(dataclasses.replace(checkpoint, config=dataclasses.replace(checkpoint.config, hidden=10**12)))


def test_the_pure_layer_names_an_id_out_of_range(tiny):
    for call in jaxllm.forward, lambda *given: jaxllm.generate_tokens(*given, None, jaxllm.Sampling.create(1), 2):
        with pytest.raises(ValueError, match="301"):
            call(tiny.params, [[1, 301]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"backend": "xla"}, {"quantize": "int8", "dtype": "bfloat16", "kv_cache": "int8"}], ids=str
)
def test_nan_logits_fail_their_own_request_alone(options):
    def poison(name, tensor):
        if name == "embedding":
            tensor[200, 3] = np.nan
        return tensor

    model = altered(poison, max_batch=1, **options)
    good = generate(model, [1, 5], **FREE, logit_bias={200: -100})
    for call in generate, score, lambda *given: generate(*given, num_beams=2):
        with pytest.raises(ValueError, match="NaN"):
            call(model, [1, 7, 7, 7, 7, 200, 7])
        assert generate(model, [1, 5], **FREE, logit_bias={200: -100}).tokens == good.tokens


def test_what_would_be_silently_wrong_is_refused(tiny):
    phi3, gpt2 = (jaxllm.load(FIXTURES / "families" / name, backend="xla") for name in ("phi3", "gpt2"))
    prompt, cache = [5] * (phi3.config.rope.long_after - 2), jaxllm.KVCache.create(tiny.params, 2, 8)
    for message, call in [
        ("RoPE changes", lambda: jaxllm.generate_tokens(phi3.params, [prompt], None, jaxllm.Sampling.create(1), 4)),
        ("parents must be 2", lambda: cache.reorder([0, 0, 0])),
        ("parents must be 2", lambda: cache.reorder([0, 5])),
        ("stop_gradient", lambda: jax.grad(lambda params: jaxllm.decode(params, [1, 2], cache)[0].sum())(tiny.params)),
        ("model.params", lambda: jaxllm.forward(tiny, [[1]])),
        ("jaxllm.load", lambda: generate(tiny.params, "a")),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert jaxllm.KVCache.create(gpt2.params, 1, 999).capacity == gpt2.config.context
