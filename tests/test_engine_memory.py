"""The cache's memory follows the tokens that are held, within its budget."""

import dataclasses
import mmap
import os
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import small
from conftest import computed_tokens, watching_steps
from test_engine import ids

import jaxllm
from jaxllm import generate, host, score
from jaxllm.engine.engine import KEPT_FREE_PAGES

CONFIG = dataclasses.replace(small.DENSE, vocab=300, context=8192)
WINDOWED = dataclasses.replace(CONFIG, windows=(None, 100))
PAGE_BYTES = 2 * 2 * 4 * 32 * 64 * 4  # Layers, keys and values, heads, their size, tokens, float32.
SETTINGS = {"eos_token_id": [], "logprobs": True, "temperature": 1.0, "seed": 0, "repetition_penalty": 1.2}
on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu" or sys.platform != "linux", reason="it reads /proc")


def resident_bytes(model):
    total = 0
    with Path("/proc/self/pagemap").open("rb") as pagemap:
        for array in jax.tree.leaves(model.engine.runner.pool.layers):
            first, count = array.unsafe_buffer_pointer() // mmap.PAGESIZE, array.nbytes // mmap.PAGESIZE
            entries = np.frombuffer(os.pread(pagemap.fileno(), 8 * count, 8 * first), np.uint64)
            total += int(np.count_nonzero(entries >> np.uint64(63))) * mmap.PAGESIZE
    return total


@on_a_cpu
def test_memory_follows_the_tokens_and_is_given_back():
    model = small.load(CONFIG, backend="auto")
    chats = [jaxllm.Chat(model) for _ in range(9)]
    generate(model, [ids(4000), *(ids(10, seed) for seed in range(1, 16))], max_new_tokens=4)
    assert chats and (63 + 15) * PAGE_BYTES * 0.8 < resident_bytes(model) <= (63 + 15 + 1) * PAGE_BYTES

    model = dataclasses.replace(model, cache_options=dataclasses.replace(model.cache_options, max_idle_bytes=0))
    generate(model, ids(6000), max_new_tokens=4)
    assert resident_bytes(model) <= (KEPT_FREE_PAGES + 1) * PAGE_BYTES  # Of 94.


@on_a_cpu
def test_a_windowed_layer_takes_memory_for_its_window():
    model = small.load(dataclasses.replace(CONFIG, windows=(100, 100)), backend="auto")
    result = generate(model, ids(6000), max_new_tokens=200, eos_token_id=[])
    assert resident_bytes(model) <= 16 * PAGE_BYTES  # Of 97.
    assert generate(model, ids(6000) + result.tokens, max_new_tokens=1).cached_tokens == 6199


@pytest.mark.parametrize(
    ("config", "backend"),
    [
        (CONFIG, "auto"),
        pytest.param(WINDOWED, "auto", marks=pytest.mark.slow),
        pytest.param(WINDOWED, "xla", marks=pytest.mark.exhaustive),
    ],
)
def test_a_tight_budget_changes_no_token(config, backend):
    roomy, tight = (small.load(config, backend=backend, max_cache_bytes=size) for size in (None, 9 * PAGE_BYTES))
    prompts = [ids(300), ids(9), ids(300)[:200] + ids(50, 1), ids(130, 2), ids(2, 3), ids(300)]

    def results(model):
        yield [one.tokens for one in generate(model, prompts, max_new_tokens=150, **SETTINGS)]
        yield [one.tokens for one in generate(model, prompts[:2], max_new_tokens=90, draft="ngram", **SETTINGS)]
        yield [one.tokens for one in generate(model, ids(300), max_new_tokens=9, num_beams=7, num_return_sequences=7)]
        yield [np.round(sum(one.logprobs), 1) for one in score(model, prompts)]

    with watching_steps() as roomy_steps:
        expected = list(results(roomy))
    with watching_steps() as tight_steps:
        assert list(results(tight)) == expected
    assert len(tight_steps) > len(roomy_steps) and computed_tokens(tight_steps) > computed_tokens(roomy_steps)
    if backend == "xla":
        assert sum(array.nbytes for array in jax.tree.leaves(tight.engine.runner.pool.layers)) <= 9 * PAGE_BYTES


def test_what_fits_runs_and_what_cannot_is_refused_before_anything_does():
    model = small.load(CONFIG, backend="auto", max_cache_bytes=float(17 * PAGE_BYTES))  # One page is spare.
    result = generate(model, ids(10), eos_token_id=[], max_new_tokens=5000)
    assert (len(result.tokens), result.finish_reason) == (1025 - 10, "length")
    assert len(generate(model, ids(1024), eos_token_id=[]).tokens) == 1
    for call in generate, score:
        with pytest.raises(ValueError, match=r"1,025 tokens.* hold 1,024"):
            call(model, ids(1025))


@pytest.mark.slow
def test_256_beams_share_their_prompt():
    model = small.load(CONFIG, backend="auto", max_cache_bytes=(66 + 2 * 256) * PAGE_BYTES)
    with watching_steps() as steps:
        assert len(generate(model, ids(4100), num_beams=256, max_new_tokens=3, eos_token_id=[]).tokens) == 3
    assert computed_tokens(steps) == 4100 + 2 * 256


@pytest.mark.parametrize(("kv_heads", "shape", "tokens"), [(4, (1, 4), 39), (1, (1, 4), 39), (4, (2, 2), 19)])
def test_the_budget_counts_every_copy_on_a_mesh(kv_heads, shape, tokens):
    config = dataclasses.replace(CONFIG, kv_heads=kv_heads)
    model = small.load(config, mesh=small.mesh(*shape), max_cache_bytes=40 * PAGE_BYTES)
    assert model.engine.max_computed == 64 * tokens
    arrays = jax.tree.leaves(model.engine.runner.pool.layers)
    assert sum(shard.data.nbytes for array in arrays for shard in array.addressable_shards) <= 40 * PAGE_BYTES


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/container",
            {
                "pod/memory.max": "1000000000",
                "pod/memory.current": "900000000",
                "pod/memory.stat": "anon 600000000\nactive_file 100000000\ninactive_file 200000000",
                "pod/container/memory.max": "max",
                "pod/container/cpu.max": "50000 100000",
                "pod/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",  # A container sees its own group as the root.
            {
                "memory/memory.limit_in_bytes": "1000000000",
                "memory/memory.usage_in_bytes": "900000000",
                "memory/memory.stat": "total_active_file 0\ntotal_inactive_file 300000000",
                "cpu/cpu.cfs_quota_us": "100000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["version 2", "version 1"],
)
def test_a_containers_limits_are_respected(tmp_path, monkeypatch, membership, files):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "membership")
    assert (host.host_memory(), host.free_memory(), host.cores()) == (10**9, 4 * 10**8, 1)
    if jax.default_backend() == "cpu":
        memory = small.load(CONFIG).engine.memory
        assert memory.budget <= 4 * 10**8 and memory.idle_budget == 10**8
        with pytest.raises(ValueError, match=r"there are 1\.0 GB"):
            jaxllm.load(dataclasses.replace(small.checkpoint(), config=dataclasses.replace(CONFIG, vocab=10**7)))
