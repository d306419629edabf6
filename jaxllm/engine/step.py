"""The engine's compiled step. It donates the cache and the sampler's state, so it copies neither."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Int

from jaxllm.backend import Backend
from jaxllm.cache.batch import Batch, PageTable, PerSequence, PerToken
from jaxllm.cache.state import Layers
from jaxllm.config import Config
from jaxllm.decoding.beams import Candidates, best_candidates
from jaxllm.decoding.loop import Progress, Rollout, decode_step
from jaxllm.decoding.speculation import verify
from jaxllm.decoding.steps import TokenScores, score_targets
from jaxllm.model.decoder import logits_of, run_layers
from jaxllm.model.params import Params
from jaxllm.sampling import SamplerState, Sampling
from jaxllm.sampling.reference import Allowed
from jaxllm.sharding import by_row, constrain, data_shards, page_axes

MAX_DRAWS = 16  # Tokens that one step can give a sequence.


class Rows(NamedTuple):
    """A number for each sequence. They travel in one array with the page tables, since each transfer costs time."""

    past_lengths: Any
    query_lengths: Any
    total_lengths: Any
    prefix_lengths: Any
    new_tokens: Any  # So far. The sampler's noise depends on it.
    draws: Any
    biased: Any
    min_new_tokens: Any  # It follows the part of the reply, so it is not the settings' own.
    pauses: Any  # The row's mask has the tokens that end its burst, and not those that it may sample.


def pack(rows: list[Rows | None], tables: list[list[list[int]]], groups: int, width: int) -> np.ndarray:
    """A row of None is padding."""
    packed = np.zeros((len(rows), len(Rows._fields) + groups * width), np.int32)
    for line, row, own_tables in zip(packed, rows, tables, strict=True):
        line[: len(Rows._fields)] = row or 0
        for group, table in enumerate(own_tables):
            first = len(Rows._fields) + group * width
            line[first : first + len(table)] = table
    return packed


def _unpack(packed: Int[Array, "sequences _"], windows: tuple[int, ...]) -> tuple[Rows, dict[int, PageTable]]:
    rows = Rows(*(packed[:, index] for index in range(len(Rows._fields))))
    tables = jnp.split(packed[:, len(Rows._fields) :], len(windows), axis=1)
    return rows, dict(zip(windows, tables, strict=True))


class StepInputs(NamedTuple):
    tokens: PerToken
    packed: Int[Array, "sequences _"]
    sampling: Sampling
    masks: Allowed | None = None
    targets: PerToken | None = None  # The token that follows each, where it is to be scored, and otherwise -1.


class StepOutputs(NamedTuple):
    rollout: Rollout
    last_tokens: PerSequence | None = None  # After a burst: the tokens for the next, which can start without the host.
    scores: TokenScores | None = None
    candidates: Candidates | None = None


@dataclass(frozen=True)
class StepKind:
    """What makes one program differ from another, apart from shapes."""

    windows: tuple[int, ...]  # Of the page tables, in order.
    is_burst: bool  # Every sequence has one token, and the step loops.
    has_drafts: bool = False
    top_logprobs: int = 0
    candidates: int = 0  # For each beam.


class FlatParams(struct.PyTreeNode):
    """Parameters as one list. Walking their tree at every call would take longer than the rest of its dispatch."""

    leaves: list[Array]
    tree: Any = struct.field(pytree_node=False)

    @classmethod
    def of(cls, params: Params) -> "FlatParams":
        leaves, tree = jax.tree.flatten(params)
        return cls(leaves, _first_seen(tree))


@functools.cache
def _first_seen(tree: Any) -> Any:
    """jit compares one object with itself at once, but equal trees node by node."""
    return tree


@functools.cache
def compiled_step(**compiler_options: Any) -> Any:
    return jax.jit(step, donate_argnums=(1, 2), static_argnums=4, compiler_options=compiler_options)


def step(
    flat: FlatParams, cache: Layers, state: SamplerState, inputs: StepInputs, kind: StepKind
) -> tuple[Layers, SamplerState, StepOutputs]:
    params = jax.tree.unflatten(flat.tree, flat.leaves)
    place = functools.partial(constrain, mesh=params.backend.mesh, config=params.config)
    inputs = place(inputs, axes=("batch",))
    rows, tables = _unpack(inputs.packed, kind.windows)
    state = state.replace(steps=rows.new_tokens, biased=rows.biased > 0, done=rows.draws == 0)
    inputs = inputs._replace(sampling=inputs.sampling.replace(min_new_tokens=rows.min_new_tokens))
    run = _burst if kind.is_burst else _ragged_step
    cache, state, outputs = run(params, cache, state, inputs, rows, tables, kind)
    # Shardings that drift would recompile the next call, and every host has to be able to read the outputs.
    cache = place(cache, axes=page_axes(data_shards(params.backend.mesh)))
    return cache, place(state, axes=("batch",)), place(outputs)


def _ragged_step(
    params: Params,
    cache: Layers,
    state: SamplerState,
    inputs: StepInputs,
    rows: Rows,
    tables: dict[int, PageTable],
    kind: StepKind,
) -> tuple[Layers, SamplerState, StepOutputs]:
    """One pass over chunks of prompts, single tokens and drafts. A sequence samples after its last `draws` tokens."""
    config, mesh = params.config, params.backend.mesh
    batch = Batch.ragged(
        inputs.tokens,
        rows.query_lengths,
        data_shards(mesh),
        past_lengths=rows.past_lengths,
        prefix_lengths=rows.prefix_lengths,
        total_lengths=rows.total_lengths,
        page_tables=tables,
    )
    first_draw = batch.lengths - rows.draws
    wanted = batch.live & (batch.positions >= batch.for_each_token(first_draw))
    if inputs.targets is not None:
        wanted |= inputs.targets >= 0
    decoded = run_layers(params, batch, cache, wanted)

    places = jnp.arange(MAX_DRAWS if kind.has_drafts else 1, dtype=jnp.int32)[None]
    logit_rows = (batch.query_starts + batch.query_lengths - rows.draws)[:, None] + places
    logits = logits_of(params, batch.take(decoded.output, logit_rows), places < rows.draws[:, None])

    scores = candidates = None
    if inputs.targets is not None:
        x, targets = (array.reshape(batch.shards, -1, *array.shape[1:]) for array in (decoded.output, inputs.targets))
        scores = jax.tree.map(jnp.ravel, score_targets(params, x, targets, targets >= 0))
    if kind.candidates:
        best = functools.partial(best_candidates, limit=config.drawable, count=kind.candidates)
        candidates = by_row(best, mesh, config, len(logits))(logits[:, 0], inputs.sampling, state, inputs.masks)
    drafts = batch.take(batch.tokens, logit_rows + 1)
    rollout = Rollout.empty(len(logits), places.size, kind.top_logprobs)
    state, rollout = verify(params, logits, drafts, rows.draws, inputs.sampling, state, rollout, inputs.masks)
    return decoded.cache, state, StepOutputs(rollout, scores=scores, candidates=candidates)


def _burst(
    params: Params,
    cache: Layers,
    state: SamplerState,
    inputs: StepInputs,
    rows: Rows,
    tables: dict[int, PageTable],
    kind: StepKind,
) -> tuple[Layers, SamplerState, StepOutputs]:
    """Decode each sequence for up to its `draws` tokens. The count is traced, so bursts vary without compiling."""
    mesh, steps = params.backend.mesh, rows.draws.max()
    masks, pauses = inputs.masks, rows.pauses > 0
    allowed = None if masks is None else jnp.where(pauses[:, None], ~jnp.uint32(0), masks)

    def goes_on(carry: tuple[Array, Progress]) -> Array:
        index, progress = carry
        # Devices of a mesh would have to agree in every step that all rows are done.
        return index < steps if mesh else ~progress.state.done.all()

    def next_token(carry: tuple[Array, Progress]) -> tuple[Array, Progress]:
        index, progress = carry
        is_live = ~progress.state.done
        progress = decode_step(params, tables, data_shards(mesh), inputs.sampling, index, progress, allowed)
        done = progress.state.done | (index + 1 >= rows.draws)
        if masks is not None:
            words = jnp.take_along_axis(masks, progress.token[:, None] // 32, axis=1)[:, 0]
            paused = is_live & pauses & (words >> (progress.token % 32).astype(jnp.uint32) & 1 == 1)
            done |= paused if mesh else paused.any()  # A trip to the host costs less than a row that sits idle.
        return index + 1, progress._replace(state=progress.state.replace(done=done))

    rollout = Rollout.empty(len(inputs.tokens), MAX_DRAWS, kind.top_logprobs)
    start = Progress(cache, rows.past_lengths, inputs.tokens, state, rollout)
    _, end = jax.lax.while_loop(goes_on, next_token, (jnp.int32(0), start))
    return end.cache, end.state, StepOutputs(end.rollout, last_tokens=end.token)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def blank_state(backend: Backend, config: Config, rows: int) -> SamplerState:
    nothing = jnp.zeros((rows, 1), jnp.int32)
    state = SamplerState.create(Sampling.create(rows, seed=0), nothing, nothing[:, 0], config.vocab)
    return constrain(state, backend.mesh, config, ("batch",))


class History(NamedTuple):
    """The tokens that a row's penalties count, as a batch of one."""

    row: Int[np.ndarray, " 1"]
    tokens: Int[np.ndarray, "1 capacity"]
    length: Int[np.ndarray, " 1"]
    prompt_length: Int[np.ndarray, " 1"]


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def reset_row(backend: Backend, config: Config, state: SamplerState, sampling: Sampling, history: Any) -> SamplerState:
    fresh = SamplerState.create(sampling, history.tokens, history.length, config.vocab, history.prompt_length)
    return constrain(state.put(history.row, fresh), backend.mesh, config, ("batch",))
