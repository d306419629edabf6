"""The engine's memory on the device: a cache and a sampler state with one slot per running sequence."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxllm.cache.kv import KVCache
from jaxllm.decoding.loop import Rollout
from jaxllm.engine import programs
from jaxllm.engine.request import Request
from jaxllm.model.params import Params
from jaxllm.sampling import Sampling
from jaxllm.sharding import whole_shards

MIN_CAPACITY = 256
MIN_CHUNK = 32
MAX_TOP_LOGPROBS = 20


def bucket(size: int, smallest: int = 1, factor: int = 2) -> int:
    """Shapes come in a few sizes, so that few programs are compiled."""
    while smallest < size:
        smallest *= factor
    return smallest


class Burst(NamedTuple):
    slots: list[int]
    rollout: Rollout
    following: ArrayLike  # What the next burst starts from.


class Slots:
    def __init__(self, params: Params, count: int, capacity: int) -> None:
        self.params, self.flat = params, programs.Flat.of(params)
        self.chunk = 512 if jax.default_backend() == "cpu" else 2048  # Prompt tokens fed in one call.
        self.cache = KVCache.create(params, count, capacity)
        self.state = programs.blank_state(params.backend, params.config, count)
        self.held: list[list[int]] = [[] for _ in range(count)]  # The tokens in each slot's cache.
        self.requests: dict[int, Request] = {}
        self.long: dict[int, bool] = {}  # Whether a slot's keys were turned by LongRoPE's long frequencies.
        self.damaged = False  # A NaN in the cache would outlive its request: no mask hides it from a product.
        self.ahead: Burst | None = None  # Started, and not yet read. Until it is, requests may only leave.
        self._sampling: Sampling | None = None

    def grow(self, count: int, capacity: int) -> None:
        self.cache = self.cache.grow(capacity, count, donate=True)
        if count > len(self.held):
            self.held += [[] for _ in range(count - len(self.held))]
            self.state = programs.blank_state(self.params.backend, self.params.config, count)
            for slot, request in self.requests.items():
                self.assign(slot, request, len(self.held[slot]))

    def copy(self, source: int, target: int) -> None:
        copy = functools.partial(programs.copy_slot, self.params.backend, self.params.config)
        layers = jax.tree.map(lambda array: copy(array, source, target), self.cache.layers)
        self.cache, self.held[target] = self.cache.replace(layers=layers), list(self.held[source])

    def assign(self, slot: int, request: Request, kept: int) -> None:
        """Give a slot to a request, whose first `kept` tokens it already holds."""
        del self.held[slot][kept:]
        self.requests[slot], self.long[slot], self._sampling = request, self.is_long(request), None
        row = np.zeros(3 + self.cache.capacity, np.int32)
        row[: 3 + len(request.tokens)] = [slot, len(request.tokens), len(request.prompt), *request.tokens]
        self.state = programs.start_row(self.params.backend, self.params.config, self.state, request.sampling, row)

    def is_long(self, request: Request) -> bool:
        rope = self.params.config.rope
        return bool(rope and rope.long_frequencies and len(request.tokens) > rope.long_after)

    def unfed(self, slot: int) -> int:
        """A sequence's last token is left to the decoding loop, which then draws the first new one."""
        return len(self.requests[slot].tokens) - 1 - len(self.held[slot])

    def feed(self, slots: Sequence[int]) -> None:
        """Prefill one chunk, shared among the first of these slots."""
        whole = self.params.config.prefix_lm  # Such a prompt cannot be cut, and all its tokens see the last one.
        longest = self.unfed(slots[0]) + whole
        time = bucket(longest, MIN_CHUNK, factor=4 if longest <= 512 else 2)  # Past that, padding costs its full price.
        time = time if whole else min(time, self.chunk)
        # The CPU kernels skip padding, so there one program serves every number of rows above one.
        batch = bucket(len(slots), factor=self.chunk if self.params.backend.linear.name == "numba" else 4)
        batch = max(min(batch, self.chunk // time, len(self.held)), 1)
        batch = whole_shards(batch, self.params.backend.mesh)
        slots = [slot for slot in slots if not whole or self.unfed(slot) < time][:batch]
        tokens, targets = np.zeros((batch, time), np.int32), np.full((batch, time), -1, np.int32)
        rows = np.full((batch, 4), [len(self.held), 0, 0, 0], np.int32)
        for row, slot in enumerate(slots):
            request, start = self.requests[slot], len(self.held[slot])
            chunk = request.tokens[start : start + min(self.unfed(slot) + whole, time)]
            prefix = len(request.prompt) if request.scored_from is None else request.scored_from
            tokens[row, : len(chunk)], rows[row] = chunk, (slot, len(chunk), prefix * whole, len(request.tokens))
            if request.scored_from is not None:
                following = request.tokens[start + 1 : start + 1 + len(chunk)]
                skipped = max(request.scored_from + len(request.scores) - 1 - start, 0)
                targets[row, skipped : len(following)] = following[skipped:]
        scored = targets >= 0
        arguments = self.lengths(), tokens, rows.T, targets if scored.any() else None
        self.cache, _, scores = programs.feed(self.flat, self.cache, None, *arguments)
        scores = jax.device_get(scores)
        self.damaged |= bool(scores and np.isnan(scores[0]).any())
        for row, slot in enumerate(slots):
            self.held[slot] += tokens[row, : min(self.unfed(slot), time)].tolist()
            if scores:
                self.requests[slot].scores += zip(*(x[row, scored[row]].tolist() for x in scores), strict=True)
        if any(map(self.unfed, self.requests)):  # Queued chunks could be neither cancelled nor interrupted.
            self.cache.lengths.block_until_ready()

    def advance(self, drafts: dict[int, list[int]], steps: int, again: bool = False) -> Rollout:
        """Decode these slots: for `steps` tokens, or, if any has a draft, for as far as that holds.

        With `again`, the same burst starts once more while the host reads this one. The next call gets that
        burst, whatever `steps` it asks for.
        """
        slots = list(drafts)
        burst = self.ahead or self._launch(slots, self._rows(drafts, steps))
        self.ahead = self._launch(slots, burst.following) if again and slots == burst.slots else None
        rollout = jax.device_get(burst.rollout)
        self.damaged |= bool(np.isnan(rollout.logprobs).any())
        for slot in slots:
            fed_back = rollout.tokens[slot, : rollout.lengths[slot] - 1].tolist()
            self.held[slot] += [self.requests[slot].tokens[-1], *fed_back]
        return rollout

    def _rows(self, drafts: dict[int, list[int]], steps: int) -> np.ndarray:
        rows = np.zeros((len(self.held), 3 + (programs.MAX_BURST if any(drafts.values()) else 1)), np.int32)
        rows[:, 0], rows[:, 2] = self.lengths(), steps
        for slot, draft in drafts.items():
            rows[slot, 1], rows[slot, 3 : 4 + len(draft)] = 1 + len(draft), [self.requests[slot].tokens[-1], *draft]
        return rows

    def _launch(self, slots: list[int], rows: ArrayLike) -> Burst:
        wants_top = any(self.requests[slot].top_logprobs for slot in slots)
        top = min(MAX_TOP_LOGPROBS, self.params.config.vocab) if wants_top else 0
        arguments = self.sampling(), rows, self._allowed(slots)
        self.cache, self.state, results = programs.advance(self.flat, self.cache, self.state, *arguments, top=top)
        return Burst(slots, *results)

    def lengths(self) -> np.ndarray:
        return np.array([len(tokens) for tokens in self.held], np.int32)

    def sampling(self) -> Sampling:
        if self._sampling is None:
            stand_in = next(iter(self.requests.values()))
            sampling = Sampling.stack([self.requests.get(slot, stand_in).sampling for slot in range(len(self.held))])
            self._sampling = sampling if self.params.backend.mesh else jax.device_put(sampling)
        assert self._sampling is not None
        return self._sampling

    def _allowed(self, slots: list[int]) -> np.ndarray | None:
        masked = {slot: request for slot in slots if (request := self.requests[slot]).grammar or request.bans}
        if not masked:
            return None
        allowed = np.full((len(self.held), -(-self.params.config.vocab // 32)), 2**32 - 1, np.uint32)
        for slot, request in masked.items():
            try:
                if request.grammar:
                    request.grammar.fill(allowed[slot])
                if request.bans:
                    request.bans.mask(allowed[slot], request.tokens, len(request.prompt))
            except ValueError as error:
                request.fail(error)
        return allowed
