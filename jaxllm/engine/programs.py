"""The engine's compiled programs. They donate the cache and the sampler's state, so a step copies neither."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int

from jaxllm.backend import Backend
from jaxllm.cache.kv import KVCache
from jaxllm.config import Config
from jaxllm.decoding.beams import expand
from jaxllm.decoding.loop import Rollout, run
from jaxllm.decoding.speculation import verify
from jaxllm.decoding.steps import Lengths, Tokens, extend, score_targets
from jaxllm.model.params import Params
from jaxllm.ops import gpu
from jaxllm.sampling import SamplerState, Sampling
from jaxllm.sampling.reference import Allowed
from jaxllm.sharding import CACHE_AXES, constrain

MAX_BURST = 16  # Tokens that one call can give a row.


class Flat(struct.PyTreeNode):
    """Parameters as one list. Walking their tree at every call would take longer than the rest of its dispatch."""

    leaves: list[Array]
    tree: Any = struct.field(pytree_node=False)

    @classmethod
    def of(cls, params: Params) -> "Flat":
        leaves, tree = jax.tree.flatten(params)
        return cls(leaves, _first_seen(tree))


@functools.cache
def _first_seen(tree: Any) -> Any:
    """jit compares one object with itself at once, but equal trees node by node."""
    return tree


def _program(function: Callable[..., Any]) -> Any:
    """`function(params, cache, state, ...)` gives the next cache and state, and a result for the host.

    The program takes the parameters as a `Flat`.
    """

    @functools.wraps(function)
    def placed(flat: Flat, *arguments: Any, **static: Any) -> Any:
        params = jax.tree.unflatten(flat.tree, flat.leaves)
        cache, state, result = function(params, *arguments, **static)
        # Shardings that drift would recompile the next call, and every host has to be able to read the result.
        place = functools.partial(constrain, mesh=params.backend.mesh, config=params.config)
        rest = place(cache.replace(layers=()))
        return (
            rest.replace(layers=place(cache.layers, axes=CACHE_AXES)),
            place(state, axes=("batch",)),
            place(result),
        )

    static = tuple(function.__kwdefaults__ or ())
    return jax.jit(placed, donate_argnums=(1, 2), static_argnames=static, compiler_options=gpu.COMPILER_OPTIONS)


@_program
def feed(
    params: Params,
    cache: KVCache,
    state: None,
    lengths: Lengths,
    tokens: Tokens,
    rows: Int[Array, "4 batch"],
    targets: Tokens | None,
) -> Any:
    """Write chunks of prompts into their slots, and score the targets that are not negative."""
    slots, counts, prefixes, totals = rows
    x, _, cache = extend(
        params, tokens, counts, cache.replace(lengths=lengths), slots, prefixes=prefixes, totals=totals
    )
    return cache, state, None if targets is None else score_targets(params, x, targets, targets >= 0)


@_program
def advance(
    params: Params,
    cache: KVCache,
    state: SamplerState,
    sampling: Sampling,
    rows: Int[Array, "slots 3+time"],
    allowed: Allowed | None,
    *,
    top: int = 0,
) -> Any:
    """A burst of steps, or the check of a draft. One array carries the rest, since each transfer costs time.

    After a burst, it also gives the `rows` for another one, which can then start without the host.
    """
    lengths, counts, steps, tokens = rows[:, 0], rows[:, 1], rows[0, 2], rows[:, 3:]
    cache, state = cache.replace(lengths=lengths), state.replace(done=counts == 0)
    rollout = Rollout.empty(len(rows), MAX_BURST, top)
    if tokens.shape[1] > 1:
        cache, state, rollout = verify(params, cache, state, tokens, counts, sampling, rollout, allowed)
        return cache, state, (rollout, None)
    cache, token, state, rollout = run(params, cache, state, tokens[:, 0], sampling, rollout, 0, steps, allowed)
    following = jnp.stack([cache.lengths, (~state.done).astype(jnp.int32), rows[:, 2], token], axis=1)
    return cache, state, (rollout, following)


@_program
def advance_beams(
    params: Params,
    cache: KVCache,
    state: SamplerState,
    sampling: Sampling,
    rows: Int[Array, "4 beams"],
    *,
    count: int = 1,
) -> Any:
    parents, token, drawn, live = rows
    return expand(params, cache, state, sampling, parents, token, drawn > 0, live > 0, count)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def start_row(
    backend: Backend, config: Config, state: SamplerState, sampling: Sampling, row: Int[Array, " 3+capacity"]
) -> SamplerState:
    slot, length, prompt_length, tokens = jnp.split(row, [1, 2, 3])
    fresh = SamplerState.create(sampling, tokens[None], length, config.vocab, prompt_length)
    return constrain(state.put(slot, fresh), backend.mesh, config, ("batch",))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def blank_state(backend: Backend, config: Config, slots: int) -> SamplerState:
    nothing = jnp.zeros((slots, 1), jnp.int32)
    state = SamplerState.create(Sampling.create(slots, seed=0), nothing, nothing[:, 0], config.vocab)
    return constrain(state, backend.mesh, config, ("batch",))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def copy_slot(backend: Backend, config: Config, array: Array, source: int, target: int) -> Array:
    # A single index becomes a slice, for which devices would exchange every slot. Two stay a gather.
    times = 2 if backend.mesh else 1
    copied = array.at[jnp.full(times, target)].set(array[jnp.full(times, source)])
    return constrain(copied, backend.mesh, config, CACHE_AXES)
