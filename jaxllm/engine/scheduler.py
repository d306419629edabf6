"""The slot scheduler. It has no thread of its own: whoever waits for a result takes the next step, for everyone."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

import jax

from jaxllm.engine.prefixes import best_slot
from jaxllm.engine.programs import MAX_BURST
from jaxllm.engine.request import Request
from jaxllm.engine.room import Room
from jaxllm.engine.slots import Slots
from jaxllm.model.params import Params

CURE = 'shorten the prompt, or load the model with kv_cache="int8"'


class Scheduler:
    def __init__(self, params: Params, max_batch: int, max_context: int) -> None:
        self.params, self.max_batch, self.max_context = params, max_batch, max_context
        self.room = Room(params, max_batch, max_context)
        self.waiting: deque[Request] = deque()
        self.slots: Slots | None = None
        # A burst reads a fixed amount of weights. That keeps it to some tens of milliseconds, alike on every host.
        burst_bytes = 3 << 30 if jax.default_backend() == "cpu" else 96 << 30
        self._burst = min(max(burst_bytes // params.nbytes, 1), MAX_BURST)
        # An accelerator would idle while the host reads a burst. A CPU has no core to spare for that.
        self._runs_ahead = jax.default_backend() != "cpu" and not params.backend.mesh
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
        involved = list(self.running.values())
        try:
            is_ahead = self.slots and self.slots.ahead  # Nobody is admitted until that burst has been read.
            if slots := self.slots if is_ahead else self._admit(involved):
                if unfed := [slot for slot in slots.requests if slots.unfed(slot)]:
                    slots.feed(unfed)
                self._decode(slots)
                self._release(slots)
                if slots.damaged:
                    self._start_over(involved)
        except BaseException as error:
            self._start_over(involved)  # The donated cache may be gone.
            unfinished = [request for request in involved if not request.finished]
            if not isinstance(error, Exception) or not unfinished:
                raise
            # The likely cause is want of memory. Should it be another, the others fail in their turn.
            max(unfinished, key=lambda request: len(request.tokens)).fail(error)
        finally:
            for request in involved:
                if request.on_progress:
                    request.on_progress()

    def _start_over(self, requests: list[Request]) -> None:
        """Drop the slots. The requests queue again, and carry on from the tokens that they have."""
        self.slots = None
        self.waiting.extendleft([r for r in reversed(requests) if not r.finished and r not in self.waiting])

    def _admit(self, involved: list[Request]) -> Slots | None:
        room, arrivals = self.room, []
        if self.slots:
            self._release(self.slots)
        if self.running and not room.fits(room.needed(self.slots, [])):
            self._start_over(involved)
        while self.waiting and len(self.running) + len(arrivals) < self.max_batch:
            request = self.waiting[0]
            fits = request.finished or room.fits(room.needed(self.slots, [*arrivals, request]))
            if not fits and (self.running or arrivals):
                break
            involved += [] if request in involved else [request]
            self.waiting.popleft()
            if not fits:
                request.fail(ValueError(f"{len(request.tokens):,} tokens need more cache than fits in memory; {CURE}"))
            if not request.finished:
                arrivals.append(request)
        return self._seat(arrivals) if self.running or arrivals else None

    def _seat(self, arrivals: list[Request]) -> Slots:
        shape = self.room.needed(self.slots, arrivals)
        if self.slots and not self.running and not self.room.is_worth_keeping(self.slots, shape, arrivals):
            self.slots = None
        slots = self.slots = self.slots or Slots(self.params, *shape)
        slots.grow(*shape)
        for request in arrivals:
            slot, source, kept = best_slot(slots, request)
            if source != slot:
                slots.copy(source, slot)
            slots.assign(slot, request, kept)
            if request.remaining == request.budget:
                request.cached_tokens = kept
        return slots

    def _decode(self, slots: Slots) -> None:
        ready = {slot: r for slot, r in slots.requests.items() if not slots.unfed(slot) and self._reach(r) > 0}
        if not ready and not slots.ahead:
            return
        drafts = {
            slot: r.drafter.propose(r, min(self._reach(r), MAX_BURST) - 1) if r.drafter else []
            for slot, r in ready.items()
        }
        eager = any(r.grammar or r.bans or (r.streamed and not r.pieces) for r in ready.values())
        steps = 1 if eager else min([self._burst, *map(self._reach, ready.values())])
        rollout = slots.advance(drafts, steps, self._runs_ahead and not eager and self._is_steady(slots))
        for slot, request in ready.items():
            fields = rollout.tokens, rollout.logprobs, rollout.top_ids, rollout.top_logprobs
            steps = zip(*(field[slot, : rollout.lengths[slot]].tolist() for field in fields), strict=True)
            try:
                for token, logprob, ids, logprobs in steps:
                    if not request.finished:
                        request.accept(token, logprob, list(zip(ids, logprobs, strict=True)))
            except ValueError as error:
                request.fail(error)

    def _is_steady(self, slots: Slots) -> bool:
        """Whether nothing that is known now needs the host during the next two bursts."""
        return (not self.waiting or len(slots.requests) == self.max_batch) and all(
            not (request.finished or request.drafter or slots.unfed(slot))
            and min(self._reach(request), slots.cache.capacity - len(request.tokens)) >= 2 * self._burst
            for slot, request in slots.requests.items()
        )

    def _reach(self, request: Request) -> int:
        """How many tokens may be added at a stretch."""
        rope, room = self.params.config.rope, request.remaining
        if rope and len(request.tokens) <= rope.long_after:  # LongRoPE turns every key anew once past this length.
            return min(room, rope.long_after + 1 - len(request.tokens))
        return room

    def _release(self, slots: Slots) -> None:
        for slot, request in list(slots.requests.items()):
            if request.scored_from is not None and not slots.unfed(slot):
                request.finish_scoring()
            if request.finished:
                del slots.requests[slot]
            elif slots.long[slot] != slots.is_long(request):
                slots.assign(slot, request, kept=0)
