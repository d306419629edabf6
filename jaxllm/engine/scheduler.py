"""The scheduler: `schedule` plans a step, the runner executes it, and `update` takes the results. It needs no JAX."""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from jaxllm.config import PAGE
from jaxllm.engine.memory.manager import MemoryConfig, PageManager, reusable_length
from jaxllm.engine.sequence import Plan, Sequence, Work, shared_length

WORTH_WAITING = 16  # A prompt waits while another computes so many of its tokens, or more.
MAX_REPLAYED = 8


@dataclass(frozen=True)
class SchedulerConfig:
    max_batch: int  # Sequences in a step.
    token_budget: int  # Tokens in a step.
    # While others decode, prompts get only so much work in a step. A token at position p counts as
    # `1 + p * attention_cost`, so their wait stays the same however long the prompt is.
    prefill_budget: int
    attention_cost: float
    burst: int  # Steps without a prompt or a draft are taken so many at a time, on the device.
    prefix_lm: bool = False  # The tokens of a prompt all see each other, so it cannot be cut into chunks.
    long_rope_after: int | None = None


class Scheduler:
    def __init__(self, config: SchedulerConfig, memory: MemoryConfig) -> None:
        self.config = config
        self.pages = PageManager(memory)
        self._is_recurrent = memory.state_group is not None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Oldest first. One that was preempted stays here, without pages.

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, sequence: Sequence) -> None:
        sequence.long_rope = self._needs_long_rope(sequence)
        last = len(sequence.tokens) - 1  # From here the same prompt would carry on, as its other samples do.
        if last - max(sequence.reuse_points, default=0) >= WORTH_WAITING:
            sequence.reuse_points.add(last)
        self.waiting.append(sequence)

    def admit(self) -> list[Sequence]:
        """Move waiting sequences to the running ones while the batch has room, and give them."""
        room = self.config.max_batch - sum(not sequence.paused for sequence in self.running)
        admitted = [self.waiting.popleft() for _ in range(min(room, len(self.waiting)))]
        self.running += admitted
        return admitted

    def fork(self, parent: Sequence, token: int) -> Sequence:
        """A sequence that shares the parent's pages and its place in the order, and goes on with `token`."""
        child = Sequence([*parent.tokens, token], parent.prompt_length, parent.max_length, owner=parent.owner)
        child.single_steps = parent.single_steps
        child.cached_tokens = parent.cached_tokens
        child.runs_alone = parent.runs_alone
        child.long_rope = self._needs_long_rope(child)
        if child.long_rope == parent.long_rope:
            self.pages.fork(parent, child)
        self.running.insert(self.running.index(parent), child)
        return child

    def remove(self, sequence: Sequence, keep_prefix: bool = True) -> None:
        self.running.remove(sequence)
        if keep_prefix:
            self._preempt(sequence)
        else:
            self.pages.release(sequence)

    def drop_cache(self) -> None:
        """Forget every page. Running sequences are computed again from their tokens."""
        self.pages = PageManager(self.pages.config)
        for sequence in self.running:
            sequence.forget_pages()

    @property
    def batch(self) -> list[Sequence]:
        """The sequences that the next step is for."""
        ready = [sequence for sequence in self.running if not sequence.paused]
        alone = [sequence for sequence in ready if sequence.runs_alone]
        return alone[:1] or ready[: self.config.max_batch]

    def schedule(self) -> Plan:
        batch = self.batch
        plan = Plan(sequences=len(batch))
        self._start(batch, plan)
        started = [sequence for sequence in batch if sequence.page_tables is not None]
        for work in self._wanted_work(started):
            if work.sequence.page_tables is not None:  # An older one may just have taken its pages.
                self._add_work(work, plan)
        return plan

    def follow(self, plan: Plan) -> Plan | None:
        """The burst after `plan`, if it can be planned before `plan` has run. Its first tokens are not known yet."""
        burst, sequences = self.config.burst, [work.sequence for work in plan.work]
        if not sequences or sequences != self.batch or (self.waiting and len(sequences) < self.config.max_batch):
            return None
        if self._is_recurrent:  # The burst would change the state of a sequence that has ended, which is then kept.
            return None
        following = Plan(sequences=plan.sequences)
        for sequence, start, tokens, draws in plan.work:
            is_full_burst = len(tokens) == 1 and draws == burst and not (sequence.single_steps or sequence.constrained)
            if not is_full_burst or self.room(sequence) < 2 * burst:
                return None
            if not self.pages.reserve(sequence, start + 2 * burst, following.copies):
                return None
            following.work.append(Work(sequence, start + burst, tokens, burst))
        return following

    def update(self, plan: Plan, sampled: Mapping[Sequence, list[int]]) -> None:
        """Take the tokens that a step sampled. Sequences that were removed meanwhile are not among them."""
        for sequence, start, tokens, _ in plan.work:
            if sequence not in sampled:
                continue
            was_prefill = start < sequence.prompt_length or not sequence.is_decoding
            # The last token that was sampled is the next step's input, so it has no keys yet.
            sequence.computed = min(start + len(tokens), len(sequence.tokens)) + max(len(sampled[sequence]) - 1, 0)
            sequence.replayed = 0
            if sequence.state_before_draft:
                is_accepted = sequence.computed == start + len(tokens)
                self.pages.settle_draft(sequence, is_accepted)
                if not is_accepted:
                    sequence.computed, sequence.replayed = start, sequence.computed - start
            sequence.tokens += sampled[sequence]
            sequence.draft = []
            if was_prefill:
                self.pages.publish(sequence, sequence.computed)
            elif start // PAGE < sequence.computed // PAGE:
                self.pages.publish(sequence, sequence.computed // PAGE * PAGE)
            self.pages.slide_windows(sequence)
            if sequence.long_rope != self._needs_long_rope(sequence):
                self._preempt(sequence)
                sequence.long_rope = True

    def room(self, sequence: Sequence) -> int:
        """How many tokens it may sample at a stretch."""
        end, after = sequence.max_length, self.config.long_rope_after
        if after is not None and not sequence.long_rope:
            end = min(end, after + 1)
        return end - len(sequence.tokens)

    def _start(self, batch: list[Sequence], plan: Plan) -> None:
        """Give pages to sequences that have none, oldest first, until one does not fit."""
        for sequence in batch:
            if sequence.page_tables is not None or self._waits_for_prefix(sequence, batch):
                continue
            while not self.pages.start(sequence, plan.copies):
                if sequence is not batch[0] or not self._make_room(sequence):
                    return
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed

    def _waits_for_prefix(self, sequence: Sequence, batch: list[Sequence]) -> bool:
        """Whether another sequence is about to compute what this one starts with."""
        if not self.pages.config.reuses_prefixes:
            return False
        cached = None
        for other in batch:
            if other.page_tables is None or other.uncomputed <= 1 or other.identity != sequence.identity:
                continue
            shared = shared_length(other.tokens, sequence.tokens)
            if other.scored_from is None:  # It will leave no scores.
                shared = min(shared, reusable_length(sequence))
            if shared > other.computed and shared >= WORTH_WAITING:
                if cached is None:
                    cached = self.pages.cached_prefix(sequence).length
                if shared - cached >= WORTH_WAITING:
                    other.reuse_points.add(shared - 1 if sequence.scored_from else shared)
                    return True
        return False

    def _wanted_work(self, sequences: list[Sequence]) -> list[Work]:
        """What each sequence would do if pages were no object. Decoding comes first, and prompts share the rest."""
        decoding = [sequence for sequence in sequences if sequence.is_decoding]
        prompts = [sequence for sequence in sequences if not sequence.is_decoding]
        steps = 1 if prompts else self._burst_steps(decoding)
        work, left = {}, self.config.token_budget - sum(sequence.uncomputed for sequence in decoding)
        for sequence in decoding:
            # Replayed tokens pile up while drafts fail, so past a few a step goes without one.
            most = min(left, self.room(sequence) - 1) if sequence.replayed <= MAX_REPLAYED else 0
            draft = sequence.draft[: max(most, 0)]
            left -= len(draft)
            draws = min(1 if sequence.constrained else len(draft) + steps, self.room(sequence))
            draws = int(min(draws, sequence.max_draws))
            work[sequence] = Work(sequence, sequence.computed, sequence.tokens[sequence.computed :] + draft, draws)
        budget = self.config.prefill_budget if decoding else math.inf
        for sequence, count in self._chunks(prompts, left, budget).items():
            work[sequence] = self._prefill(sequence, count)
        return [work[sequence] for sequence in sequences if sequence in work]

    def _burst_steps(self, decoding: list[Sequence]) -> int:
        if any(one.draft or one.replayed or one.single_steps for one in decoding):
            return 1
        steps = self.config.burst
        # A constrained sequence sits out the rest of a burst. A short one spares the others most of the host, but
        # once several rows would be idle, that costs more than it saves.
        constrained = sum(one.constrained for one in decoding)
        if constrained:
            steps = 1 if constrained >= max(2, len(decoding) / 16) else -(-steps // 3)
        if self.waiting:  # A waiting sequence takes the first place that comes free.
            steps = max(min([steps, *map(self.room, decoding)]), 1)
        return steps

    def _chunks(self, prompts: list[Sequence], tokens: int, budget: float) -> dict[Sequence, int]:
        """The oldest prompt is sure of half the step. Then the shortest go first, so that none waits for a long one."""
        if not prompts:
            return {}
        if self.config.prefix_lm:
            chunks = {}
            for sequence in prompts:
                if not chunks or sum(chunks.values()) + sequence.uncomputed <= tokens:
                    chunks[sequence] = sequence.uncomputed
            return chunks

        chunks = dict.fromkeys(prompts, 0)
        shortest_first = sorted(prompts, key=lambda sequence: sequence.uncomputed)
        for sequence, part in [(prompts[0], 0.5), *((sequence, 1.0) for sequence in shortest_first)]:
            cost = 1 + (sequence.computed + chunks[sequence]) * self.config.attention_cost
            count = min(sequence.uncomputed - chunks[sequence], int(part * min(tokens, budget / cost)))
            chunks[sequence] += count
            tokens -= count
            budget -= count * cost
        chunks[prompts[0]] = max(chunks[prompts[0]], 1)
        return {sequence: count for sequence, count in chunks.items() if count > 0}

    def _prefill(self, sequence: Sequence, count: int) -> Work:
        if self._is_recurrent:  # A state can only be kept between steps.
            ahead = (point - sequence.computed for point in sequence.reuse_points if point > sequence.computed)
            count = min([count, *ahead])
        samples = count == sequence.uncomputed and self.room(sequence) > 0
        chunk = sequence.tokens[sequence.computed : sequence.computed + count]
        return Work(sequence, sequence.computed, chunk, draws=1 if samples else 0)

    def _add_work(self, work: Work, plan: Plan) -> None:
        """Reserve pages for the work. Where they are short, do less, and then take them from newer sequences."""
        sequence = work.sequence
        has_draft = len(work.tokens) > sequence.uncomputed
        if self.pages.reserve(sequence, work.start + max(len(work.tokens), work.draws), plan.copies) and (
            not (has_draft and self._is_recurrent) or self.pages.save_state(sequence, plan.copies)
        ):
            plan.work.append(work)
            return
        rest_of_page = min(PAGE - work.start % PAGE, len(work.tokens), sequence.uncomputed)
        work = self._prefill(sequence, sequence.uncomputed if self.config.prefix_lm else rest_of_page)
        while not self.pages.reserve(sequence, work.start + len(work.tokens), plan.copies):
            if not self._make_room(sequence, others_go_on=bool(plan.work)):
                return
        plan.work.append(work)

    def _make_room(self, sequence: Sequence, others_go_on: bool = False) -> bool:
        """Preempt the newest sequence that has pages, if it is newer than this one or is not in the batch."""
        older = self.running[: self.running.index(sequence) + 1]
        protected = set(older) & set(self.batch)
        for victim in reversed(self.running):
            if victim.page_tables is not None and victim not in protected:
                self._preempt(victim)
                return True
        if not others_go_on:
            # It fits, but its pages are scattered so that one group of layers keeps memory from another.
            self.pages.release(sequence)
            self.pages.trim_idle(0)
            sequence.runs_alone = True
        return False

    def _preempt(self, sequence: Sequence) -> None:
        """Its pages become idle, so as much as is not evicted meanwhile need not be computed again."""
        sequence.reuse_points.add(sequence.computed)
        self.pages.publish(sequence, sequence.computed)
        self.pages.release(sequence)

    def _needs_long_rope(self, sequence: Sequence) -> bool:
        after = self.config.long_rope_after
        return after is not None and len(sequence.tokens) > after
