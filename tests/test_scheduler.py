"""The scheduler and its pages, without a model. A stand-in device notes which prefix each slot was computed from."""

import itertools
import subprocess
import sys
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from jaxllm.config import PAGE, SPARE_PAGE
from jaxllm.engine.memory.allocator import Group
from jaxllm.engine.memory.manager import MemoryConfig
from jaxllm.engine.scheduler import Scheduler, SchedulerConfig
from jaxllm.engine.sequence import Page, Sequence

FULL, WINDOW, STATE = Group(None, 3), Group(70, 2), Group(None, 5, is_recurrent=True)


def scheduler(groups=(FULL,), budget=10**6, idle_budget=10**6, **options):
    config = {"max_batch": 4, "token_budget": 128, "prefill_budget": 64, "attention_cost": 0.002, "burst": 8} | options
    memory = MemoryConfig(groups, budget, idle_budget, 4, reuses_prefixes=not options.get("prefix_lm"))
    return Scheduler(SchedulerConfig(**config), memory)


def sequence(tokens, new=5):
    return Sequence(list(tokens), len(tokens), len(tokens) + new)


def digests(tokens, long_rope=False):
    return list(itertools.accumulate(tokens, lambda before, token: hash((before, token)), initial=int(long_rope)))[1:]


def next_token(tokens):
    return digests(tokens)[-1] % 3


class Device:
    def __init__(self, scheduler):
        self.scheduler, self.pages, self.computed, self.finished = scheduler, {}, 0, []

    def step(self):
        scheduler = self.scheduler
        scheduler.admit()
        plan = scheduler.schedule()
        for group, source, target in plan.copies:
            self.pages[group, target] = list(self.pages[group, source])
        if not scheduler.config.prefix_lm:
            assert sum(len(work.tokens) for work in plan.work) <= scheduler.config.token_budget
        assert len(plan.work) <= scheduler.config.max_batch
        scheduler.update(plan, {work.sequence: self.run(work) for work in plan.work})
        for one in [one for one in scheduler.running if len(one.tokens) == one.max_length]:
            scheduler.remove(one)
            self.finished.append(one)
        scheduler.pages.trim_idle(scheduler.pages.config.idle_budget)
        for page in scheduler.pages.freed:
            self.pages.pop(page, None)
        return plan

    def run(self, work):
        one, start, tokens, draws = work
        known = min(start + len(tokens), len(one.tokens))
        draft, sampled = tokens[known - start :], []
        while len(sampled) < draws and (not draft or sampled == draft[: len(sampled)]):
            sampled.append(next_token(one.tokens + sampled))
        fed = one.tokens[:known] + (draft or sampled[:-1])
        expected, manager = digests(fed, one.long_rope), self.scheduler.pages
        self.computed += len(fed) - start
        for index, (group, table) in enumerate(zip(manager.config.paged_groups, one.page_tables, strict=True)):
            for position in range(max(start + 1 - (group.window or start + 1), 0), len(fed)):
                page = Page(index, table[position // PAGE])
                assert page.number != SPARE_PAGE
                slots = self.pages.setdefault(page, [None] * PAGE)
                if position < start:
                    assert slots[position % PAGE] == expected[position]
                else:
                    assert manager.holders[page] == 1
                    slots[position % PAGE] = expected[position]
        if one.state:
            assert manager.holders[one.state] == 1 and one.state not in manager.tree.node_of
            assert start == 0 or self.pages[one.state] == [expected[start - 1]]
            self.pages[one.state] = [expected[-1]]
        return sampled

    def drain(self, steps=3000):
        for _ in range(steps):
            if not len(self.scheduler):
                return
            self.step()
        raise AssertionError("a sequence starved")


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        ((FULL,), {}),
        ((FULL, WINDOW), {}),
        ((WINDOW,), {"long_rope_after": 100}),
        ((FULL,), {"prefix_lm": True}),
        ((FULL, STATE), {}),
        ((STATE,), {}),
    ],
    ids=["full", "mixed", "window", "prefix-lm", "hybrid", "recurrent"],
)
@pytest.mark.parametrize("spare_pages", [0, 4, 100])
@pytest.mark.parametrize("examples", [12, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_no_page_leaks_or_has_two_writers_and_nobody_starves(groups, options, spare_pages, examples):
    longest = 330
    budget = MemoryConfig(groups, 0, 0, 0).least_bytes(longest) + spare_pages * FULL.page_bytes

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.scheduler = scheduler(groups, budget, idle_budget=40, **options)
            self.device = Device(self.scheduler)

        def pick(self, index):
            return self.scheduler.running[index % len(self.scheduler.running)]

        @rule(
            document=st.integers(0, 2),
            shared=st.sampled_from([0, 20, 63, 64, 65, 128, 200]),
            own=st.lists(st.integers(0, 1), min_size=1, max_size=3),
            repeats=st.sampled_from([1, 20]),
            new=st.sampled_from([1, 7, 70]),
            copies=st.integers(1, 3),
        )
        def arrive(self, document, shared, own, repeats, new, copies):
            for _ in range(copies):
                self.scheduler.add(sequence([5 + document] * shared + own * repeats, new))

        @rule(steps=st.integers(1, 6))
        def step(self, steps):
            for _ in range(steps):
                self.device.step()

        @precondition(lambda self: self.scheduler.running)
        @rule(index=st.integers(0, 9), right=st.integers(0, 9), wrong=st.integers(0, 3))
        def draft(self, index, right, wrong):
            if (one := self.pick(index)).is_decoding:
                one.draft = []
                for _ in range(right):
                    one.draft.append(next_token(one.tokens + one.draft))
                one.draft += [9] * wrong

        @precondition(lambda self: 0 < len(self.scheduler.running) < 9)
        @rule(index=st.integers(0, 9), pause=st.booleans())
        def fork(self, index, pause):
            parent = self.pick(index)
            if len(parent.tokens) + 1 < parent.max_length and (parent.computed or not options.get("prefix_lm")):
                self.scheduler.fork(parent, next_token(parent.tokens))
                parent.paused = pause

        @precondition(lambda self: self.scheduler.running)
        @rule(index=st.integers(0, 9), keep=st.booleans())
        def cancel(self, index, keep):
            self.scheduler.remove(self.pick(index), keep)

        @rule(budget=st.integers(0, 10))
        def evict(self, budget):
            self.scheduler.pages.trim_idle(budget)

        @invariant()
        def every_page_is_held_idle_or_free(self):
            pages = self.scheduler.pages
            held = Counter(
                Page(group, number)
                for one in self.scheduler.running
                for group, table in enumerate(one.page_tables or ())
                for number in table
                if number != SPARE_PAGE
            )
            held.update(one.state for one in self.scheduler.running if one.state)
            assert pages.holders == held
            assert set(pages.idle) == set(pages.tree.node_of) - set(held)
            assert not pages.freed & {*held, *pages.idle}
            for index, extent in enumerate(pages.allocator.extents):
                assert all(Page(index, number) in {*held, *pages.idle, *pages.freed} for number in range(1, extent))
            assert sum(n * group.page_bytes for n, group in zip(pages.allocator.extents, groups, strict=True)) <= budget

        def teardown(self):
            for one in self.scheduler.running:
                one.paused = False
            self.device.drain()
            for one in self.device.finished:
                new = range(one.prompt_length, one.max_length)
                assert all(one.tokens[position] == next_token(one.tokens[:position]) for position in new[-3:])
            self.scheduler.pages.trim_idle(0)
            assert self.scheduler.pages.allocator.extents == [1] * len(groups)

    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=30))


def run(*sequences, on=None, **options):
    device = on or Device(scheduler(**options))
    for one in sequences:
        device.scheduler.add(one)
    device.drain()
    return device


@pytest.mark.parametrize("groups", [(FULL,), (FULL, WINDOW), (FULL, STATE)], ids=["full", "mixed", "hybrid"])
def test_what_prompts_share_is_computed_once(groups):
    document = list(range(500))
    assert run(*(sequence(document, 1) for _ in range(16)), groups=groups).computed == 500 + 15
    questions = [sequence(document + [600 + number] * 400, 1) for number in range(4)]
    assert run(*questions, groups=groups).computed == 500 + 4 * 400


def test_idle_prefixes_leave_least_recently_used_first_and_from_their_ends():
    first, second, third = ([token] * 4 * PAGE for token in (1, 2, 3))
    device = Device(scheduler(idle_budget=10 * FULL.page_bytes))
    for tokens in first, second, first, third:
        run(sequence(tokens, 1), on=device)
    cached = [device.scheduler.pages.cached_prefix(sequence([*tokens, 0])).length for tokens in (first, second, third)]
    assert cached == [4 * PAGE, 2 * PAGE, 4 * PAGE]


def test_a_windowed_layer_holds_its_window_and_keeps_little_more():
    device = Device(scheduler((FULL, WINDOW)))
    device.scheduler.add(sequence(range(4000), 300))
    while len(device.scheduler):
        device.step()
        assert sum(page.group == 1 for page in device.scheduler.pages.holders) <= 3
    assert sum(page.group == 1 for page in device.scheduler.pages.idle) <= 10
    again = sequence([*range(3900), 7])
    run(again, on=device)
    assert again.cached_tokens == 3900


def test_short_prompts_pass_a_long_one_whose_chunks_shrink_as_they_get_dearer():
    long, short = sequence(range(2000), 5), [sequence([number] * 10, 5) for number in range(6)]
    assert run(long, *short).finished[-1] is long

    device = Device(scheduler())
    for one in sequence([7], 10**4), sequence(range(2000)):
        device.scheduler.add(one)
    plans = [device.step() for _ in range(60)]
    assert all(plan.work[0].draws == 1 for plan in plans)  # The stream gets a token in every step.
    assert all(len(plan.work[1].tokens) * (1 + 0.002 * plan.work[1].start) <= 64 for plan in plans)


def test_a_long_prompt_goes_on_under_a_flood_of_short_ones():
    device, long = Device(scheduler()), sequence(range(1000), 1)
    device.scheduler.add(long)
    for number in range(100):
        device.scheduler.add(sequence([2000 + number] * 60, 1))
        device.step()
    assert long in device.finished


def test_the_scheduler_needs_no_jax():
    code = "import sys, jaxllm.engine.scheduler; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_constrained_sequence_samples_one_token_while_the_others_take_a_short_burst():
    device = Device(scheduler())
    free, constrained = sequence([1] * 5, 20), sequence([2] * 5, 20)
    constrained.constrained = True
    for one in free, constrained:
        device.scheduler.add(one)
    device.step()
    assert [work.draws for work in device.step().work] == [3, 1]


def test_several_constrained_sequences_end_bursts_and_a_budget_shortens_one():
    device = Device(scheduler())
    first, second, third = (sequence([token] * 5, 20) for token in (1, 2, 3))
    for one in first, second, third:
        device.scheduler.add(one)
    device.step()
    first.max_draws = 2
    assert [work.draws for work in device.step().work] == [2, 8, 8]
    second.constrained = third.constrained = True
    assert [work.draws for work in device.step().work] == [1, 1, 1]
