"""The cache against a plain list of lists, and the faults that caches have shipped."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import plain
import pytest
import small
from conftest import TINY
from flax import serialization
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from jax.sharding import AxisType

import jaxllm
from jaxllm import Config, KVCache, decode, forward, pack, pad, prefill, random_params
from jaxllm.cache.store import STORED
from jaxllm.config import PAGE
from jaxllm.ops.attend import attend
from jaxllm.ops.choice import choose_backend
from jaxllm.weights.nodes import Heads

ROWS, TIME, HEADS, DIM = 3, 70, 2, 6
CAPACITY, GROWN = 140, 200
PARAMS = random_params(Config(8, 8, 8, 1, HEADS, HEADS, DIM, 64))
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
close = functools.partial(np.testing.assert_allclose, atol=1e-4, equal_nan=False)


@functools.partial(jax.jit, static_argnums=3)
def write(cache, new, counts, backend):
    batch, cache = cache.reserve(PARAMS, jnp.zeros((ROWS, TIME), jnp.int32), counts)
    flat, mixer = new.reshape(ROWS * TIME, -1), PARAMS.config.layer_configs[0].mixer
    mixed, pages = attend([0 * flat, flat, -flat], Heads(), mixer, batch, cache.layers[0], "float32", backend)
    return mixed.reshape(ROWS, TIME, -1), cache.replace(layers=(pages,))


@jax.jit
def read(cache):
    """The first layer's keys and values, as [rows, positions, heads, dim]."""

    def decoded(store):
        data, affine = store.read(cache.page_table)
        return data.astype(jnp.float32) if affine is None else data * affine[0][..., None] + affine[1][..., None]

    return [decoded(store).swapaxes(1, 2) for store in cache.layers[0]]


@pytest.mark.parametrize("dtype", STORED)
@pytest.mark.parametrize(("layout", "backend"), [("tokens", "xla"), ("tiles", "xla"), ("tiles", "auto")])
def test_random_writes_trims_reorders_and_growth(dtype, layout, backend):
    tolerance = {"float32": 1e-6, "float16": 2e-3, "bfloat16": 2e-2, "int8": 3e-2}[dtype]
    chosen, rng = choose_backend(backend, PARAMS.config), np.random.default_rng(0)

    seen = set()

    def per_row(most):
        edges = [number for number in (1, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE) if number <= most]
        return st.lists(st.integers(0, most) | st.sampled_from(edges), min_size=ROWS, max_size=ROWS)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.cache = KVCache.create(PARAMS, ROWS, CAPACITY, dtype, layout).reorder(range(ROWS))
            self.rows = [[], [], []]

        @rule(counts=per_row(TIME))
        def write(self, counts):
            new = rng.standard_normal((ROWS, TIME, HEADS, DIM), np.float32)
            before = self.cache
            mixed, self.cache = write(before, new, np.array(counts, np.int32), chosen)
            self.check(before)
            for row, count in enumerate(counts):
                if len(self.rows[row]) + count > self.cache.capacity:
                    assert self.cache.overflowed[row]
                    seen.add("an overflow")
                elif count:  # A query of zeros gets the mean of the values.
                    column, offset = divmod(len(self.rows[row]), PAGE)
                    if offset and np.asarray(before.table)[row, column] != np.asarray(self.cache.table)[row, column]:
                        seen.add("a copy of a later page" if column else "a copy of a first page")
                    if offset and offset + count > PAGE:
                        seen.add("a write across pages")
                    self.rows[row] = self.rows[row] + list(new[row, :count])
                    np.testing.assert_allclose(
                        np.asarray(mixed)[row, count - 1], -np.mean(self.rows[row], 0).ravel(), atol=tolerance
                    )

        @rule(lengths=per_row(GROWN))
        def trim(self, lengths):
            trimmed = self.cache.trim(lengths)
            assert trimmed.layers is self.cache.layers
            self.cache, self.rows = trimmed, [row[:length] for row, length in zip(self.rows, lengths, strict=True)]

        @rule(parents=per_row(ROWS - 1))
        def reorder(self, parents):
            reordered = self.cache.reorder(parents)
            assert reordered.layers is self.cache.layers
            self.cache, self.rows = reordered, [self.rows[parent] for parent in parents]

        @precondition(lambda self: self.cache.capacity == CAPACITY)
        @rule(donate=st.booleans())
        def grow(self, donate):
            self.cache = self.cache.grow(GROWN, donate=donate)

        @invariant()
        def holds_the_lists(self):
            self.check(self.cache)

        def check(self, cache):
            assert cache.lengths.tolist() == [len(row) for row in self.rows]
            for keys, values, row in zip(*map(np.asarray, read(cache)), self.rows, strict=True):
                expected = np.reshape(row, (-1, HEADS, DIM))
                np.testing.assert_allclose([keys[: len(row)], -values[: len(row)]], [expected] * 2, atol=tolerance)

    machine = Machine()  # Chance may miss the hard cases, so one run is made to have them all.
    machine.write([60, 70, 3])
    for parents, counts in ([0, 0, 1], [10, 1, 1]), ([2, 2, 2], [70, 60, 1]):
        machine.reorder(parents)
        machine.write(counts)
        machine.holds_the_lists()
    assert seen == {"an overflow", "a copy of a first page", "a copy of a later page", "a write across pages"}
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


def test_a_row_that_does_not_fit_raises_or_if_traced_is_flagged_and_stays_as_it_was(windowed):
    tokens = np.tile(np.arange(1, 10), (3, 1))
    _, cache = prefill(windowed, tokens, [9, 2, 0], KVCache.create(windowed, 3, 12))
    with pytest.raises(ValueError, match="row 0 has 9 tokens, and 4 more do not fit the cache's capacity of 12"):
        prefill(windowed, tokens, [4, 4, 0], cache)
    logits, after = jax.jit(prefill)(windowed, tokens, np.array([4, 4, 0]), cache)
    assert (after.lengths.tolist(), after.overflowed.tolist()) == ([9, 6, 0], [True, False, False])
    assert np.isnan(logits[0]).all() and not logits[2].any()
    close(logits[1], forward(windowed, [[1, 2, 1, 2, 3, 4]])[0, -1])
    for old, new in zip(read(cache), read(after), strict=True):
        np.testing.assert_array_equal(old[::2], new[::2])

    _, full = prefill(windowed, tokens, [3, 0, 0], cache)
    with pytest.raises(ValueError, match="row 0 has 12 tokens, and 1 more"):
        decode(windowed, [1, 1, 1], full)


def test_traced_lengths_that_the_tokens_do_not_have_give_nan(windowed):
    tokens = np.tile(np.arange(1, 10), (3, 1))
    logits, cache = jax.jit(prefill)(windowed, tokens, np.array([10, 9, -1]), KVCache.create(windowed, 3, 12))
    assert np.isnan(logits).all(axis=1).tolist() == [True, False, True]
    assert cache.lengths.tolist() == [0, 9, 0]


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_zero_keys_in_int8_are_exact_zeros(backend):
    cache, zeros = KVCache.create(PARAMS, ROWS, 99, "int8", "tiles"), np.zeros((ROWS, TIME, HEADS, DIM), np.float32)
    mixed, cache = write(cache, zeros, np.full(ROWS, TIME, np.int32), choose_backend(backend, PARAMS.config))
    assert not np.any(mixed) and not np.any(read(cache))


def test_int8_takes_under_55_percent_of_bfloat16():
    params = random_params(Config(8, 8, 8, 1, 2, 2, 64, 64))
    for layout in "tokens", "tiles":
        int8, bfloat16 = (KVCache.create(params, 2, 256, dtype, layout).nbytes for dtype in ("int8", "bfloat16"))
        assert int8 < 0.55 * bfloat16


def test_growth_holds_the_new_cache_and_at_most_one_old_layer(monkeypatch):
    cache = KVCache.create(random_params(Config(8, 8, 8, 6, 2, 2, 64, 64)), 2, 256)
    others = sum(x.nbytes for x in jax.live_arrays()) - cache.nbytes
    layer, peaks, take_pages = cache.nbytes / 6, [], jaxllm.cache.kv._take_pages

    def watched(*arguments, **options):
        result = take_pages(*arguments, **options)
        peaks.append(sum(x.nbytes for x in jax.live_arrays()) - others)
        return result

    monkeypatch.setattr(jaxllm.cache.kv, "_take_pages", watched)
    grown = cache.grow(512, donate=True)
    assert max(peaks) <= grown.nbytes + layer


def test_the_cache_describes_itself():
    params = jaxllm.load(TINY, backend="xla", kv_cache="int8").params
    config, cache = params.config, KVCache.create(params, 2, 10)
    # A page for each row and a spare one. A vector has a scale and a zero point, and a row a length and two flags.
    size = config.layers * 2 * 3 * PAGE * config.kv_heads * (config.head_dim + 4) + 2 * 6
    assert repr(cache) == f"KVCache(2 layers, int8, layout='tokens', capacity=10, lengths=[0, 0], {size:,} bytes)"
    traced = []
    jax.eval_shape(lambda cache: traced.append(repr(cache)), cache)
    assert traced == [repr(cache).replace("[0, 0]", "traced")]


SMALL = Config(40, 16, 24, 1, 4, 2, 6, 256, rope=jaxllm.Rope.plain(6))
PROMPTS = [np.random.default_rng(length).integers(40, size=length).tolist() for length in (62, 5, 64, 70)]


def exact(sequences, config=SMALL):
    """The logits after each sequence, for the weights of `small.load`."""
    return np.stack([plain.logits(config, small.checkpoint(config).read, tokens)[-1] for tokens in sequences])


@pytest.mark.parametrize("backend", ["xla", "auto"])
def test_reorder_trim_and_grow_inside_jit_and_scan(backend):
    params = small.load(SMALL, backend=backend).packed
    parents = np.array([[2, 0, 0, 3], [1, 1, 2, 0], [0, 1, 1, 3], [3, 3, 0, 1]])
    dropped = np.array([[0, 0, 0, 9], [0, 0, 0, 0], [0, 2, 0, 0], [0, 3, 0, 0]])
    tokens = np.arange(16).reshape(4, 4)

    @jax.jit
    def search(params, prompts, lengths):
        def step(cache, inputs):
            parents, dropped, token = inputs
            cache = cache.reorder(parents)
            logits, cache = decode(params, token, cache.trim(cache.lengths - dropped))
            return cache, logits

        _, cache = prefill(params, prompts, lengths, KVCache.create(params, 4, 70))
        cache = cache.reorder(range(4)).grow(130, donate=True)
        return jax.lax.scan(step, cache, (parents, dropped, tokens))

    (cache, steps), rows = search(params, *pad(PROMPTS)), PROMPTS
    for logits, *step in zip(steps, parents, dropped, tokens, strict=True):
        rows = [[*rows[row][: len(rows[row]) - drop], token] for row, drop, token in zip(*step, strict=True)]
        close(logits, exact(rows))
    assert cache.lengths.tolist() == [len(row) for row in rows]


@pytest.mark.parametrize("backend", [slow("xla"), "auto"])
def test_growth_adds_empty_rows(backend):
    params = small.load(SMALL, backend=backend).packed
    _, cache = prefill(params, *pad(PROMPTS[2:]), KVCache.create(params, 2, 70))
    logits, cache = decode(params, [7, 8, 9], cache.reorder([1, 1]).grow(71, batch=3))
    close(logits, exact([[*PROMPTS[3], 7], [*PROMPTS[3], 8], [9]]))


@pytest.mark.parametrize("traced", [slow(False), True], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["automatic", "explicit"])
def test_rows_on_a_data_axis_are_reordered_trimmed_and_grown(kind, traced):
    mesh = small.mesh(2, 2, kind=kind)
    params, parents = small.load(SMALL, mesh=mesh).params, [3, 2, 0, 0]

    def program(params, parents):
        _, cache = prefill(params, *pad(PROMPTS), KVCache.create(params, 4, 70))
        cache = cache.reorder(parents).trim([70, 60, 62, 61]).grow(130, batch=6, donate=True)
        logits, cache = decode(params, np.arange(6), cache)
        uneven = cache.grow(130, batch=7)  # Rows that the axis does not divide are on every shard.
        return logits, cache, decode(params, np.arange(7), uneven.reorder([6, 0, 1, 2, 3, 4, 0]))[0]

    with jax.set_mesh(mesh) if kind == AxisType.Explicit and traced else contextlib.nullcontext():
        logits, cache, later = (jax.jit(program) if traced else program)(params, np.array(parents))
    rows = [PROMPTS[3], PROMPTS[2][:60], PROMPTS[0], PROMPTS[0][:61], [], []]
    rows = [[*row, token] for token, row in enumerate(rows)]
    close(logits, exact(rows))
    close(later, exact([[*row, token] for token, row in enumerate([[], *rows[:5], rows[0]])]))
    for array in jax.tree.leaves(cache.layers):
        assert array.addressable_shards[0].data.size == array.size // 4


LONG_ROPE = jaxllm.Rope((1.0, 0.1, 0.01), long_frequencies=(0.5, 0.02, 0.001), long_after=8)


@pytest.mark.parametrize("backend", [slow("xla"), "auto"])
def test_crossing_longropes_length_either_way_raises_or_if_traced_gives_nan(backend):
    config = dataclasses.replace(SMALL, rope=LONG_ROPE)
    params, tokens = small.load(config, backend=backend).packed, PROMPTS[0]
    logits, cache = prefill(params, *pad([tokens[:8], tokens[:9], tokens[:3]]), KVCache.create(params, 3, 16))
    close(logits, exact([tokens[:8], tokens[:9], tokens[:3]], config))

    for lengths, stale in ([8, 9, 3], 0), ([7, 7, 3], 1):
        trimmed = cache.trim(lengths)
        with pytest.raises(ValueError, match=f"RoPE changes past 8 tokens, so the keys in row {stale} are stale"):
            decode(params, [5, 5, 5], trimmed)
        logits, after = jax.jit(decode)(params, np.full(3, 5), trimmed)
        expected = exact([[*tokens[:length], 5] for length in lengths], config)
        expected[stale] = np.nan
        close(logits, expected, equal_nan=True)
        assert after.lengths[stale] == lengths[stale]

    more = pad([tokens[:9], tokens[4:9], tokens[3:9]])
    with pytest.raises(ValueError, match="row 2 are stale"):
        prefill(params, *more, cache.trim([0, 4, 3]))
    logits, _ = prefill(params, *more, cache.trim([0, 4, 3]).reorder([0, 1, 1]).trim([0, 4, 3]))
    close(logits, exact([tokens[:9]] * 3, config))


def test_learned_positions_end_even_in_a_grown_cache():
    params = small.load(dataclasses.replace(SMALL, rope=None, positions="learned", context=5)).params
    _, cache = prefill(params, [PROMPTS[1]], None, KVCache.create(params, 1, 99))
    with pytest.raises(ValueError, match="6 tokens are more than the 5 positions"):
        decode(params, [1], cache.grow(99))


@pytest.mark.slow
@pytest.mark.parametrize("backend", [slow("xla"), "auto"])
def test_params_a_cache_and_settings_work_after_a_trip_through_flaxs_bytes(backend):
    def restored(value, blank):
        return serialization.from_bytes(blank, serialization.to_bytes(value))

    model, other = (small.load(SMALL, seed, backend) for seed in (0, 1))
    _, cache = prefill(model.packed, *pad(PROMPTS), KVCache.create(model.packed, 4, 80))
    cache = restored(cache.reorder([3, 0, 0, 1]), KVCache.create(model.packed, 4, 80))
    expected = exact([[*PROMPTS[row], token] for token, row in enumerate([3, 0, 0, 1])])
    for params in restored(model.params, other.params), restored(model.packed, other.packed):
        close(decode(params, np.arange(4), cache)[0], expected)
        close(forward(other.replace(params=params).packed, PROMPTS[1:2])[:, -1], exact(PROMPTS[1:2]))
    changed = cache.trim([70, 62, 62, 5]).reorder(range(4)).grow(130, donate=True)
    close(decode(params, np.arange(4), changed)[0], expected)

    sampling = jaxllm.Sampling.create(4, temperature=1, top_k=9, seed=2**40, logit_bias={3: 2.0}, eos_token_id=1)
    rollouts = [
        jaxllm.generate_tokens(params, *pad(PROMPTS), one, 5)
        for one in (sampling, restored(sampling, jaxllm.Sampling.create(4)))
    ]
    jax.tree.map(np.testing.assert_array_equal, *rollouts)

    with pytest.raises(ValueError, match="do not fit this model with 4 rows of 200 tokens"):
        decode(params, np.arange(4), restored(cache, KVCache.create(params, 4, 200)))


def test_quantised_weights_and_an_int8_cache_survive_flaxs_bytes():
    model = small.load(dataclasses.replace(small.DENSE, layers=1), backend="auto", quantize="int4", kv_cache="int8")
    _, cache = prefill(model.packed, [PROMPTS[1]], None, KVCache.create(model.packed, 1, 8))
    state = {"plain": model.params, "packed": model.packed, "cache": cache}
    back = serialization.from_bytes(jax.tree.map(np.zeros_like, state), serialization.to_bytes(state))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), back, state)
    np.testing.assert_array_equal(decode(back["packed"], [1], back["cache"])[0], decode(model.packed, [1], cache)[0])


@pytest.mark.parametrize("edit", [{"layers": 2}, {"kv_heads": 1}, {"head_dim": 8}], ids=str)
def test_another_models_cache_is_refused(edit):
    cache = KVCache.create(random_params(dataclasses.replace(SMALL, **edit)), 1, 8)
    with pytest.raises(ValueError, match="do not fit this model"):
        decode(small.load(SMALL).params, [1], cache)
