"""Every family through every feature. transformers' stored logits anchor the plain runs, and those the rest."""

import dataclasses
from string import ascii_letters

import jax
import numpy as np
import pytest
import small
import tokenizers
from test_families import ROOT, VARIANTS, reference

import jaxllm
from jaxllm import generate
from jaxllm.engine import engine
from jaxllm.formats import open_checkpoint
from jaxllm.formats.families import parse_config
from jaxllm.ops.tuning import tuning
from jaxllm.text.tokenizer import Tokenizer

FOLDERS = {parse_config(VARIANTS[name]["sparse"]).family: name for name in sorted(VARIANTS, reverse=True)}
EVERY_KIND_OF_STATE = ["qwen4-moe-multimodal", "gemma4-multimodal", "lfm3", "granite-hybrid-moe", "deepseek-v3"]
NEW = {"max_new_tokens": 6, "eos_token_id": [], "logprobs": True}
SAMPLED = NEW | {"temperature": 1.0, "seed": 5}


def letters():
    """A tokenizer that fits every tiny vocabulary. Its template drops most of a reply, as reasoning is dropped."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({x: id_ for id_, x in enumerate(ascii_letters + " ")}, []))
    backend.decoder = tokenizers.decoders.Fuse()
    turns = "{% for m in messages %}{{ m.content[-2:] if m.role == 'assistant' else m.content }} {% endfor %}"
    return Tokenizer(backend.to_str(), {"chat_template": turns + "{% if add_generation_prompt %}Hm{% endif %}"})


def assert_alike(results, expected):
    assert [one.tokens for one in results] == [one.tokens for one in expected]
    np.testing.assert_allclose([one.logprobs for one in results], [one.logprobs for one in expected], atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in EVERY_KIND_OF_STATE else pytest.mark.exhaustive)
        for name in sorted({*FOLDERS.values(), *EVERY_KIND_OF_STATE})
    ],
)
def test_a_family_has_every_feature(name, tmp_path, monkeypatch):
    small_steps = {"step_tokens": 128, "token_sizes": (128,)}  # One size, and prompts that take several steps.
    monkeypatch.setattr(engine, "tuning", lambda backend: dataclasses.replace(tuning(backend), **small_steps))
    checkpoint, (stored, logits) = open_checkpoint(ROOT / name), reference(name)
    config = dataclasses.replace(checkpoint.config, context=40 if name == "gpt2" else 256)
    checkpoint, known = dataclasses.replace(checkpoint, config=config, tokenizer=letters()), stored[0].tolist()
    options = {"max_batch": 4, "prompt_cache": tmp_path / "cache"}
    model = jaxllm.load(checkpoint, **options)
    prompts = [known, [*known[:-3], 9, 8], (known * 9)[: config.context - 8][::-1], known[:2]]
    if config.long_rope_after:  # Its frequencies would change in the middle of a reply.
        prompts[3] = known[1:]

    # Batches, chunks and samples, against one pass over whole sequences, which has a gradient.
    plain = generate(model, prompts, **SAMPLED)
    beams = generate(model, known, **NEW, num_beams=4, num_return_sequences=2)
    samples = generate(model, known, **SAMPLED, num_return_sequences=4)
    results = [*plain, *beams, *samples]

    def total(params, tokens, lengths):
        logprobs = jaxllm.token_logprobs(params, tokens, lengths)
        return logprobs.sum(), logprobs

    rows = jaxllm.pad([one.prompt_tokens + one.tokens for one in results])
    slopes, whole = jax.jit(jax.grad(total, has_aux=True))(model.params, *rows)
    for one, logprobs in zip(results, np.asarray(whole), strict=True):
        np.testing.assert_allclose(one.logprobs, logprobs[len(one.prompt_tokens) - 1 :][:6], atol=1e-3)
    expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(known) - 1), known[1:]]
    np.testing.assert_allclose(whole[0, : len(known) - 1], expected, atol=1e-3)
    assert all(np.isfinite(slope).all() for slope in jax.tree.leaves(slopes))
    assert all(np.any(layer.qkv.matrices[0]) for layer in slopes.layers)

    # The same bits from prefixes in memory and on disk, with drafts, and from a save.
    again = generate(model, prompts, **SAMPLED, draft="ngram")
    assert again == plain and again[2].cached_tokens == len(prompts[2]) - 1
    from_disk = generate(jaxllm.load(checkpoint, **options), prompts, **SAMPLED, draft=model)
    assert from_disk == plain and from_disk[2].cached_tokens == (len(prompts[2]) - 1) // 64 * 64
    jaxllm.save(model, tmp_path / "saved")
    assert generate(jaxllm.load(tmp_path / "saved", max_batch=4), prompts, **SAMPLED) == plain

    sharded = jaxllm.load(checkpoint, max_batch=4, mesh=small.mesh(2, 2))
    assert_alike(generate(sharded, prompts[:2] * 2, **SAMPLED)[:2], plain[:2])

    rounded = jaxllm.load(checkpoint, quantize="int8", dtype="float32")
    rollout = jaxllm.generate_tokens(rounded.packed, stored, None, jaxllm.Sampling.create(1, eos_token_id=[]), 2)
    assert rounded.packed.nbytes != model.packed.nbytes
    np.testing.assert_allclose(rollout.logprobs[0, 0], jax.nn.log_softmax(logits[-1])[rollout.tokens[0, 0]], atol=0.3)

    chat = jaxllm.Chat(model)
    turns = [chat.send(text, **NEW) for text in ("one " * 5, "two")]
    del chat.messages[-2:]  # As /undo does.
    assert chat.send("two", **NEW) == turns[1] and turns[1].cached_tokens >= 20
