"""The engine: takes requests through the scheduler and the runner, a step at a time."""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxllm.config import PAGE
from jaxllm.engine.memory import budget
from jaxllm.engine.memory.disk import PromptCache
from jaxllm.engine.memory.manager import MemoryConfig
from jaxllm.engine.memory.pool import PagePool
from jaxllm.engine.request import Request
from jaxllm.engine.runner import Launch, Output, Runner, bucket
from jaxllm.engine.scheduler import Scheduler, SchedulerConfig
from jaxllm.engine.sequence import Plan, Sequence
from jaxllm.engine.step import MAX_DRAWS
from jaxllm.engine.worker import Worker
from jaxllm.model.costs import attention_cost
from jaxllm.model.params import Params
from jaxllm.ops import memory
from jaxllm.ops.tuning import tuning
from jaxllm.sharding import data_shards
from jaxllm.text.grammar import TokenMask, has_token

# Free pages keep their memory up to these limits, since the system would be slow to supply it again.
KEPT_FREE_PAGES, KEPT_FREE_BYTES = 40, 128 << 20


@dataclasses.dataclass(frozen=True)
class CacheOptions:
    """None stands for a default."""

    max_cache_bytes: int | None = None
    prompt_cache: Path | None = None
    max_prompt_cache_bytes: int | None = None
    max_idle_bytes: int | None = None  # For prefixes that no running sequence holds.


class Engine:
    """`submit` and `run_until` are for any thread. All else runs on the worker's.

    Each shard of a mesh's data axis has a scheduler and pages of its own, and a step runs their plans side by side.
    """

    def __init__(self, params: Params, max_batch: int, max_context: int, options: CacheOptions) -> None:
        self.params, self.options = params, options
        self.max_batch, self.max_context = max_batch, max_context
        self.tuning = tuning(params.backend)
        config, shards = params.config, data_shards(params.backend.mesh)
        rows = -(-max_batch // shards)
        self.memory = MemoryConfig(
            groups=budget.page_groups(params),
            budget=min(options.max_cache_bytes or math.inf, budget.usable_memory(params)) // shards,  # type: ignore
            idle_budget=(budget.idle_memory() if options.max_idle_bytes is None else options.max_idle_bytes) // shards,
            idle_partial_pages=max(2 * rows, 32),
            reuses_prefixes=not config.prefix_lm,
        )
        self.max_computed = self.memory.longest(max_context)  # The most tokens of one sequence that fit.
        step_tokens = max(self.tuning.step_tokens // shards, 2 * rows)
        scheduling = SchedulerConfig(
            max_batch=rows,
            token_budget=step_tokens,
            prefill_budget=step_tokens // 2,
            attention_cost=self.tuning.attention_slowdown * attention_cost(config),
            burst=min(max(self.tuning.burst_bytes // params.nbytes, 1), MAX_DRAWS),
            prefix_lm=config.prefix_lm,
            long_rope_after=config.long_rope_after,
        )
        self.schedulers = [Scheduler(scheduling, self.memory) for _ in range(shards)]
        self.prompt_cache = None
        if options.prompt_cache:
            self.prompt_cache = PromptCache(options.prompt_cache, options.max_prompt_cache_bytes, params)

        self.arrivals: deque[Request] = deque()
        self.requests: dict[Sequence, Request] = {}  # Of every sequence that a scheduler has.
        self._ahead: Launch | None = None  # Started, and not yet read. Until it is, sequences may only leave.
        self._worker = Worker()

    @property
    def idle(self) -> bool:
        return not self.arrivals and not self.requests

    def submit(self, requests: Iterable[Request]) -> None:
        self.arrivals.extend(list(requests))

    def run_until(self, ready: Callable[[], bool]) -> None:
        """Have steps taken, for everyone, until `ready()`."""
        self._worker.run_until(self.step, ready)

    @cached_property
    def runner(self) -> Runner:
        """It holds the cache, so it is made on first use."""
        pool = PagePool(self.params, self.memory, self._first_pool_pages())
        rows = self.schedulers[0].config.max_batch
        return Runner(self.params, self.tuning, self.memory, pool, rows, self.max_context)

    def step(self) -> bool:
        """Gives whether there was anything to do."""
        if self.idle and not self._ahead:
            return False
        try:
            launch, self._ahead = self._ahead or self._launch(), None
            if launch:
                self._ahead = self._launch_ahead(launch)
                self._update(launch, self.runner.collect(launch))
            self._remove_finished()
            self._trim_memory()
        except BaseException as error:  # A panic in a library is no Exception.
            self._recover(error)
        return True

    def _launch(self) -> Launch | None:
        self._admit()
        # After a fault, one request runs at a time, so that the next one shows whose it is.
        suspect = next((one for one in self.schedulers if one.batch and one.batch[0].runs_alone), None)
        plans = []
        for scheduler in self.schedulers:
            if suspect in (None, scheduler):
                self._prepare(scheduler)
                plans.append(scheduler.schedule())
            else:
                plans.append(Plan())
        self._grow_pool()
        self.runner.pool.copy([plan.copies for plan in plans])
        if not any(plan.work for plan in plans):
            return None
        return self.runner.launch(plans, self.requests, self._masks(plans))

    def _launch_ahead(self, launch: Launch) -> Launch | None:
        """Start the next burst while the host reads this one, if nothing that is known now needs the host."""
        if not self.tuning.runs_ahead or self.arrivals:
            return None
        if any(one.request.finished or one.request.drafter or not one.request.pieces for one in launch.placed):
            return None
        if any(one.request.pause_tokens is not None or one.request.is_constrained for one in launch.placed):
            return None
        (scheduler,), (plan,) = self.schedulers, launch.plans
        if (following := scheduler.follow(plan)) is None:
            return None
        self._grow_pool()
        return self.runner.launch([following], self.requests, {}, after=launch)

    def _admit(self) -> None:
        while self.arrivals:
            request = self.arrivals[0]
            if request.search is None or request is request.search.leader:
                self._add(request)
            self.arrivals.popleft()
        self._remove_finished()
        for shard, scheduler in enumerate(self.schedulers):
            while admitted := scheduler.admit():
                self._remove_finished()
                for sequence in admitted:
                    if self.prompt_cache and sequence in self.requests:
                        self.prompt_cache.restore(sequence, scheduler.pages, shard, self.runner.pool, self._grow_pool)

    def _add(self, request: Request) -> None:
        sequence = Sequence(
            tokens=list(request.tokens),
            prompt_length=len(request.prompt),
            max_length=len(request.prompt) + request.budget,
            scored_from=request.scored_from,
            owner=request.owner,
        )
        sequence.reuse_points |= {request.messages_end} if request.messages_end else set()
        if self.prompt_cache:  # It keeps whole pages.
            sequence.reuse_points.add((request.messages_end or len(sequence.tokens) - 1) // PAGE * PAGE)
        self.requests[sequence] = request
        fewest = min(map(len, self.schedulers))
        choices = [scheduler for scheduler in self.schedulers if len(scheduler) == fewest]
        if len(choices) > 1:
            choices.sort(key=lambda scheduler: -scheduler.pages.tree.match(sequence.identity, sequence.tokens)[1])
        choices[0].add(sequence)
        if request.search:
            request.search.start(sequence)

    def _prepare(self, scheduler: Scheduler) -> None:
        """Tell the scheduler what the requests want of the next step."""
        for sequence in scheduler.batch:
            request = self.requests[sequence]
            awaits_first_piece = request.streamed and not request.pieces
            sequence.single_steps = bool(request.search or awaits_first_piece)
            sequence.max_draws = request.max_draws
            sequence.constrained = sequence.max_draws == 1
            if request.drafter and not sequence.constrained and sequence.is_decoding and not sequence.draft:
                with request.owning_faults():
                    room = int(min(scheduler.room(sequence), MAX_DRAWS, sequence.max_draws))
                    sequence.draft = _before_pause(request.drafter.propose(request, room - 1), request.pause_tokens)

    def _masks(self, plans: list[Plan]) -> dict[Sequence, np.ndarray]:
        masks = {}
        for work in (work for plan in plans for work in plan.work if work.draws):
            request = self.requests[work.sequence]
            if request.is_constrained:
                with request.owning_faults():
                    masks[work.sequence] = request.allowed_after(work.sequence.tokens, self.params.config.vocab)
        return masks

    def _update(self, launch: Launch, outputs: dict[Sequence, Output]) -> None:
        outputs = {sequence: output for sequence, output in outputs.items() if sequence in self.requests}
        for sequence, output in outputs.items():
            sequence.scores |= output.scores
        for shard, (scheduler, plan) in enumerate(zip(self.schedulers, launch.plans, strict=True)):
            scheduler.update(plan, {sequence: output.tokens for sequence, output in outputs.items()})
            for work in (work for work in plan.work if work.sequence in outputs):
                sequence, request = work.sequence, self.requests[work.sequence]
                if self.prompt_cache and work.start // PAGE < sequence.computed // PAGE:
                    self.prompt_cache.save(sequence, scheduler.pages, shard, self.runner.pool)
                with request.owning_faults():
                    self._deliver(scheduler, sequence, request, outputs[sequence])
                request.report_progress()

    def _deliver(self, scheduler: Scheduler, sequence: Sequence, request: Request, output: Output) -> None:
        if request.finished:
            return
        request.cached_tokens = sequence.cached_tokens or 0
        if request.search:
            if output.candidates:
                forks = request.search.advance(scheduler, sequence, output.candidates)
                self.requests |= dict.fromkeys(forks.added, request)
                for beam in forks.removed:
                    del self.requests[beam]
            return
        if request.scored_from is not None and request.scores is None and (output.tokens or not sequence.uncomputed):
            request.accept_scores([sequence.scores[at] for at in range(request.scored_from, len(request.prompt))])
        for token, logprob, best in zip(output.tokens, output.logprobs, output.best, strict=True):
            if not request.finished:
                request.accept(token, logprob, best)

    def _remove_finished(self) -> None:
        for scheduler in self.schedulers:
            for sequence in [one for one in scheduler.running if self.requests[one].finished]:
                request = self.requests.pop(sequence)
                scheduler.remove(sequence, keep_prefix=request.search is None)
                request.report_progress()

    def _grow_pool(self) -> None:
        extents = zip(*(scheduler.pages.allocator.extents for scheduler in self.schedulers), strict=True)
        self.runner.pool.grow([max(on_shards) for on_shards in extents])

    def _trim_memory(self) -> None:
        for shard, scheduler in enumerate(self.schedulers):
            pages = scheduler.pages
            pages.trim_idle(self.memory.idle_budget)
            freed = sorted(pages.freed, key=lambda page: page.number)  # The lowest are used again first.
            totals = itertools.accumulate(self.memory.groups[page.group].page_bytes for page in freed[:KEPT_FREE_PAGES])
            if surplus := freed[sum(total <= KEPT_FREE_BYTES for total in totals) :]:
                self.runner.pool.give_back(shard, surplus)
                pages.freed.difference_update(surplus)

    def _recover(self, error: BaseException) -> None:
        """A step failed, and the cache that it was given may be gone. Sequences carry on from their tokens."""
        batch = [sequence for scheduler in self.schedulers for sequence in scheduler.batch]
        suspects = [sequence for sequence in batch if sequence.runs_alone][:1] or batch
        self._ahead = None
        self.__dict__.pop("runner", None)
        for scheduler in self.schedulers:
            scheduler.drop_cache()
        if not suspects:
            raise error
        if len({self.requests[sequence] for sequence in suspects}) == 1:
            self.requests[suspects[0]].fail(error)
        for sequence in suspects:
            sequence.runs_alone = True
        self._remove_finished()

    def _first_pool_pages(self) -> list[int]:
        """It follows from totals and not from what is free, so that the programs of an earlier run still fit."""
        groups, shards = self.memory.groups, len(self.schedulers)
        total = budget.total_memory(self.params.backend.mesh) // shards
        most = min(total, (self.options.max_cache_bytes or total * shards) // shards)
        if memory.is_lazy(self.params.backend):
            running = self.max_batch * sum(
                group.page_bytes * (2 if group.is_recurrent else -(-self.max_context // PAGE)) for group in groups
            )
            return [min(most, running + self.memory.idle_budget) // group.page_bytes + 1 for group in groups]
        part = min(bucket(total // 32), most) // len(groups)
        wanted = [4 * self.max_batch if group.is_recurrent else self.tuning.first_pool_pages for group in groups]
        return [max(min(pages, part // group.page_bytes), 1) for pages, group in zip(wanted, groups, strict=True)]


def _before_pause(draft: list[int], pause_tokens: TokenMask | None) -> list[int]:
    """The token after a pause may need a mask, so a draft stops short of one."""
    if pause_tokens is None:
        return draft
    return list(itertools.takewhile(lambda token: not has_token(pause_tokens, token), draft))
