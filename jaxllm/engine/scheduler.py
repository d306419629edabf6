"""The slot scheduler. It has no thread of its own: whoever waits for a result takes the next step, for everyone."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable

import jax

from jaxllm.engine.prefixes import best_slot, reusable
from jaxllm.engine.programs import MAX_BURST
from jaxllm.engine.request import Request
from jaxllm.engine.slots import MIN_CAPACITY, Slots, bucket
from jaxllm.model.params import Params
from jaxllm.sharding import whole_shards

LOOKAHEAD = 512  # New tokens that room is made for in advance.


class Scheduler:
    def __init__(self, params: Params, max_batch: int, max_context: int) -> None:
        self.params, self.max_batch, self.max_context = params, max_batch, max_context
        self.waiting: deque[Request] = deque()
        self.slots: Slots | None = None
        # A burst reads a fixed amount of weights. That keeps it to some tens of milliseconds, alike on every host.
        burst_bytes = 3 << 30 if jax.default_backend() == "cpu" else 96 << 30
        self._burst = min(max(burst_bytes // params.nbytes, 1), MAX_BURST)
        self._turn = threading.Condition()
        self._driver: object = None

    @property
    def running(self) -> dict[int, Request]:
        return self.slots.requests if self.slots else {}

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def submit(self, requests: Iterable[Request]) -> None:
        self.waiting.extend(list(requests))

    def run_until(self, ready: Callable[[], bool]) -> None:
        """Take steps, or let another thread take them, until `ready()`."""
        me = object()
        while True:
            try:
                with self._turn:
                    self._turn.wait_for(lambda: self._driver is None or ready())
                    if ready():
                        return
                    self._driver = me
                with jax.set_mesh(None):  # The caller's mesh need not be the model's.
                    self._step()
            finally:
                with self._turn:
                    if self._driver is me:
                        self._driver = None
                        self._turn.notify_all()

    def _step(self) -> None:
        involved: list[Request] = []
        try:
            self._admit(involved)
            if slots := self.slots:
                if unfed := [slot for slot in slots.requests if slots.unfed(slot)]:
                    slots.feed(unfed)
                self._decode(slots)
                self._release(slots)
        except BaseException as error:
            # The donated cache may be gone. After an interrupt the requests carry on from their tokens.
            self.slots = None
            self.waiting.extendleft(request for request in reversed(involved) if request not in self.waiting)
            if not isinstance(error, Exception) or not involved:
                raise
            for request in involved:
                request.fail(error)
        finally:
            for request in involved:
                if request.on_progress:
                    request.on_progress()

    def _admit(self, involved: list[Request]) -> None:
        involved += self.running.values()
        if self.slots:
            self._release(self.slots)
        arrivals: list[Request] = []
        while self.waiting and len(self.running) + len(arrivals) < self.max_batch:
            involved.append(request := self.waiting.popleft())
            if not request.finished:
                arrivals.append(request)
        if not self.running and not arrivals:
            return
        slots = self._make_room(arrivals)
        for request in arrivals:
            slot, source, kept = best_slot(slots, request)
            if source != slot:
                slots.copy(source, slot)
            slots.assign(slot, request, kept)
            if request.remaining == request.budget:
                request.cached_tokens = kept

    def _make_room(self, arrivals: list[Request]) -> Slots:
        needs = [len(request.tokens) + min(request.remaining, LOOKAHEAD) for request in arrivals]
        needs += [len(request.tokens) + min(request.remaining, MAX_BURST) for request in self.running.values()]
        count = whole_shards(min(bucket(len(needs)), self.max_batch), self.params.backend.mesh)
        capacity = min(bucket(max(needs), MIN_CAPACITY), self.max_context)
        if self.slots and not self.running and self._is_wasteful(self.slots, count, capacity, arrivals):
            self.slots = None
        self.slots = self.slots or Slots(self.params, count, capacity)
        self.slots.grow(count, capacity)
        return self.slots

    def _is_wasteful(self, slots: Slots, count: int, capacity: int, arrivals: list[Request]) -> bool:
        """Whether slots left from earlier work would cost far more than new ones, and save little prefilling."""
        present = slots.cache.batch * slots.cache.capacity
        grown = max(count, slots.cache.batch) * max(capacity, slots.cache.capacity)
        costly = grown > present or self.params.backend.attend.name == "xla"  # The kernel skips unused room.
        if not costly or grown <= 4 * count * capacity:
            return False
        pairs = itertools.product(range(slots.cache.batch), arrivals)
        return all(2 * reusable(slots, slot, request) < len(request.tokens) for slot, request in pairs)

    def _decode(self, slots: Slots) -> None:
        ready = {slot: r for slot, r in slots.requests.items() if not slots.unfed(slot) and self._room(r) > 0}
        if not ready:
            return
        drafts = {slot: r.drafter.propose(r, self._room(r) - 1) if r.drafter else [] for slot, r in ready.items()}
        eager = any(r.grammar or (r.streamed and not r.pieces) for r in ready.values())
        rollout = slots.advance(drafts, 1 if eager else min(self._burst, *map(self._room, ready.values())))
        for slot, request in ready.items():
            fields = rollout.tokens, rollout.logprobs, rollout.top_ids, rollout.top_logprobs
            steps = zip(*(field[slot, : rollout.lengths[slot]].tolist() for field in fields), strict=True)
            try:
                for token, logprob, ids, logprobs in steps:
                    if not request.finished:
                        request.accept(token, logprob, list(zip(ids, logprobs, strict=True)))
            except ValueError as error:
                request.fail(error)
                slots.held[slot] = []

    def _room(self, request: Request) -> int:
        """How many tokens the next burst may add."""
        rope, room = self.params.config.rope, min(request.remaining, MAX_BURST)
        if rope and len(request.tokens) <= rope.long_after:  # LongRoPE turns every key anew once past this length.
            return min(room, rope.long_after + 1 - len(request.tokens))
        return room

    def _release(self, slots: Slots) -> None:
        for slot, request in list(slots.requests.items()):
            if request.scored_from is not None and not slots.unfed(slot):
                request.finished = True
            if request.finished:
                del slots.requests[slot]
            elif slots.long[slot] != slots.is_long(request):
                slots.assign(slot, request, kept=0)
