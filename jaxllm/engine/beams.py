"""Beam search, with transformers' scores and its rule for when to stop."""

import math
from dataclasses import dataclass
from operator import itemgetter

import jax
import numpy as np

from jaxllm.decoding.beams import Candidates
from jaxllm.engine import programs
from jaxllm.engine.request import NAN_LOGITS, Request
from jaxllm.engine.room import LOOKAHEAD
from jaxllm.engine.scheduler import Scheduler
from jaxllm.engine.slots import MIN_CAPACITY, Slots, bucket
from jaxllm.sharding import whole_shards


@dataclass(frozen=True)
class Beam:
    score: float
    steps: tuple[tuple[int, float], ...]  # Each new token and its log-probability.
    parent: int


class Search:
    """One prompt's beams, in `width` neighbouring slots. Its requests get the best sequences, in order."""

    def __init__(self, requests: list[Request], width: int, length_penalty: float) -> None:
        self.requests, self.request = requests, requests[0]
        self.width, self.length_penalty = width, length_penalty
        self.open, self.ended = [Beam(0, (), 0)], []

    def banned(self) -> list[set[int]]:
        """For each open beam, the ids that may not come next."""
        bans, prompt = self.request.bans, self.request.prompt
        if bans is None:
            return [set() for _ in self.open]
        return [set(bans.banned(prompt + [token for token, _ in beam.steps], len(prompt))) for beam in self.open]

    def update(self, candidates: Candidates, banned: list[set[int]]) -> None:
        fields = candidates.tokens, candidates.scores, candidates.logprobs
        rows = zip(self.open, *(field.tolist() for field in fields), strict=False)
        ranked = [
            (beam.score + score, parent, token, logprob)
            for parent, (beam, *options) in enumerate(rows)
            for token, score, logprob in zip(*options, strict=True)
            if token not in banned[parent]
        ]
        if any(math.isnan(logprob) for *_, logprob in ranked):
            raise ValueError(NAN_LOGITS)
        ranked.sort(key=lambda candidate: -candidate[0])
        parents, length, self.open = self.open, len(self.open[0].steps) + 1, []
        for rank, (score, parent, token, logprob) in enumerate(ranked):
            ends = token in self.request.eos_ids or length == self.request.budget
            if score == -math.inf or not (rank < self.width if ends else len(self.open) < self.width):
                continue
            steps = (*parents[parent].steps, (token, logprob))
            beam = Beam(score / length**self.length_penalty if ends else score, steps, parent)
            (self.ended if ends else self.open).append(beam)
        self.ended = sorted(self.ended, key=lambda beam: -beam.score)[: self.width]
        full = len(self.ended) == self.width
        if self.open and full and self.open[0].score / length**self.length_penalty <= self.ended[-1].score:
            self.open = []

    def finish(self) -> None:
        for index, request in enumerate(self.requests):
            for token, logprob in self.ended[index].steps if index < len(self.ended) else ():
                request.accept(token, logprob, [])
            if not request.finished:
                request.finish("length")


def search(scheduler: Scheduler, searches: list[Search]) -> None:
    """Run as many searches at a time as the scheduler has slots for."""
    searches = [search for search in searches if not search.request.finished]
    if rope := scheduler.params.config.rope:
        for request in (search.request for search in searches):
            rope.check_unchanged(len(request.prompt), len(request.prompt) + request.budget - 1)
    at_once = max(scheduler.max_batch // searches[0].width, 1) if searches else 1
    for first in range(0, len(searches), at_once):
        with jax.set_mesh(None):
            _search_together(scheduler, searches[first : first + at_once])


def _search_together(scheduler: Scheduler, searches: list[Search]) -> None:
    width, params = searches[0].width, scheduler.params
    longest = max(len(search.request.prompt) for search in searches)
    budget = max(search.request.budget for search in searches)

    def capacity(steps: int) -> int:
        return min(bucket(longest + steps, MIN_CAPACITY), scheduler.max_context)

    slot_count = whole_shards(bucket(len(searches)) * width, params.backend.mesh)
    slots = Slots(params, slot_count, capacity(min(budget, LOOKAHEAD)))
    by_leader = dict(zip(range(0, slot_count, width), searches, strict=False))  # A leader holds the prompt.
    for leader, search in by_leader.items():
        slots.assign(leader, search.request, 0)
        slots.requests |= dict.fromkeys(range(leader, leader + width), search.request)
    while unfed := [leader for leader in by_leader if slots.unfed(leader)]:
        slots.feed(unfed)

    cache = slots.cache.replace(lengths=slots.lengths()).reorder(np.arange(slot_count))
    state, needed = slots.state, width + max(len(search.request.eos_ids) for search in searches)
    for step in range(budget):
        if not any(search.open for search in searches):
            break
        cache, rows = cache.grow(capacity(step), donate=True), _rows(by_leader, slot_count, step)
        banned = {leader: search.banned() for leader, search in by_leader.items()}
        most_banned = max(len(ids) for beams in banned.values() for ids in beams)
        spare = bucket(most_banned, 16, factor=8) if most_banned else 0  # Banned candidates are dropped on the host.
        count = min(needed + spare, params.config.vocab)
        cache, state, found = programs.advance_beams(slots.flat, cache, state, slots.sampling(), rows, count=count)
        found = jax.device_get(found)
        for leader, search in by_leader.items():
            if search.open:
                search.update(jax.tree.map(itemgetter(slice(leader, leader + width)), found), banned[leader])
    for search in searches:
        search.finish()


def _rows(by_leader: dict[int, Search], slot_count: int, step: int) -> np.ndarray:
    """For each slot: its parent, its last token, whether that was drawn, and whether it is live."""
    rows = np.zeros((slot_count, 4), np.int32)
    rows[:, 0] = range(slot_count)
    for leader, search in by_leader.items():
        for slot, beam in enumerate(search.open, leader):
            rows[slot] = leader + beam.parent, beam.steps[-1][0] if step else search.request.prompt[-1], step, True
    return rows.T
