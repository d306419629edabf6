"""What Responses and Messages share: a reply is a list of blocks, each of which opens, grows and closes in turn."""

import itertools
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxllm.engine.model import Model
from jaxllm.engine.request import Request
from jaxllm.engine.results import Piece
from jaxllm.serve.protocols.base import Json, Reply

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    text: str = ""  # For a call, the JSON of its arguments.
    is_cut: bool = False  # The budget ran out inside it.


class Fragment(NamedTuple):
    kind: Kind
    text: str
    call_index: int | None = None
    call_id: str | None = None  # These two come with a call's first fragment.
    name: str | None = None


class BlocksReply(Reply):
    def __init__(self, model: Model, requests: list[Request]) -> None:
        super().__init__(model, requests)
        (self.request,) = requests
        self.blocks: list[Block] = []
        self._open: tuple[Kind, int | None] | None = None  # The kind and call index of the last block.
        self._whole_calls: set[str] = set()  # Their ids.

    @abstractmethod
    def opening_events(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def delta_event(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closing_events(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def summary(self) -> Json:
        """The whole reply, from its blocks."""

    def whole(self) -> Json:
        self.events(self.request, self.request.pieces)
        # A client would run half a call. In a stream it has been sent, and the reason for the end says that it was cut.
        self.blocks = [block for block in self.blocks if not (block.kind == "call" and block.is_cut)]
        return self.summary()

    def events(self, request: Request, pieces: list[Piece]) -> list[Json]:
        self._whole_calls.update(call.id for piece in pieces for call in piece.tool_calls)
        events = []
        fragments = (fragment for piece in pieces for fragment in _fragments(piece))
        for key, run in itertools.groupby(fragments, lambda fragment: (fragment.kind, fragment.call_index)):
            first, *rest = run
            if key != self._open:
                events += self._close_last_block()
                self._open = key
                self.blocks.append(Block(first.kind, len(self.blocks), first.call_id or "", first.name or ""))
                events += self.opening_events(self.blocks[-1])
            if text := "".join([first.text, *(fragment.text for fragment in rest)]):
                self.blocks[-1].text += text
                events.append(self.delta_event(self.blocks[-1], text))
        if reason := pieces[-1].finish_reason:
            events += self._close_last_block(out_of_tokens=reason == "length")
        return events

    def _close_last_block(self, out_of_tokens: bool = False) -> list[Json]:
        if not self.blocks:
            return []
        block = self.blocks[-1]
        block.is_cut = block.call_id not in self._whole_calls if block.kind == "call" else out_of_tokens
        return self.closing_events(block)


def _fragments(piece: Piece) -> Iterator[Fragment]:
    """In the reply's order. One token can end a call, add text and open another call."""
    calls = [Fragment("call", part.arguments, part.index, part.id, part.name) for part in piece.call_deltas]
    continued = list(itertools.takewhile(lambda fragment: fragment.name is None, calls))
    yield from continued
    if piece.reasoning:
        yield Fragment("reasoning", piece.reasoning)
    if piece.text:
        yield Fragment("text", piece.text)
    yield from calls[len(continued) :]
