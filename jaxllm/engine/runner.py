"""The runner: turns the scheduler's plans into arrays, runs the compiled step, and reads its results."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.config import PAGE
from jaxllm.decoding.beams import Candidates
from jaxllm.engine import step
from jaxllm.engine.memory.budget import table_of
from jaxllm.engine.memory.manager import MemoryConfig
from jaxllm.engine.memory.pool import PagePool
from jaxllm.engine.request import ALL_ALLOWED, MAX_TOP_LOGPROBS, Request
from jaxllm.engine.results import Best
from jaxllm.engine.sequence import Plan, Sequence, TokenScore, Work
from jaxllm.engine.step import History, Rows, StepInputs, StepKind, StepOutputs
from jaxllm.model.params import Params
from jaxllm.ops.tuning import Tuning
from jaxllm.sampling import Sampling
from jaxllm.sharding import data_shards

TABLE_WIDTH, TABLE_FACTOR = 512, 8  # A page table's unused columns cost next to nothing, so its sizes are far apart.


def bucket(size: int, smallest: int = 1, factor: int = 2) -> int:
    """Shapes come in a few sizes, so that few programs are compiled."""
    while smallest < size:
        smallest *= factor
    return smallest


@dataclass
class Output:
    """What a step gave one sequence."""

    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    best: list[Best] = field(default_factory=list)
    scores: dict[int, TokenScore] = field(default_factory=dict)  # By position.
    candidates: Candidates | None = None  # For a beam, in place of tokens.


class Placed(NamedTuple):
    work: Work
    request: Request
    row: int
    first_token: int  # Of its run in the batch.


class Launch(NamedTuple):
    """A step that has started, and whose results have not been read."""

    plans: list[Plan]  # One for each data shard.
    placed: list[Placed]
    outputs: StepOutputs


class Runner:
    """Each sequence has a row, in which the sampler's state stays on the device from step to step."""

    def __init__(
        self, params: Params, tuning: Tuning, memory: MemoryConfig, pool: PagePool, max_batch: int, max_length: int
    ) -> None:
        self.pool = pool
        self._params, self._tuning = params, tuning
        self._flat = step.FlatParams.of(params)
        self._step = step.compiled_step(**tuning.compiler_options)
        self._windows = tuple(table_of(group) for group in memory.groups)
        self._shards = data_shards(params.backend.mesh)
        self._max_rows = max_batch  # On each shard.
        self._max_width = -(-max_length // PAGE)

        self._row_of: dict[Sequence, int] = {}
        self._settings: list[Sampling] = []  # Each row's. One that is vacant keeps what it had.
        self._sampling: Sampling | None = None  # Those as one batch, until a row's change.
        self._state: Any = None

    def launch(
        self,
        plans: list[Plan],
        requests: Mapping[Sequence, Request],
        masks: Mapping[Sequence, np.ndarray],
        after: Launch | None = None,
    ) -> Launch:
        """Start a step. One that comes `after` a burst that has not been read takes its tokens from the device."""
        work = [one for plan in plans for one in plan.work]
        longest = max(max(one.start + len(one.tokens) + one.draws, len(one.sequence.tokens)) for one in work)
        width = min(bucket(-(-longest // PAGE), TABLE_WIDTH, TABLE_FACTOR), self._max_width)
        self._assign_rows(plans, requests, width)
        kind = self._kind(work, requests)
        placed, token_count = self._place(plans, requests, kind)

        rows: list[Rows | None] = [None] * len(self._settings)
        page_tables: list[list[list[int]]] = [[] for _ in rows]
        tokens = np.zeros(token_count, np.int32)
        for one in placed:
            rows[one.row] = self._row(one, kind)
            sequence = one.work.sequence
            page_tables[one.row] = [
                *(sequence.page_tables or ()),
                *([[sequence.state.number]] if sequence.state else ()),
            ]
            tokens[one.first_token : one.first_token + len(one.work.tokens)] = one.work.tokens
        inputs = StepInputs(
            tokens=after.outputs.last_tokens if after else tokens,  # pyright: ignore[reportArgumentType]
            packed=step.pack(rows, page_tables, len(self._windows), width),  # pyright: ignore[reportArgumentType]
            sampling=self._stacked_settings(),
            masks=self._masks(placed, masks, kind),
            targets=_targets(placed, token_count),
        )
        cache, self._state, outputs = self._step(self._flat, tuple(self.pool.layers), self._state, inputs, kind)
        self.pool.layers = list(cache)
        return Launch(plans, placed, outputs)

    def collect(self, launch: Launch) -> dict[Sequence, Output]:
        """Wait for a step."""
        rollout, _, scores, candidates = jax.device_get(launch.outputs._replace(last_tokens=None))
        outputs = {}
        for work, request, row, first_token in launch.placed:
            output = outputs[work.sequence] = Output()
            if request.search:
                output.candidates = Candidates(*(array[row] for array in candidates)) if work.draws else None
                continue
            drawn = np.s_[row, : rollout.lengths[row]]
            output.tokens = rollout.tokens[drawn].tolist()
            output.logprobs = rollout.logprobs[drawn].tolist()
            top = zip(rollout.top_ids[drawn].tolist(), rollout.top_logprobs[drawn].tolist(), strict=True)
            output.best = [list(zip(ids, logprobs, strict=True)) for ids, logprobs in top]
            if positions := _scored_positions(work):
                first = first_token + positions.start - 1 - work.start
                fields = (array[first : first + len(positions)].tolist() for array in scores)
                output.scores = dict(zip(positions, map(TokenScore, *fields), strict=True))
        return outputs

    def _kind(self, work: list[Work], requests: Mapping[Sequence, Request]) -> StepKind:
        owners, vocab = [requests[one.sequence] for one in work], self._params.config.vocab
        candidates = max((request.search.candidates for request in owners if request.search), default=0)
        only_decodes = all(len(one.tokens) == 1 and one.draws for one in work)
        return StepKind(
            windows=self._windows,
            is_burst=only_decodes and not candidates,
            has_drafts=any(one.draws > 1 and len(one.tokens) > 1 for one in work),
            top_logprobs=min(MAX_TOP_LOGPROBS, vocab) if any(request.top_logprobs for request in owners) else 0,
            candidates=min(candidates, vocab),
        )

    def _place(
        self, plans: list[Plan], requests: Mapping[Sequence, Request], kind: StepKind
    ) -> tuple[list[Placed], int]:
        """Lay the work out in the order of its rows, and give the size of the batch."""
        rows = len(self._settings) // self._shards
        needed = max(sum(len(work.tokens) for work in plan.work) for plan in plans)
        if kind.is_burst or (kind.candidates and needed <= rows):
            size = rows
        else:
            sizes = self._tuning.token_sizes
            size = next((size for size in sizes if size >= needed), bucket(needed, sizes[-1]))
        placed = []
        for shard, plan in enumerate(plans):
            first_token = shard * size
            for work in sorted(plan.work, key=lambda work: self._row_of[work.sequence]):
                row = self._row_of[work.sequence]
                placed.append(Placed(work, requests[work.sequence], row, row if kind.is_burst else first_token))
                first_token += len(work.tokens)
        return placed, size * self._shards

    def _row(self, placed: Placed, kind: StepKind) -> Rows:
        sequence, start, tokens, draws = placed.work
        # In a burst that starts ahead, the sequence lacks the tokens of the one before.
        length = max(len(sequence.tokens), start + 1)
        prefix = sequence.prompt_length if sequence.scored_from is None else sequence.scored_from
        return Rows(
            past_lengths=start,
            query_lengths=len(tokens),
            total_lengths=length,
            prefix_lengths=prefix if self._params.config.prefix_lm else 0,
            new_tokens=length - sequence.prompt_length,
            draws=draws if kind.is_burst else min(draws, len(tokens)),  # Another shard's prompt cuts a burst short.
            biased=placed.request.is_biased,
            min_new_tokens=placed.request.min_new_tokens,
            pauses=_pause_tokens(placed, kind) is not None,
        )

    def _assign_rows(self, plans: list[Plan], requests: Mapping[Sequence, Request], width: int) -> None:
        """Sequences keep their rows. The rows become fewer only when none of their sequences is left."""
        self._row_of = {sequence: row for sequence, row in self._row_of.items() if sequence in requests}
        rows = len(self._settings) // self._shards
        needed = min(bucket(max(plan.sequences for plan in plans), factor=self._tuning.row_factor), self._max_rows)
        if needed > rows or (needed < rows and not self._row_of):
            rows = needed
            first = next(work.sequence for plan in plans for work in plan.work)
            self._row_of, self._sampling = {}, None
            self._settings = [requests[first].sampling] * (rows * self._shards)
            self._state = step.blank_state(self._params.backend, self._params.config, len(self._settings))
            self._reset_row(0, first, requests[first], width)  # So that a later penalty or bias compiles nothing.

        for shard, plan in enumerate(plans):
            arrivals = [work.sequence for work in plan.work if work.sequence not in self._row_of]
            if not arrivals:
                continue
            holders = {row: sequence for sequence, row in self._row_of.items()}
            busy = {self._row_of.get(work.sequence) for work in plan.work}
            vacant_first = sorted(set(range(shard * rows, (shard + 1) * rows)) - busy, key=holders.__contains__)
            for sequence, row in zip(arrivals, vacant_first, strict=False):
                if row in holders:
                    del self._row_of[holders[row]]
                self._row_of[sequence] = row
                request = requests[sequence]
                if self._settings[row] is not request.sampling:
                    self._settings[row], self._sampling = request.sampling, None
                if request.is_biased or request.is_penalized:
                    self._reset_row(row, sequence, request, width)

    def _reset_row(self, row: int, sequence: Sequence, request: Request, width: int) -> None:
        capacity = bucket(len(sequence.tokens), width * PAGE, TABLE_FACTOR)
        tokens = np.zeros((1, capacity), np.int32)
        tokens[0, : len(sequence.tokens)] = sequence.tokens
        numbers = np.array([[row], [len(sequence.tokens)], [sequence.prompt_length]], np.int32)
        history = History(numbers[0], tokens, numbers[1], numbers[2])
        self._state = step.reset_row(self._params.backend, self._params.config, self._state, request.sampling, history)

    def _stacked_settings(self) -> Sampling:
        if self._sampling is None:
            # The biases are in the sampler's state, and their number would otherwise change a shape.
            sampling = Sampling.stack([row.replace(bias_ids=None, bias_values=None) for row in self._settings])
            self._sampling = sampling if self._params.backend.mesh else jax.device_put(sampling)
        assert self._sampling is not None
        return self._sampling

    def _masks(self, placed: list[Placed], masks: Mapping[Sequence, np.ndarray], kind: StepKind) -> Any:
        rows = {one.row: masks.get(one.work.sequence, _pause_tokens(one, kind)) for one in placed}
        rows = {row: mask for row, mask in rows.items() if mask is not None}
        if not rows:
            return None
        allowed = np.full((len(self._settings), -(-self._params.config.vocab // 32)), ALL_ALLOWED, np.uint32)
        allowed[list(rows)] = list(rows.values())
        return allowed


def _pause_tokens(placed: Placed, kind: StepKind) -> np.ndarray | None:
    return placed.request.pause_tokens if kind.is_burst and placed.work.draws > 1 else None


def _scored_positions(work: Work) -> range:
    """The tokens of the prompt whose scores follow from this chunk."""
    sequence = work.sequence
    if sequence.scored_from is None:
        return range(0)
    end = min(work.start + len(work.tokens) + 1, sequence.prompt_length)
    return range(max(work.start + 1, sequence.scored_from), end)


def _targets(placed: list[Placed], token_count: int) -> Any:
    targets = np.full(token_count, -1, np.int32)
    for work, _, _, first_token in placed:
        if positions := _scored_positions(work):
            first = first_token + positions.start - 1 - work.start
            targets[first : first + len(positions)] = work.sequence.tokens[positions.start : positions.stop]
    return targets if (targets >= 0).any() else None
