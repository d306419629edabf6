"""The prefix tree: which pages hold which tokens."""

import bisect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from jaxllm.config import PAGE
from jaxllm.engine.sequence import Page, TokenScore, shared_length

_by_tokens = attrgetter("tokens")


@dataclass(eq=False)
class Node:
    """A page's worth of tokens, or fewer in a leaf. It lives while it has a page, a state or a child."""

    tokens: tuple[int, ...]
    parent: "Node | None"
    children: list["Node"] = field(default_factory=list)  # In the order of their tokens.
    pages: dict[int, Page] = field(default_factory=dict)  # By group. Any may have been evicted.
    # Recurrent states, by the tokens between this node's end and them, which are fewer than a page.
    states: dict[tuple[int, ...], Page] = field(default_factory=dict)
    scores: dict[int, TokenScore] = field(default_factory=dict)  # By position, where someone has scored the token.

    def neighbours(self, tokens: tuple[int, ...]) -> list["Node"]:
        """The children on either side of `tokens`. No other has more in common with them."""
        index = bisect.bisect_left(self.children, tokens, key=_by_tokens)
        return self.children[max(index - 1, 0) : index + 1]


class PrefixTree:
    """An identity stands for all but the tokens that keys and values depend on. Each has a root of its own."""

    def __init__(self) -> None:
        self.node_of: dict[Page, Node] = {}
        self._roots: dict[Hashable, Node] = {}

    def match(self, identity: Hashable, tokens: list[int]) -> tuple[list[Node], int]:
        """The nodes along the longest prefix of `tokens` that the tree has, and its length."""
        node, path, length = self._root(identity), [], 0
        for chunk in _chunks(tokens):
            matches = [(_in_common(child.tokens, chunk), child) for child in node.neighbours(chunk)]
            common, node = max(matches, key=lambda match: match[0], default=(0, node))
            if common:
                path.append(node)
                length += common
            if common < PAGE:
                break
        return path, length

    def states(self, identity: Hashable, tokens: list[int]) -> dict[int, Page]:
        """The states after prefixes of `tokens`, by their lengths."""
        path, length = self.match(identity, tokens)
        found = {}
        for column, node in enumerate([self._root(identity), *path[: length // PAGE]]):
            for count in {len(rest) for rest in node.states}:
                rest = tuple(tokens[column * PAGE : column * PAGE + count])
                if len(rest) == count and rest in node.states:
                    found[column * PAGE + count] = node.states[rest]
        return found

    def insert(
        self,
        identity: Hashable,
        tokens: list[int],
        pages: dict[int, list[Page]],
        scores: dict[int, TokenScore],
        state: Page | None = None,
    ) -> list[Page]:
        """Note the pages, by column, that hold `tokens`, and the state after them, wherever the tree has none.

        Gives the pages that it let go of.
        """
        node, dropped = self._root(identity), []
        for column, chunk in enumerate(_chunks(tokens)):
            neighbours = node.neighbours(chunk)
            child = next((child for child in neighbours if child.tokens == chunk), None)
            if child is None:
                child = Node(chunk, node)
                bisect.insort(node.children, child, key=_by_tokens)
                for shorter in (one for one in neighbours if one.tokens == chunk[: len(one.tokens)]):
                    child.scores |= shorter.scores
                    dropped += [self.forget(page) for page in list(shorter.pages.values())]
            for page in pages.get(column, ()):
                if page.group not in child.pages:
                    self._attach(page, child)
            if scores:
                positions = range(column * PAGE, column * PAGE + len(chunk))
                child.scores |= {position: scores[position] for position in positions if position in scores}
            node = child
        rest = tuple(tokens[len(tokens) // PAGE * PAGE :])
        holder = node.parent if rest and node.parent else node
        if state and rest not in holder.states:
            holder.states[rest] = state
            self.node_of[state] = holder
        _prune(node)
        return [page for page in dropped if page not in self.node_of]

    def forget(self, page: Page) -> Page:
        node = self.node_of.pop(page)
        if node.pages.pop(page.group, None) is None:
            node.states = {rest: state for rest, state in node.states.items() if state != page}
        _prune(node)
        return page

    def _attach(self, page: Page, node: Node) -> None:
        node.pages[page.group] = page  # First, so that pruning the page's earlier node cannot reach this one.
        if page in self.node_of:
            self.forget(page)
        self.node_of[page] = node

    def _root(self, identity: Hashable) -> Node:
        return self._roots.setdefault(identity, Node((), None))


def _prune(node: Node) -> None:
    while node.parent and not node.pages and not node.states and not node.children:
        siblings = node.parent.children
        del siblings[bisect.bisect_left(siblings, node.tokens, key=_by_tokens)]
        node = node.parent


def _chunks(tokens: list[int]) -> Iterator[tuple[int, ...]]:
    return (tuple(tokens[start : start + PAGE]) for start in range(0, len(tokens), PAGE))


def _in_common(first: tuple[int, ...], second: tuple[int, ...]) -> int:
    return len(first) if first == second else shared_length(first, second)
