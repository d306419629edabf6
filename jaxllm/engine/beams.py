"""Beam search, with transformers' scores and its rule for when to stop. Each beam is a fork in the scheduler."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxllm.decoding.beams import Candidates
from jaxllm.engine.request import NAN_LOGITS, Request
from jaxllm.engine.scheduler import Scheduler
from jaxllm.engine.sequence import Sequence


@dataclass(frozen=True)
class Beam:
    score: float
    tokens: tuple[int, ...] = ()  # The new ones.
    logprobs: tuple[float, ...] = ()


class Option(NamedTuple):
    """A beam with one more token."""

    score: float
    token: int
    logprob: float
    parent: Sequence


class Forks(NamedTuple):
    added: list[Sequence]
    removed: list[Sequence]


class Search:
    """One prompt's beams. The first of its requests stands for it in the engine, and they get the best sequences."""

    def __init__(self, requests: list[Request], width: int, length_penalty: float) -> None:
        self.requests, self.leader = requests, requests[0]
        self.width, self.length_penalty = width, length_penalty
        self.candidates = width + len(self.leader.eos_ids)  # So many of each beam leave `width` that do not end.
        self._open: dict[Sequence, Beam] = {}
        self._ended: list[Beam] = []
        self._found: dict[Sequence, Candidates] = {}
        for request in requests:
            request.search = self

    def start(self, prompt: Sequence) -> None:
        self._open = {prompt: Beam(0)}

    def advance(self, scheduler: Scheduler, sequence: Sequence, candidates: Candidates) -> Forks:
        """Take one beam's candidates. With the last one's, the best of them all replace the beams."""
        self._found[sequence] = candidates
        sequence.paused = True
        if len(self._found) < len(self._open):
            return Forks([], [])
        chosen = self._choose()
        if not chosen:
            self._finish()
            return Forks([], [])
        parents = list(self._open)
        self._open = {scheduler.fork(parent, beam.tokens[-1]): beam for parent, beam in chosen}
        self._found = {}
        for parent in parents:
            scheduler.remove(parent, keep_prefix=False)
        return Forks(list(self._open), parents)

    def _choose(self) -> list[tuple[Sequence, Beam]]:
        """The beams that go on, each with its parent. Those that end are set aside."""
        options = [
            Option(beam.score + score, token, logprob, sequence)
            for sequence, beam in self._open.items()
            for token, score, logprob in zip(*(field.tolist() for field in self._found[sequence]), strict=True)
        ]
        if any(math.isnan(option.logprob) for option in options):
            raise ValueError(NAN_LOGITS)
        options.sort(key=lambda option: -option.score)
        length = len(self._open[options[0].parent].tokens) + 1
        penalty = length**self.length_penalty

        chosen = []
        for rank, option in enumerate(option for option in options if option.score > -math.inf):
            parent = self._open[option.parent]
            steps = (*parent.tokens, option.token), (*parent.logprobs, option.logprob)
            if option.token in self.leader.eos_ids or length == self.leader.budget:
                if rank < self.width:
                    self._ended.append(Beam(option.score / penalty, *steps))
            elif len(chosen) < self.width:
                chosen.append((option.parent, Beam(option.score, *steps)))

        self._ended = sorted(self._ended, key=lambda beam: -beam.score)[: self.width]
        if chosen and len(self._ended) == self.width:
            _, best = chosen[0]
            if best.score / penalty <= self._ended[-1].score:
                return []
        return chosen

    def _finish(self) -> None:
        for index, request in enumerate(self.requests):
            beam = self._ended[index] if index < len(self._ended) else Beam(0)
            request.cached_tokens = self.leader.cached_tokens
            for token, logprob in zip(beam.tokens, beam.logprobs, strict=True):
                request.accept(token, logprob, [])
            if not request.finished:
                request.finish("length")
