"""Every back end draws what the reference draws."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.backend import Backend, Choice
from jaxllm.ops.sample import pallas_draw, sample, self_check
from jaxllm.sampling import SamplerState, Sampling, reference

PROMPT = 24

SETTINGS = [
    {},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    {"temperature": 1.0},
    {"top_p": 0.9},
    {"top_k": 1},
    {"top_k": 2**20},
    {"temperature": 1.5, "top_p": 0.2},
    {"temperature": 3.0, "top_k": 5},
    {"temperature": 4.0, "top_k": 1500, "top_p": 0.6},
    {"temperature": 2.0, "min_p": 0.3},
    {"temperature": 1.2, "top_k": 200, "top_p": 0.7, "min_p": 0.02},
    {"temperature": 1e-30, "top_p": 0.9},
    {"temperature": 5.0, "top_p": 1e-30},
]


def colliding(rng, vocab):
    """The best tokens all fall to one thread of a kernel that strides over the row, and some are equal."""
    x = rng.standard_normal(vocab)
    x[5::128] = 6 + np.round(rng.random(len(x[5::128])) * 8) / 4
    return x


SHAPES = [
    lambda rng, vocab: 3 * rng.standard_normal(vocab),
    lambda rng, vocab: np.round(2 * rng.standard_normal(vocab)),  # Ties at every cut.
    lambda rng, vocab: np.where(rng.permutation(vocab) < 6, rng.standard_normal(vocab), -np.inf),  # Fewer than k.
    colliding,
    lambda rng, vocab: np.full(vocab, -7.0),
    lambda rng, vocab: np.sort(rng.standard_normal(vocab)) * 4 - 100,  # The best lie in the ragged last tile.
    lambda rng, vocab: np.where(rng.random(vocab) < 0.3, -6e4, -1.5 * np.log1p(rng.permutation(vocab))),  # Zipf.
]


def problem(seed, batch, vocab, dtype, masked):
    """Rows that go through the settings and the shapes of logits, with penalties, biases and bars on the likely ids."""
    rng = np.random.default_rng(seed)
    cases = seed * batch + np.arange(batch)
    logits = np.stack([SHAPES[case % len(SHAPES)](rng, vocab) for case in cases]).astype(dtype)
    likely = np.argsort(-logits.astype(np.float32), axis=1)[:, :12]
    rows = []
    for case, ids in zip(cases, likely, strict=True):
        extras = {
            "repetition_penalty": rng.choice([0.7, 1.3, 2]),
            "presence_penalty": rng.uniform(-1, 2),
            "frequency_penalty": rng.uniform(-0.5, 1),
            "penalize_prompt": True,
            "logit_bias": {ids[1]: -np.inf, rng.integers(vocab): 4.0},
            "min_new_tokens": rng.integers(2 * PROMPT),
        }
        extras = {name: value for name, value in extras.items() if rng.random() < 0.4}
        settings = SETTINGS[case % len(SETTINGS)] | extras
        rows.append(Sampling.create(1, **settings, eos_token_id=ids[[0, 2]], seed=rng.integers(2**64, dtype=np.uint64)))
    sampling = Sampling.stack(rows)
    tokens = np.stack([rng.choice(ids, PROMPT) for ids in likely]).astype(np.int32)
    lengths = rng.integers(4, PROMPT, batch, np.int32)
    state = jax.jit(SamplerState.create, static_argnums=3)(sampling, tokens, lengths, vocab, lengths // 2)
    done = cases % 11 == 10
    logits[done] = np.nan
    words = rng.integers(2**32, size=(2, batch, -(-vocab // 32)), dtype=np.uint32)
    return logits, sampling, state.replace(done=done), words[0] | words[1] if masked else None


def through_the_op(name):
    def draw(logits, sampling, state, allowed, limit):
        return sample(logits, sampling, state, allowed=allowed, limit=limit, backend=Backend(sample=Choice(name)))[:2]

    return draw


def interpreted_gpu():
    if jax.__version_info__ < (0, 11, 2):
        pytest.skip("the GPU interpreter needs jax 0.11.2")
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from kernels_pallas.gpu.sample import draw

    # From jax 0.12 a race raises.
    return partial(pallas_draw, partial(draw, interpret=plgpu.InterpretGPUParams(detect_races=True)), None)


def interpreted_tpu():
    from jax.experimental.pallas import tpu as pltpu

    from kernels_pallas.tpu.sample import draw

    return partial(pallas_draw, partial(draw, interpret=pltpu.InterpretParams()), None)


def on_hardware():
    if jax.default_backend() == "cpu" or (jax.default_backend() == "gpu" and jax.__version_info__ < (0, 11, 2)):
        pytest.skip("needs a TPU, or a GPU and jax 0.11.2")
    return through_the_op("pallas")


BACKENDS = {
    "reference": lambda: reference.draw,
    "numba": partial(through_the_op, "numba"),
    "pallas-gpu-interpreted": interpreted_gpu,
    "pallas-tpu-interpreted": interpreted_tpu,
    "pallas-hardware": on_hardware,
}


@cache
def compiled(backend):
    return jax.jit(BACKENDS[backend](), static_argnums=4)


def run(backend, *arguments):
    device = jax.devices(None if backend == "pallas-hardware" else "cpu")[0]
    with jax.default_device(device):
        return jax.device_get(compiled(backend)(*jax.device_get(arguments)))


def nudged(sampling, factor):
    """At a near-tie, the draw turns with the last digits of a setting."""
    return sampling.replace(
        temperature=sampling.temperature * factor,
        top_p=np.where(sampling.top_p < 1, sampling.top_p * factor, 1),
        min_p=sampling.min_p * factor,
    )


slow = partial(pytest.param, marks=pytest.mark.slow)
each_backend = pytest.mark.parametrize("backend", list(BACKENDS)[1:])


@each_backend
@pytest.mark.parametrize(
    ("seeds", "batch", "vocab", "limit", "dtype", "masked"),
    [
        ([4], 13, 1201, 1190, "float32", False),  # Some of these rows overflow the GPU's shortlists.
        slow(range(7), 13, 1201, 1190, "float32", False),  # Each setting with each shape.
        slow([1], 13, 8, 8, "float16", True),
        slow([1], 13, 5003, 5003, "bfloat16", True),
        slow([1], 2, 50_257, 50_000, "float32", False),
        slow([1], 1, 262_144, 262_144, "bfloat16", False),
    ],
)
def test_backend_draws_what_the_reference_draws(backend, seeds, batch, vocab, limit, dtype, masked):
    if "interpreted" not in backend:  # Compiled code has time for every case at every size.
        seeds, batch = (range(3), 35) if batch > 1 else (range(13), 1)
    for seed in seeds:
        logits, sampling, state, allowed = problem(seed, batch, vocab, jnp.dtype(dtype), masked)
        token, logprob = run(backend, logits, sampling, state, allowed, limit)
        close = [run("reference", logits, nudged(sampling, f), state, allowed, limit)[0] for f in (1, 0.9999, 1.0001)]
        scores = reference.adjust(jnp.asarray(logits, jnp.float32), sampling, state, allowed, limit)
        all_barred = np.all(np.isneginf(scores), axis=1) & ~state.done
        agrees = np.where(all_barred, (token >= 0) & (token < limit), np.any(token == np.stack(close), axis=0))
        assert agrees.all(), f"seed {seed}, rows {np.flatnonzero(~agrees)}: {token} against {close[0]}"
        raw = logits.astype(np.float64)
        expected = raw[np.arange(batch), token] - np.log(np.exp(raw).sum(axis=1))
        np.testing.assert_allclose(logprob, np.where(state.done, 0, expected), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_broken_rows_give_valid_ids_and_nan_logits_are_reported(backend):
    logits, sampling, state, _ = problem(0, 13, 1201, np.float32, False)
    logits[:4, 1200] = np.nan  # Past the limit, too.
    logits[4:6] = np.nan
    logits[6:8, :1190] = -np.inf
    logits[6:8, 1190:] = 0
    logits[8, 7] = np.inf
    token, logprob = run(backend, logits, sampling, state, None, 1190)
    assert np.all((token >= 0) & (token < 1190))
    assert np.isnan(logprob[:6]).all()
    assert not np.isnan(logprob[9:]).any()


def test_self_check_raises_on_a_backend_that_differs(monkeypatch):
    def always_greedy(logits, sampling, state, allowed, limit):
        return reference.draw(logits, sampling.replace(top_k=jnp.ones(8, jnp.int32)), state, allowed, limit)

    self_check("xla", 300)
    monkeypatch.setattr("jaxllm.ops.sample._implementation", lambda name, mesh: always_greedy)
    with pytest.raises(RuntimeError, match="but the reference drew"):
        self_check("numba", 300)
