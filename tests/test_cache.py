"""The cache against a plain list of lists, and the faults that caches have shipped."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import TINY
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import jaxllm
from jaxllm import Config, KVCache, decode, forward, pack, pad, prefill, random_params
from jaxllm.cache.span import Span
from jaxllm.cache.store import STORED
from jaxllm.ops.attend import attend
from jaxllm.ops.choice import choose_backend
from jaxllm.weights.nodes import Heads

ROWS, TIME, HEADS, DIM = 3, 16, 2, 6
PARAMS = random_params(Config(8, 8, 8, 1, HEADS, HEADS, DIM, 64))


@functools.partial(jax.jit, static_argnums=3)
def write(cache, new, counts, backend):
    span, cache = cache.reserve(counts, TIME)
    flat = new.reshape(ROWS, TIME, -1)
    mixed, stores = attend([0 * flat, flat, -flat], Heads(None, None, None, DIM, 1.0), span, cache.layers[0], backend)
    return mixed, cache.replace(layers=(stores,))


@jax.jit
def read(cache):
    span = Span.create(cache.lengths, cache.lengths, 1).replace(table=cache.table)
    return [store.read(span).astype(jnp.float32).swapaxes(1, 2) for store in cache.layers[0]]


@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.parametrize(("layout", "backend"), [("tokens", "xla"), ("tiles", "xla"), ("tiles", "auto")])
def test_random_writes_trims_reorders_and_growth(dtype, layout, backend):
    tolerance = {"float32": 1e-6, "float16": 2e-3, "bfloat16": 2e-2, "int8": 3e-2}[dtype]
    chosen, rng = choose_backend(backend, PARAMS.config), np.random.default_rng(0)

    def per_row(most):
        return st.lists(st.integers(0, most), min_size=ROWS, max_size=ROWS)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.cache, self.rows = KVCache.create(PARAMS, ROWS, 30, dtype, layout).reorder(range(ROWS)), [[], [], []]

        @rule(counts=per_row(TIME))
        def write(self, counts):
            new = rng.standard_normal((ROWS, TIME, HEADS, DIM), np.float32)
            before = self.cache
            mixed, self.cache = write(before, new, np.array(counts, np.int32), chosen)
            self.check(before)
            for row, count in enumerate(counts):
                if len(self.rows[row]) + count > self.cache.capacity:
                    assert self.cache.overflowed[row]
                elif count:  # A query of zeros gets the mean of the values.
                    self.rows[row] = self.rows[row] + list(new[row, :count])
                    np.testing.assert_allclose(
                        np.asarray(mixed)[row, count - 1], -np.mean(self.rows[row], 0).ravel(), atol=tolerance
                    )

        @rule(lengths=per_row(40))
        def trim(self, lengths):
            trimmed = self.cache.trim(lengths)
            assert trimmed.layers is self.cache.layers
            self.cache, self.rows = trimmed, [row[:length] for row, length in zip(self.rows, lengths, strict=True)]

        @rule(parents=per_row(ROWS - 1))
        def reorder(self, parents):
            reordered = self.cache.reorder(parents)
            assert reordered.layers is self.cache.layers
            self.cache, self.rows = reordered, [self.rows[parent] for parent in parents]

        @precondition(lambda self: self.cache.capacity == 30)
        @rule(donate=st.booleans())
        def grow(self, donate):
            self.cache = self.cache.grow(70, donate=donate)

        @invariant()
        def holds_the_lists(self):
            self.check(self.cache)

        def check(self, cache):
            assert cache.lengths.tolist() == [len(row) for row in self.rows]
            for keys, values, row in zip(*map(np.asarray, read(cache)), self.rows, strict=True):
                expected = np.reshape(row, (-1, HEADS, DIM))
                np.testing.assert_allclose([keys[: len(row)], -values[: len(row)]], [expected] * 2, atol=tolerance)

    run_state_machine_as_test(Machine, settings=settings(max_examples=8, stateful_step_count=30))


@pytest.fixture(scope="module", params=["xla", "auto"])
def windowed(request):
    config = Config(40, 16, 24, 1, 4, 2, 6, 64, rope=jaxllm.Rope.plain(6), windows=(4,))
    return pack(random_params(config).replace(backend=choose_backend(request.param, config)))


def test_position_8_sees_5_to_8_whole_or_step_by_step(windowed):
    tokens = np.tile(np.arange(1, 10), (3, 1))
    tokens[1, 4], tokens[2, 5] = 30, 30
    whole = forward(windowed, tokens)
    np.testing.assert_allclose(whole[1, 8], whole[0, 8], atol=1e-6)
    assert np.abs(whole[2, 8] - whole[0, 8]).max() > 1e-2
    for prompt in 3, 4, 5, 9:
        logits, cache = prefill(windowed, tokens, [prompt] * 3, KVCache.create(windowed, 3, 12))
        for position in range(prompt, 9):
            logits, cache = decode(windowed, tokens[:, position], cache)
        np.testing.assert_allclose(logits, whole[:, 8], atol=1e-5)


def test_trimming_behind_a_window_is_a_fresh_run(windowed):
    _, cache = prefill(windowed, *pad([range(1, 11)]), KVCache.create(windowed, 1, 12))
    logits, _ = decode(windowed, [33], cache.trim([7]))
    np.testing.assert_allclose(logits, forward(windowed, [[*range(1, 8), 33]])[:, -1], atol=1e-5)


def test_a_row_that_does_not_fit_is_flagged_and_stays_as_it_was(windowed):
    tokens = np.tile(np.arange(1, 10), (3, 1))
    _, cache = prefill(windowed, tokens, [9, 2, 0], KVCache.create(windowed, 3, 12))
    logits, after = prefill(windowed, tokens, [4, 4, 0], cache)
    assert (after.lengths.tolist(), after.overflowed.tolist()) == ([9, 6, 0], [True, False, False])
    assert np.asarray(logits).any(axis=1).tolist() == [False, True, False]
    for old, new in zip(jax.tree.leaves(cache.layers), jax.tree.leaves(after.layers), strict=True):
        np.testing.assert_array_equal(old[::2], new[::2])


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_zero_keys_in_int8_are_exact_zeros(backend):
    cache, zeros = KVCache.create(PARAMS, ROWS, 30, "int8", "tiles"), np.zeros((ROWS, TIME, HEADS, DIM), np.float32)
    mixed, cache = write(cache, zeros, np.full(ROWS, TIME, np.int32), choose_backend(backend, PARAMS.config))
    assert not np.any(mixed) and not np.any(read(cache))


def test_int8_takes_under_55_percent_of_bfloat16():
    params = random_params(Config(8, 8, 8, 1, 2, 2, 64, 64))
    for layout in "tokens", "tiles":
        int8, bfloat16 = (KVCache.create(params, 2, 256, dtype, layout).nbytes for dtype in ("int8", "bfloat16"))
        assert int8 < 0.55 * bfloat16


def test_growth_holds_the_new_cache_and_at_most_one_old_layer(monkeypatch):
    cache = KVCache.create(random_params(Config(8, 8, 8, 6, 2, 2, 64, 64)), 2, 256)
    others, layer, peaks, padded = (
        sum(x.nbytes for x in jax.live_arrays()) - cache.nbytes,
        cache.nbytes / 6,
        [],
        jaxllm.cache.kv._padded,
    )

    def watched(*arguments):
        result = padded(*arguments)
        peaks.append(sum(x.nbytes for x in jax.live_arrays()) - others)
        return result

    monkeypatch.setattr(jaxllm.cache.kv, "_padded", watched)
    grown = cache.grow(512, donate=True)
    assert max(peaks) <= grown.nbytes + layer


def test_the_cache_describes_itself():
    cache = KVCache.create(jaxllm.load(TINY, backend="xla", kv_cache="int8").params, 2, 10)
    assert repr(cache) == "KVCache(2 layers, int8, layout='tokens', capacity=10, lengths=[0, 0], 1,610 bytes)"
