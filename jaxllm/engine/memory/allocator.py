"""Hands out page numbers within a budget of bytes."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from jaxllm.config import PAGE
from jaxllm.engine.sequence import Page


@dataclass(frozen=True)
class Group:
    """Layers with the same window. They share page numbers, so a sequence has one page table for all of them."""

    window: int | None
    page_bytes: int  # Over all of its layers, and all devices that hold a part or a copy.
    is_recurrent: bool = False  # A page is then the layers' state after some tokens, and a sequence has just one.

    def first_column(self, position: int) -> int:
        """The first column of a page table that a token at this position reads."""
        return max(position + 1 - self.window, 0) // PAGE if self.window else 0


class PageAllocator:
    """The lowest free page goes first. A group costs its pages up to the highest in use, since its arrays reach there.

    Page 0 is the spare one, and is never handed out.
    """

    def __init__(self, groups: Sequence[Group], budget: int) -> None:
        self.groups = groups
        self.extents = [1] * len(groups)  # Each group's highest page in use, plus one.
        self._budget = budget
        self._gaps: list[list[int]] = [[] for _ in groups]  # Free pages below the extent, in order.

    def allocate(self, group: int) -> Page | None:
        if self._gaps[group]:
            return Page(group, self._gaps[group].pop(0))
        used = sum(extent * one.page_bytes for extent, one in zip(self.extents, self.groups, strict=True))
        if used + self.groups[group].page_bytes > self._budget:
            return None
        self.extents[group] += 1
        return Page(group, self.extents[group] - 1)

    def free(self, page: Page) -> None:
        gaps = self._gaps[page.group]
        bisect.insort(gaps, page.number)
        while gaps and gaps[-1] == self.extents[page.group] - 1:
            self.extents[page.group] = gaps.pop()
