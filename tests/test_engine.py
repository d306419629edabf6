"""`generate`, `stream`, `score` and `Chat` over the engine."""

import dataclasses
import itertools
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import small
from conftest import FIXTURES, TINY, computed_tokens, no_compiling, watching_steps

import jaxllm
from jaxllm import Chat, generate, score, stream
from jaxllm.engine.runner import Runner
from jaxllm.formats import open_checkpoint

FREE = {"eos_token_id": [], "max_new_tokens": 12}


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 290, count).tolist()


def greedy_by_whole_passes(model, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        padded = np.pad(tokens, (0, len(prompt) + count - len(tokens)))[None]
        logits = np.asarray(jaxllm.forward(model.params, padded, [len(tokens)]))
        tokens.append(int(logits[0, len(tokens) - 1, : model.config.drawable].argmax()))
    return tokens[len(prompt) :]


def altered(change, **options):
    checkpoint = open_checkpoint(TINY)
    return jaxllm.load(
        dataclasses.replace(checkpoint, read=lambda name: change(name, np.array(checkpoint.read(name)))), **options
    )


@pytest.fixture(scope="module", params=["auto", pytest.param("xla", marks=pytest.mark.slow)])
def model(request, tiny):
    return tiny if request.param == "auto" else jaxllm.load(TINY, backend="xla", max_batch=4)


def test_more_ragged_prompts_than_rows_each_give_their_own_tokens(model):
    prompts, budgets = [ids(n, n) for n in (2, 9, 1, 700, 33, 2, 130)], [12, 3, 30, 5, 0, 1, 12]
    results = generate(model, prompts, eos_token_id=[], max_new_tokens=budgets)
    assert [result.prompt_tokens for result in results] == prompts
    assert [result.tokens for result in results] == [
        greedy_by_whole_passes(model, *pair) for pair in zip(prompts, budgets, strict=True)
    ]
    assert {result.finish_reason for result in results} == {"length"} and model.engine.idle


def test_generate_tokens_is_one_scan_with_the_engines_tokens(model):
    prompts, settings = [ids(2), ids(9)], {"temperature": 0.9, "seed": [5, 2**40], "repetition_penalty": 2.0}
    arguments = model.packed, *jaxllm.pad(prompts), jaxllm.Sampling.create(2, **settings)
    rollout = jaxllm.generate_tokens(*arguments, 12)
    for row, result in enumerate(generate(model, prompts, max_new_tokens=12, logprobs=True, **settings)):
        assert rollout.tokens[row, : rollout.lengths[row]].tolist() == result.tokens
        np.testing.assert_allclose(rollout.logprobs[row, : len(result.tokens)], result.logprobs, atol=1e-4)
    program = str(jax.make_jaxpr(jaxllm.generate_tokens, static_argnums=4)(*arguments, 12))
    assert program.count("length=11") == 1  # On XLA, the prompt's write is a scan of another length.


@pytest.mark.parametrize(
    "family", ["llama", "gemma2", "qwen3-moe", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gemma3", "gpt2"))]
)
def test_the_kernels_give_the_same_bits_alone_in_a_batch_from_a_cached_prefix_and_with_drafts(family):
    config = open_checkpoint(FIXTURES / "families" / family).config
    sizes = {"width": 192, "context": 1024, "vocab": 300, "token_limit": None}
    if config.experts:
        sizes["experts"] = dataclasses.replace(config.experts, count=40, per_token=5, normalize=False)
    model = small.load(dataclasses.replace(config, **sizes), backend="auto", dtype="bfloat16", max_batch=4)
    if model.backend.attend.name != "numba":
        pytest.skip("XLA's rounding depends on shapes")
    prompt, settings = ids(600), FREE | {"logprobs": True, "temperature": 1.0, "seed": 1}

    def afresh(prompt, **more):
        return generate(dataclasses.replace(model), prompt, **settings | more)

    alone = generate(model, prompt, **settings)
    assert generate(model, prompt, **settings) == alone
    assert afresh([ids(5), prompt, ids(77, 1)], seed=[0, 1, 2])[1] == alone
    assert afresh(prompt, draft=model) == alone
    assert score(model, alone.tokens, prompt).logprobs == pytest.approx(alone.logprobs, abs=1e-5)
    greedy = afresh(prompt, temperature=0)
    assert afresh(prompt + greedy.tokens[:5], temperature=0).logprobs[:7] == greedy.logprobs[5:]


def test_bursts_that_start_ahead_of_the_host_change_no_answer(tiny, monkeypatch):
    def answers(ahead):
        model = dataclasses.replace(tiny, max_batch=2)
        model.engine.tuning = dataclasses.replace(model.engine.tuning, runs_ahead=ahead)
        (scheduler,) = model.engine.schedulers
        scheduler.config = dataclasses.replace(scheduler.config, burst=4)
        settings = {"temperature": 1.0, "repetition_penalty": 1.3, "seed": 1, "max_new_tokens": 50, "eos_token_id": []}
        whole = generate(model, ids(230), **settings)
        endings = {"eos_token_id": whole.tokens[21]}, {"stop": whole.text[30:36]}
        results = [generate(model, [ids(230), ids(9), ids(20)], **settings | ending) for ending in endings]
        pieces = stream(model, ids(5), **settings)
        heard = [piece.tokens for piece in itertools.islice(pieces, 9)]
        pieces.close()  # With a burst under way.
        return (
            [[result.tokens for result in batch] for batch in [[whole], *results]],
            heard,
            generate(model, ids(5), **settings).tokens,
        )

    def watched(*arguments, after=None):
        ahead.append(after is not None)
        return launch(*arguments, after=after)

    expected, ahead, launch = answers(False), [], Runner.launch
    monkeypatch.setattr(Runner, "launch", watched)
    assert answers(True) == expected
    assert sum(ahead) > len(ahead) / 2


def test_either_end_token_ends_the_reply(tmp_path, tiny):
    tokens = generate(tiny, "a b", **FREE).tokens
    folder = shutil.copytree(TINY, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, tokens[3]]}))
    result = generate(jaxllm.load(folder), "a b")
    assert (result.tokens, result.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")
    assert result.text == generate(tiny, "a b", eos_token_id=[], max_new_tokens=len(result.tokens) - 1).text
    assert generate(tiny, "a b", logit_bias={2: 100}, min_new_tokens=4).tokens[4:] == [2]


@pytest.mark.parametrize("prompt", ["Once", [{"role": "user", "content": "héllo"}]], ids=["text", "chat"])
def test_pieces_join_to_the_generation_with_and_without_a_stop_string(tiny, prompt):
    settings = {"eos_token_id": [], "max_new_tokens": 60, "temperature": 1.0, "seed": 3, "top_logprobs": 3}
    whole = generate(tiny, prompt, **settings)
    stop = whole.text[20:23]
    stopped = generate(tiny, prompt, **settings, stop=[stop, "never this"])
    assert (stopped.text, stopped.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    for result, extra in (whole, {}), (stopped, {"stop": stop}):
        pieces = list(stream(tiny, prompt, **settings, **extra))
        assert "".join(piece.text for piece in pieces) == result.text
        assert [token for piece in pieces for token in piece.tokens] == result.tokens
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [result.finish_reason]


def test_logprobs_come_before_any_setting(model):
    result = generate(model, ids(5), **FREE, temperature=2.0, seed=0, repetition_penalty=3.0, top_logprobs=4)
    table = np.asarray(jax.nn.log_softmax(jaxllm.forward(model.params, [ids(5) + result.tokens])))[0, 4:-1]
    np.testing.assert_allclose(result.logprobs, table[range(12), result.tokens], atol=1e-4)
    for best, row in zip(result.top_logprobs, table, strict=True):
        np.testing.assert_allclose(best, [(token, row[token]) for token in np.argsort(-row)[:4]], atol=1e-4)
    greedy = generate(model, ids(5), **FREE, top_logprobs=4)
    assert [
        dict(best)[token] for best, token in zip(greedy.top_logprobs, greedy.tokens, strict=True)
    ] == greedy.logprobs


def test_no_prompts_give_no_results(tiny):
    for nothing in [], (), np.zeros((0, 5), int):
        assert generate(tiny, nothing, temperature=[]) == list(stream(tiny, nothing)) == score(tiny, nothing) == []
    assert generate(tiny, [], num_beams=2) == score(tiny, [], context="a") == []
    assert score(tiny, [5, 6], context=[]) == score(tiny, [5, 6])


def test_the_stop_strings_are_read_once_for_all_prompts(tiny):
    class Stop(str):
        reads = 0

        def __hash__(self):
            Stop.reads += 1
            return super().__hash__()

    results = generate(tiny, ["a"] * 50, max_new_tokens=2, stop=[Stop(f"<{number}>") for number in range(1000)])
    assert len(results) == 50 and Stop.reads <= 2000


def test_seeds(tiny):
    copies = generate(tiny, "a", **FREE, temperature=1.0, seed=7, num_return_sequences=3)
    assert copies[0].seed == 7 and len({tuple(copy.tokens) for copy in copies}) == 3
    mixed = generate(tiny, ["b", "c", "a"], **FREE, temperature=[0, 1.0, 1.0], seed=[None, None, copies[2].seed])
    assert mixed[2].tokens == copies[2].tokens
    assert generate(tiny, "c", **FREE, temperature=1.0, seed=mixed[1].seed).tokens == mixed[1].tokens
    streamed = {
        p.index: p.generation for p in stream(tiny, "a", **FREE, temperature=1.0, seed=7, num_return_sequences=3)
    }
    assert [streamed[index] for index in range(3)] == copies


def test_a_new_seed_setting_or_length_compiles_nothing(model):
    model = dataclasses.replace(model)
    generate(model, ids(5), max_new_tokens=3)
    with no_compiling():
        generate(model, ids(20, 1), max_new_tokens=40, temperature=0.5, top_k=7, top_p=0.9, seed=2**63, logprobs=True)
        generate(model, ids(9, 2), max_new_tokens=9, logit_bias={5: 1, 6: 2}, frequency_penalty=1, eos_token_id=[4, 5])
        list(stream(model, "text", max_new_tokens=5, stop="x"))


def test_a_full_context_ends_with_length_and_a_longer_prompt_is_refused():
    model = jaxllm.load(TINY, max_context=20)
    result = generate(model, ids(15), eos_token_id=[])
    assert (result.tokens, result.finish_reason) == (greedy_by_whole_passes(model, ids(15), 5), "length")
    assert generate(model, ids(15), eos_token_id=[]) == result and generate(model, ids(20)).tokens == []
    with pytest.raises(ValueError, match=r"21 tokens.* 20"):
        generate(model, ids(21))


def test_the_cache_and_the_rows_grow_under_a_running_request(model):
    settings = {"eos_token_id": [], "max_new_tokens": 900, "temperature": 1.0, "seed": 1, "frequency_penalty": 0.3}
    model = dataclasses.replace(model)
    model.engine.tuning = dataclasses.replace(model.engine.tuning, first_pool_pages=16)
    pieces = stream(model, ids(3, 5), **settings | {"max_new_tokens": 100})
    head = [next(pieces) for _ in range(10)]
    long, _ = generate(model, [ids(3, 5), ids(400)], **settings)
    assert [piece.tokens[0] for piece in [*head, *pieces]] == long.tokens[:100]


@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_float16_survives_a_residual_of_1e5(backend):
    def enlarge(name, tensor):
        return tensor / np.abs(tensor).max() * 3e4 if name == "layers.0.down" else tensor

    exact, half = (altered(enlarge, dtype=dtype, backend=backend).packed for dtype in ("float32", "float16"))
    logits, states = jaxllm.forward(exact, [ids(9)], output_hidden_states=True)
    assert np.abs(states[1]).max() > 1e5
    np.testing.assert_allclose(jaxllm.forward(half, [ids(9)]), logits, atol=0.02)


def test_spare_rows_of_the_head_are_never_drawn(model):
    spare = dict.fromkeys(range(model.tokenizer.size, model.config.vocab), 100)
    assert spare and max(generate(model, "a", **FREE, logit_bias=spare).tokens) < model.tokenizer.size


def test_a_model_without_a_tokenizer_takes_ids():
    model = jaxllm.load(dataclasses.replace(open_checkpoint(TINY), tokenizer=None))
    assert generate(model, np.array([1, 2]), **FREE).text is None
    with pytest.raises(ValueError, match="no tokenizer"):
        generate(model, "a")


def test_closing_a_stream_frees_its_row(tiny):
    model = dataclasses.replace(tiny, max_batch=1)
    pieces = stream(model, "a", eos_token_id=[], max_new_tokens=900)
    next(pieces)
    (request,) = model.engine.requests.values()
    pieces.close()
    assert generate(model, "b", **FREE).tokens == generate(tiny, "b", **FREE).tokens
    assert len(request.tokens) < 40 and model.engine.idle


def test_a_long_prompt_stalls_a_stream_for_one_chunk_at_most(tiny):
    pieces = stream(tiny, "a", eos_token_id=[], max_new_tokens=200)
    next(pieces)
    with watching_steps() as steps:
        generate(tiny, ids(1000, 9), max_new_tokens=1)
    pieces.close()
    assert len(steps) >= 4 and all(step[0].draws and len(step[-1].tokens) <= 256 for step in steps)


def test_a_shared_prompt_is_prefilled_once(tiny):
    model, document = dataclasses.replace(tiny, max_batch=16), ids(500)
    with watching_steps() as steps:
        samples = generate(model, document, max_new_tokens=1, temperature=1.0, seed=0, num_return_sequences=16)
    assert computed_tokens(steps) == 500 + 15
    assert [one.tokens for one in samples[::5]] == [
        generate(dataclasses.replace(tiny), document, max_new_tokens=1, temperature=1.0, seed=one.seed).tokens
        for one in samples[::5]
    ]
    document, endings = ids(500, 1), [[3 + number, *ids(9, number)] for number in range(8)]
    with watching_steps() as steps:
        generate(model, [document + question for question in endings], max_new_tokens=1)
    assert computed_tokens(steps) == 500 + 8 * 10
    with watching_steps() as steps:
        options = score(model, endings, context=ids(500, 2))
    assert computed_tokens(steps) == 500 + 8 * 10 + 7
    expected = jaxllm.token_logprobs(model.params, [ids(500, 2) + ending for ending in endings])[:, 499:]
    np.testing.assert_allclose([option.logprobs for option in options], expected, atol=1e-4)


def test_the_scores_of_a_shared_prefix_are_computed_once(tiny):
    model, texts = dataclasses.replace(tiny), [ids(500) + [3 + number] * 10 for number in range(4)]
    generate(model, texts[0], max_new_tokens=1)  # Its keys are cached, but not its scores.
    with watching_steps() as steps:
        results = [*score(model, texts[:2]), score(model, texts[2]), score(model, texts[3])]
    assert computed_tokens(steps) == 510 + 3 * 11
    np.testing.assert_allclose([one.logprobs for one in results], jaxllm.token_logprobs(model.params, texts), atol=1e-4)


def test_a_document_outlasts_a_short_request(model):
    model = dataclasses.replace(model, max_batch=1)
    for prompt in ids(1000), ids(30, 1):
        generate(model, prompt, **FREE)
    assert generate(model, ids(1000), **FREE).cached_tokens == 999


def test_the_longest_cached_prefix_is_reused(model):
    model, shared = dataclasses.replace(model), ids(100, 3)
    generate(model, [[*shared[:10], 1], [*shared, 2, 2]], **FREE)
    results = generate(model, [[*shared, 1], [*shared[:70], 1], [0, 1]], **FREE)
    assert [result.cached_tokens for result in results] == [100, 70, 0]
    assert all(r.tokens == greedy_by_whole_passes(model, r.prompt_tokens, 12) for r in results)


def test_chat_prefills_only_the_new_turn(tiny):
    chat = Chat(tiny, system="Be brief. " * 20)
    first = chat.send("One", **FREE)
    *_, last = chat.stream("Two", **FREE)
    assert last.generation.cached_tokens >= len(first.prompt_tokens) - 1
    assert [message["content"] for message in chat.messages[1:]] == ["One", first.text, "Two", last.generation.text]
    assert generate(dataclasses.replace(tiny), chat.messages[:-1], **FREE).tokens == last.generation.tokens
    with pytest.raises(ValueError, match="top_p"):
        chat.send("Three", top_p=7)
    assert len(chat.messages) == 5


def test_two_chats_that_take_turns_both_keep_their_history(tiny):
    model = dataclasses.replace(tiny)
    chats = [Chat(model, system=text * 20) for text in ("Be brief. ", "Say more. ")]
    firsts = [chat.send("One", **FREE) for chat in chats]
    for chat, first in zip(chats, firsts, strict=True):
        assert chat.send("Two", **FREE).cached_tokens >= len(first.prompt_tokens) - 1


def test_arrays_ranges_and_keys_stand_for_lists_and_seeds(tiny):
    settings = FREE | {"temperature": 1.0}
    expected = generate(tiny, [5, 6, 7], **settings, seed=3)
    for prompt in range(5, 8), np.arange(5, 8), list(jax.numpy.arange(5, 8)):
        assert generate(tiny, prompt, **settings, seed=jax.random.key(3), stop=np.array(["never"])) == expected
    traced = jax.jit(lambda key: jaxllm.Sampling.create(2, seed=key).seed)(jax.random.key(3))
    np.testing.assert_array_equal(traced, jaxllm.Sampling.create(2, seed=3).seed)
    assert tiny.tokenizer.decode(np.int32(70)) == tiny.tokenizer.decode(iter([70])) == tiny.tokenizer.decode([70])


def test_score_follows_token_logprobs_across_chunks_contexts_and_cached_prefixes(model):
    tokens = ids(700, 4)
    expected = np.asarray(jaxllm.token_logprobs(model.params, [tokens]))[0]
    whole, short, single = score(model, [tokens, tokens[:9], tokens[:1]])
    tail = score(model, tokens[600:], context=tokens[:600])
    assert (whole.tokens, tail.tokens, single.tokens) == (tokens[1:], tokens[600:], [])
    for result, part in (whole, expected), (short, expected[:8]), (tail, expected[599:]):
        np.testing.assert_allclose(result.logprobs, part, atol=1e-4)
    assert all(score(model, greedy_by_whole_passes(model, ids(2), 12), context=ids(2)).is_greedy)


@pytest.mark.slow
def test_longrope_computes_the_keys_again_when_the_reply_passes_the_original_context():
    model = jaxllm.load(FIXTURES / "families" / "phi3", dtype="float32")
    prompt = [token % model.config.drawable for token in ids(model.config.rope.long_after - 4)]
    for _ in range(2):
        assert generate(model, prompt, **FREE).tokens == greedy_by_whole_passes(model, prompt, 12)
    beams = generate(model, prompt, **FREE, num_beams=2, logprobs=True)
    last = jaxllm.forward(model.params, [prompt + beams.tokens[:-1]])[0, -1]
    assert beams.logprobs[-1] == pytest.approx(float(jax.nn.log_softmax(last)[beams.tokens[-1]]), abs=1e-4)


@pytest.mark.parametrize("requests", [200, pytest.param(5000, marks=pytest.mark.slow)])
def test_mixed_requests_from_32_threads_get_their_own_answers(tiny, requests):
    def case(number):
        sampling = {"temperature": number % 3 / 2, "seed": number, "repetition_penalty": 1 + number % 2}
        return ids(40, number % 5)[: 1 + number], {"max_new_tokens": 1 + number % 23, **sampling}

    expected = [generate(tiny, prompt, **settings) for prompt, settings in map(case, range(40))]

    def client(seed):
        rng = random.Random(seed)
        number, kind = rng.randrange(40), rng.choice(["generate", "stream", "cancel", "bad"])
        prompt, settings = case(number)
        if kind == "bad":
            with pytest.raises(ValueError, match="-1"):
                generate(tiny, [*prompt, -1])
        elif kind == "cancel":
            assert next(stream(tiny, prompt, **settings)).tokens == expected[number].tokens[:1]
        else:
            result = (
                generate(tiny, prompt, **settings)
                if kind == "generate"
                else list(stream(tiny, prompt, **settings))[-1].generation
            )
            assert result == expected[number]

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(client, range(requests)))
        for rows, length in itertools.product([1, 4], [9, 140]):  # Which of these chunks the threads met is chance.
            generate(tiny, [ids(length, (rows, length, row)) for row in range(rows)], max_new_tokens=1)
        arrays = len(jax.live_arrays())
        with no_compiling():
            list(pool.map(client, range(100)))
    generate(tiny, "a", max_new_tokens=1)
    assert tiny.engine.idle and len(jax.live_arrays()) <= arrays + 20
