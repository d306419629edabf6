"""Gives sequences their pages. They share a page until one writes to it, and what they leave is kept for reuse."""

import bisect
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxllm.config import PAGE, SPARE_PAGE
from jaxllm.engine.memory.allocator import Group, PageAllocator
from jaxllm.engine.memory.prefixes import Node, PrefixTree
from jaxllm.engine.sequence import Page, PageCopy, Sequence

# A page that nobody else holds is written in place, if the prefix tree loses no more tokens than these by that.
EXPENDABLE_TOKENS = 16
# Windowed layers keep their window before a point of reuse, and so many tokens more for a branch just before it.
REUSE_MARGIN = 256


@dataclass(frozen=True)
class MemoryConfig:
    groups: tuple[Group, ...]
    budget: int  # Bytes.
    idle_budget: int  # Of those, the most for pages that no sequence holds.
    idle_partial_pages: int  # Each of these takes a page's memory and spares few tokens.
    reuses_prefixes: bool = True

    @cached_property
    def paged_groups(self) -> list[Group]:
        return [group for group in self.groups if not group.is_recurrent]

    @cached_property
    def state_group(self) -> int | None:
        """The group of the recurrent layers, which comes last."""
        return len(self.groups) - 1 if self.groups[-1].is_recurrent else None

    def least_bytes(self, length: int) -> int:
        """What one sequence needs in order to compute so many tokens, with each group's spare page."""

        def pages(group: Group) -> int:
            whole = 1 if group.is_recurrent else -(-length // PAGE)
            return min(whole, -(-(group.window - 1) // PAGE) + 1) if group.window and self.reuses_prefixes else whole

        return sum((1 + pages(group)) * group.page_bytes for group in self.groups)

    def longest(self, limit: int) -> int:
        """The most tokens that fit, up to `limit`."""
        return bisect.bisect_right(range(1, limit + 1), self.budget, key=self.least_bytes)


class Prefix(NamedTuple):
    """What the tree has of a sequence."""

    length: int  # From here the sequence can carry on.
    nodes: list[Node]
    state: Page | None = None
    branch: int = 0  # Where the tree's tokens end, even if their pages are gone.


class PageManager:
    """A page is held by sequences, or idle in the prefix tree, or free."""

    def __init__(self, config: MemoryConfig) -> None:
        self.config = config
        self.allocator = PageAllocator(config.groups, config.budget)
        self.tree = PrefixTree()
        self.holders: Counter[Page] = Counter()
        self.idle: OrderedDict[Page, None] = OrderedDict()  # Least recently used first.
        self.freed: set[Page] = set()  # Free pages that have been used. Whoever gives their memory back clears it.
        self._idle_partial: OrderedDict[Page, None] = OrderedDict()
        self._held_bytes = self._idle_bytes = 0

    def cached_prefix(self, sequence: Sequence) -> Prefix:
        """The longest prefix that the sequence could start from. The scores along it become the sequence's own."""
        if not self.config.reuses_prefixes:
            return Prefix(0, [])
        path, matched = self.tree.match(sequence.identity, sequence.tokens)
        if sequence.scored_from:
            for node in path:
                sequence.scores |= {position: score for position, score in node.scores.items() if position < matched}
        limit = reusable_length(sequence)
        branch = min(matched, limit)

        def has_page(group: int, column: int) -> bool:
            return group in path[column].pages

        if self.config.state_group is None:
            return Prefix(self.usable_length(branch, has_page), path, branch=branch)
        states = self.tree.states(sequence.identity, sequence.tokens[: branch if self.config.paged_groups else limit])
        usable = (length for length in sorted(states, reverse=True) if self.usable_length(length, has_page) == length)
        length = next(usable, 0)
        return Prefix(length, path, states.get(length), branch)

    def usable_length(self, length: int, has_page: Callable[[int, int], bool]) -> int:
        """The longest prefix, up to `length`, for which each group has the pages that the next token reads."""
        while True:
            missing = [column for group, column in self.columns_read(length) if not has_page(group, column)]
            if not missing:
                return length
            length = min(missing) * PAGE

    def columns_read(self, length: int) -> list[tuple[int, int]]:
        """Each group and column that the token after so many reads."""
        groups, end = enumerate(self.config.paged_groups), -(-length // PAGE)
        return [(index, column) for index, group in groups for column in range(group.first_column(length), end)]

    def start(self, sequence: Sequence, copies: list[PageCopy]) -> bool:
        """Give a sequence its longest cached prefix, and pages for the rest of its tokens, if there is room."""
        length, path, state, branch = self.cached_prefix(sequence)
        sequence.computed = length
        sequence.page_tables = [[SPARE_PAGE] * -(-length // PAGE) for _ in self.config.paged_groups]
        for group, column in self.columns_read(length):
            sequence.page_tables[group][column] = self._hold(path[column].pages[group]).number
        sequence.state = state and self._hold(state)
        sequence.reuse_points.add(branch if branch - length > EXPENDABLE_TOKENS else length)
        own_bytes = sum(self._bytes(page) for page in self._pages_of(sequence))
        # Checked first, so that no prefix is evicted in vain.
        fits = self._held_bytes - own_bytes + self.config.least_bytes(len(sequence.tokens)) <= self.config.budget
        if fits and self.reserve(sequence, length + 1, copies):
            return True
        self.release(sequence)
        return False

    def fork(self, parent: Sequence, child: Sequence) -> None:
        if parent.page_tables is not None:
            child.page_tables = [table[: -(-parent.computed // PAGE)] for table in parent.page_tables]
            child.computed = parent.computed
            child.state = parent.state
            for page in self._pages_of(child):
                self._hold(page)

    def reserve(self, sequence: Sequence, end: int, copies: list[PageCopy]) -> bool:
        """Give a sequence pages of its own for the positions up to `end`, or none if there is no room for all."""
        assert sequence.page_tables is not None
        if sequence.computed % PAGE and not self._unshare(sequence, copies):
            return False
        if self.config.state_group is not None and not self._own_state(sequence, copies):
            return False
        added: list[Page] = []
        for index, (group, table) in enumerate(zip(self.config.paged_groups, sequence.page_tables, strict=True)):
            # A prompt takes its room at once, so that several do not each start and then run out.
            length = end if group.window else max(end, len(sequence.tokens))
            for _ in range(len(table), -(-length // PAGE)):
                if (page := self._allocate(index)) is None:
                    for page in added:
                        self._let_go(page)
                    return False
                added.append(page)
        for page in added:
            sequence.page_tables[page.group].append(page.number)
        return True

    def publish(self, sequence: Sequence, length: int) -> None:
        """Offer the first `length` tokens of a sequence to others."""
        if not self.config.reuses_prefixes or sequence.page_tables is None:
            return
        pages: dict[int, list[Page]] = {}
        for index, (group, table) in enumerate(zip(self.config.paged_groups, sequence.page_tables, strict=True)):
            for column, number in enumerate(table[: -(-length // PAGE)]):
                if number != SPARE_PAGE and _is_worth_keeping(group, column, sequence):
                    pages.setdefault(column, []).append(Page(index, number))
        keeps_state = 0 < length == sequence.computed and length in sequence.reuse_points
        self._insert(sequence, length, pages, sequence.state if keeps_state else None)

    def save_state(self, sequence: Sequence, copies: list[PageCopy]) -> bool:
        """Keep the recurrent state as it is before a draft, if there is room."""
        assert sequence.state is not None
        if (saved := self._allocate(sequence.state.group)) is None:
            return False
        copies.append(PageCopy(saved.group, sequence.state.number, saved.number))
        sequence.state_before_draft = saved
        return True

    def settle_draft(self, sequence: Sequence, is_accepted: bool) -> None:
        """Keep the state from after the draft, or the one from before it."""
        assert sequence.state is not None and sequence.state_before_draft is not None
        if not is_accepted:
            sequence.state, sequence.state_before_draft = sequence.state_before_draft, sequence.state
        self._let_go(sequence.state_before_draft)
        sequence.state_before_draft = None

    def slide_windows(self, sequence: Sequence) -> None:
        """Let go of the pages that have left their windows."""
        for index, (group, table) in enumerate(zip(self.config.paged_groups, sequence.page_tables or (), strict=False)):
            for column in reversed(range(group.first_column(sequence.computed))):
                if table[column] == SPARE_PAGE:
                    break
                self._let_go(Page(index, table[column]))
                table[column] = SPARE_PAGE

    def release(self, sequence: Sequence) -> None:
        """Let go of all pages, the last first: a prefix is of more use than what follows it, so it is evicted later."""
        for page in reversed(self._pages_of(sequence)):
            self._let_go(page)
        sequence.forget_pages()

    def import_prefix(self, sequence: Sequence, length: int, fill: Callable[[dict[Page, int]], list[Page]]) -> None:
        """Complete the tree's copy of a prefix. `fill` gets new pages with their columns, and gives those it filled."""
        path, matched = self.tree.match(sequence.identity, sequence.tokens[:length])
        present, new = {}, {}
        for group, column in self.columns_read(length):
            if column < matched // PAGE and group in path[column].pages:
                present[group, column] = self._hold(path[column].pages[group])
        for group, column in self.columns_read(length):
            if (group, column) not in present and (page := self._allocate(group)):
                new[page] = column
        if self.config.state_group is not None and (page := self._allocate(self.config.state_group)):
            new[page] = length // PAGE - 1
        pages: dict[int, list[Page]] = {}
        state = None
        for page in fill(new):
            if page.group == self.config.state_group:
                state = page
            else:
                pages.setdefault(new[page], []).append(page)
        self._insert(sequence, length, pages, state)
        for page in reversed([*present.values(), *new]):
            self._let_go(page)

    def trim_idle(self, budget: int) -> None:
        """Evict idle pages until they take no more than `budget` bytes."""
        while len(self._idle_partial) > self.config.idle_partial_pages:
            self._evict(next(iter(self._idle_partial)))
        while self._idle_bytes > budget:
            self._evict(next(iter(self.idle)))

    def _unshare(self, sequence: Sequence, copies: list[PageCopy]) -> bool:
        """Copy on write, for the page that the sequence has partly filled."""
        column, offset = divmod(sequence.computed, PAGE)
        for group, table in enumerate(sequence.page_tables or ()):
            page = Page(group, table[column])
            node = self.tree.node_of.get(page)
            overwritten = len(node.tokens) - offset if node else 0
            is_sole_holder = self.holders[page] == 1
            if is_sole_holder and overwritten <= 0:
                continue
            is_cheap = node is not None and overwritten <= EXPENDABLE_TOKENS and not node.children
            if not (is_sole_holder and is_cheap) and (copy := self._allocate(group)):
                copies.append(PageCopy(group, page.number, copy.number))
                table[column] = copy.number
                self._let_go(page)
            elif is_sole_holder:
                self.tree.forget(page)
                self.publish(sequence, sequence.computed)
            else:
                return False
        return True

    def _own_state(self, sequence: Sequence, copies: list[PageCopy]) -> bool:
        """Copy on write, for the recurrent state."""
        state, group = sequence.state, self.config.state_group
        assert group is not None
        is_sole_holder = state is not None and self.holders[state] == 1
        if is_sole_holder and state not in self.tree.node_of:
            return True
        if copy := self._allocate(group):
            sequence.state = copy
            if state:
                copies.append(PageCopy(group, state.number, copy.number))
                self._let_go(state)
        elif state and is_sole_holder:
            self.tree.forget(state)
        return copy is not None or is_sole_holder

    def _insert(self, sequence: Sequence, length: int, pages: dict[int, list[Page]], state: Page | None) -> None:
        for page in self.tree.insert(sequence.identity, sequence.tokens[:length], pages, sequence.scores, state):
            if page in self.idle:
                self._leave_idle(page)
                self._free(page)

    def _allocate(self, group: int) -> Page | None:
        while (page := self.allocator.allocate(group)) is None:
            if not self.idle:
                return None
            self._evict(next((page for page in self.idle if page.group == group), next(iter(self.idle))))
        self.freed.discard(page)
        return self._hold(page)

    def _hold(self, page: Page) -> Page:
        if page in self.idle:
            self._leave_idle(page)
        if page not in self.holders:
            self._held_bytes += self._bytes(page)
        self.holders[page] += 1
        return page

    def _let_go(self, page: Page) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        self._held_bytes -= self._bytes(page)
        if (node := self.tree.node_of.get(page)) is None:
            self._free(page)
            return
        self.idle[page] = None
        self._idle_bytes += self._bytes(page)
        if len(node.tokens) < PAGE and page.group != self.config.state_group:
            self._idle_partial[page] = None

    def _evict(self, page: Page) -> None:
        self._leave_idle(page)
        self._free(self.tree.forget(page))

    def _leave_idle(self, page: Page) -> None:
        del self.idle[page]
        self._idle_partial.pop(page, None)
        self._idle_bytes -= self._bytes(page)

    def _free(self, page: Page) -> None:
        self.allocator.free(page)
        self.freed.add(page)

    def _bytes(self, page: Page) -> int:
        return self.config.groups[page.group].page_bytes

    def _pages_of(self, sequence: Sequence) -> list[Page]:
        """In the order of their columns."""
        tables = sequence.page_tables or []
        places = sorted((column, group) for group, table in enumerate(tables) for column in range(len(table)))
        pages = [Page(group, tables[group][column]) for column, group in places if tables[group][column] != SPARE_PAGE]
        return pages + [state for state in (sequence.state, sequence.state_before_draft) if state]


def reusable_length(sequence: Sequence) -> int:
    """A token is computed if the next one has to be sampled or scored, whatever the cache holds."""
    return (sequence.first_unscored or len(sequence.tokens)) - 1


def _is_worth_keeping(group: Group, column: int, sequence: Sequence) -> bool:
    if group.window is None:
        return True
    points = sequence.reuse_points
    return any(group.first_column(point - REUSE_MARGIN) <= column and column * PAGE < point for point in points)
