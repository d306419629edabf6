"""The `sample` op: logits, settings and state in; a token and the new state out."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float32, Int32

from jaxllm.backend import Backend, Implementation
from jaxllm.sampling import SamplerState, Sampling, reference
from jaxllm.sampling.reference import Allowed, Drawn, Logits
from kernels_pallas.rows import Rows


def sample(
    logits: Logits,
    sampling: Sampling,
    state: SamplerState,
    *,
    allowed: Allowed | None = None,
    limit: int | None = None,
    backend: Backend = Backend(),  # noqa: B008 (it is frozen)
) -> tuple[Int32[Array, "batch"], Float32[Array, "batch"], SamplerState]:
    """Each row's next token, its log-probability before any setting, and the state after it.

    `allowed` is a grammar's bit mask, and ids from `limit` up are never drawn.
    """
    _check_shapes(logits, sampling, state, allowed, limit)
    limit = min(limit or logits.shape[1], logits.shape[1])
    draw = _implementation(backend.sample.name, backend.mesh)
    token, logprob = draw(jnp.asarray(logits), sampling, state, allowed, limit)
    if sampling.eos_ids is None:
        logprob = _refuse_minimum(sampling.min_new_tokens, logprob)
    return token, logprob, state.advance(token, sampling)


def _refuse_minimum(min_new_tokens: Int32[Array, "batch"], logprob: Float32[Array, "batch"]) -> Float32[Array, "batch"]:
    """Without end tokens it would have no effect. A traced one cannot raise, so it shows as NaN."""
    if isinstance(min_new_tokens, Tracer):
        return jnp.where(min_new_tokens > 0, jnp.nan, logprob)
    if np.any(np.asarray(min_new_tokens)):
        raise ValueError("min_new_tokens needs end tokens; give Sampling.create eos_token_id=params.config.eos_ids")
    return logprob


def self_check(name: Implementation, vocab: int) -> None:
    """Compiles a back end for this vocabulary, and raises unless it draws what the reference draws."""
    sampling = Sampling.create(
        8,
        temperature=[0, 0, 1, 0.7, 1.3, 0.9, 2, 1],
        top_k=[0, 0, 0, 50, 0, 1000, 5, 0],
        top_p=[1, 1, 1, 0.9, 0.5, 0.8, 1, 1],
        min_p=[0, 0, 0, 0, 0, 0, 0.1, 0],
        repetition_penalty=[1, 2, 1, 1.2, 1, 1, 1, 1],
        presence_penalty=[0, 1, 0, 0.3, 0, 0, 0, 0],
        frequency_penalty=[0, 1, 0, 0.2, 0, 0, 2, 0],
        logit_bias=[None, {0: 50, 1: 20}, *[None] * 6],
        min_new_tokens=1,
        eos_token_id=0,
        seed=2**40 + 1,
    )
    logits = 3 * np.random.default_rng(0).standard_normal((8, vocab), np.float32)
    prompt = logits.argmax(axis=1, keepdims=True).astype(np.int32)

    @jax.jit
    def both(logits: Logits, sampling: Sampling, prompt: Array) -> list[Drawn]:
        state = SamplerState.create(sampling, prompt, jnp.ones(8, jnp.int32), vocab).replace(done=jnp.arange(8) == 7)
        return [draw(logits, sampling, state, None, vocab) for draw in (_implementation(name, None), reference.draw)]

    (token, logprob), (expected, expected_logprob) = jax.device_get(both(logits, sampling, prompt))
    if not (np.array_equal(token, expected) and np.allclose(logprob, expected_logprob, atol=1e-3)):
        raise RuntimeError(
            f"the {name} sampler drew {token.tolist()} with log-probabilities {logprob.tolist()}, "
            f"but the reference drew {expected.tolist()} with {expected_logprob.tolist()}"
        )


def _implementation(name: Implementation, mesh: Mesh | None) -> Callable[..., Drawn]:
    if name == "numba":
        from jaxllm.ops.cpu.sample import draw

        return draw
    return partial(pallas_draw, _pallas_kernel(mesh), mesh) if name == "pallas" else reference.draw


def _pallas_kernel(mesh: Mesh | None) -> Callable[..., Drawn]:
    platform = jax.default_backend() if mesh is None else mesh.devices.flat[0].platform
    if platform == "tpu":
        from kernels_pallas.tpu.sample import draw
    elif platform == "gpu" and jax.__version_info__ >= (0, 11, 2):
        from kernels_pallas.gpu.sample import draw
    else:
        raise ValueError(
            f"the Pallas sampler needs a TPU, or a GPU and jax 0.11.2 or later, but this is jax {jax.__version__} "
            f'on {platform}; use backend="auto"'
        )
    return draw


def pallas_draw(
    kernel: Callable[..., Drawn],
    mesh: Mesh | None,
    logits: Logits,
    sampling: Sampling,
    state: SamplerState,
    allowed: Allowed | None,
    limit: int,
) -> Drawn:
    """`reference.draw` by one of the Pallas kernels."""
    batch, vocab = logits.shape
    bias, biased = state.bias, state.biased
    if allowed is not None:  # To a kernel, a grammar is a bias of minus infinity.
        bias = jnp.where(reference.unpack(allowed, vocab), jnp.where(biased[:, None], bias, 0), -jnp.inf)
        biased = jnp.ones(batch, bool)
    rows = Rows(
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        repetition=sampling.repetition_penalty,
        presence=sampling.presence_penalty,
        frequency=sampling.frequency_penalty,
        top_k=jnp.where(sampling.top_k < limit, jnp.maximum(sampling.top_k, 0), 0),
        seed_low=sampling.seed[:, 0],
        seed_high=sampling.seed[:, 1],
        step=state.steps,
        biased=biased,
        ends_barred=state.steps < sampling.min_new_tokens,
        live=~state.done,
    )
    kernel = partial(kernel, limit=limit)
    if mesh is not None:
        by_row = PartitionSpec("data" if "data" in mesh.auto_axes and batch % mesh.shape["data"] == 0 else None)
        kernel = jax.shard_map(kernel, mesh=mesh, in_specs=by_row, out_specs=by_row, check_vma=False)
    with jax.enable_x64(False):
        return kernel(logits, rows, state.history, bias, sampling.with_default_eos(()).eos_ids)


def _check_shapes(
    logits: Logits, sampling: Sampling, state: SamplerState, allowed: Allowed | None, limit: int | None
) -> None:
    batch, vocab = state.history.shape
    if logits.shape != (batch, vocab) or len(sampling.seed) != batch:
        raise ValueError(
            f"the logits are {logits.shape} and the settings have {len(sampling.seed)} rows, "
            f"but the sampler's state is for {(batch, vocab)}; make them agree"
        )
    if logits.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise ValueError(f"the logits are {logits.dtype}, but must be float32, bfloat16 or float16")
    words = (batch, -(-vocab // 32))
    if allowed is not None and (allowed.shape, allowed.dtype) != (words, jnp.uint32):
        raise ValueError(f"allowed is {allowed.dtype} {allowed.shape}, but must be a bit mask of uint32 {words}")
    if limit is not None and limit < 1:
        raise ValueError(f"limit is {limit}, but must be at least 1")
