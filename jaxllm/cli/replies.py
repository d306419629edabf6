"""Prints a reply as it comes, and times it."""

import contextlib
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import typer

from jaxllm.cli import compiling
from jaxllm.cli.console import show
from jaxllm.text.terminal import printable

if TYPE_CHECKING:
    from jaxllm import Generation, Piece


class Stopwatch:
    """Adds up the time spent inside it, less JAX's tracing and compiling."""

    def __init__(self) -> None:
        self.seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Generator[None, None, None]:
        from jax import monitoring

        spans: list[tuple[float, float]] = []

        def record(event: str, start_time: float, end_time: float, **_: Any) -> None:
            if "/compile/" in event:
                spans.append((start_time, end_time))

        monitoring.register_event_time_span_listener(record)
        resumed = time.time()  # The clock of JAX's spans.
        try:
            yield
        finally:
            monitoring.unregister_event_time_span_listener(record)
        for start, end in [*sorted(spans), (time.time(), 0)]:  # Spans nest.
            self.seconds += max(start - resumed, 0)
            resumed = max(resumed, end)


def show_reasoning(text: str) -> None:
    """It is no result, so it goes to stderr. A terminal shows it dimmed."""
    if text:
        typer.secho(printable(text), dim=True, err=True, nl=False)


def cut_off(replies: "list[Generation]") -> str:
    """A remark, if a limit ended any of them."""
    cut = [reply for reply in replies if reply.finish_reason == "length"]
    if any(reply.reasoning and not reply.text for reply in cut):
        return "(length limit reached before the answer; raise --max-new-tokens, or set --max-reasoning-tokens)"
    return "(length limit reached)" if cut else ""


def follow(pieces: "Generator[Piece, None, None]", shown: bool = True) -> "tuple[Generation, float | None]":
    """The whole reply, and its tokens per second from the first piece on. A reply of one piece has no rate."""
    decoding, tokens = Stopwatch(), 0
    is_reasoning = False
    try:
        with compiling.noticing():
            piece = next(pieces)
        while True:
            if shown and piece.reasoning:
                show_reasoning(piece.reasoning)
                is_reasoning = True
            if shown and piece.text:
                show_reasoning("\n\n" if is_reasoning else "")
                show(piece.text)
                is_reasoning = False
            if piece.generation:
                return piece.generation, tokens / decoding.seconds if tokens and decoding.seconds else None
            with decoding.running():
                piece = next(pieces)
            tokens += len(piece.tokens)
    finally:
        pieces.close()
        show_reasoning("\n" if is_reasoning else "")
        if shown:
            show("\n")
