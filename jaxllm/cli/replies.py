"""Prints a reply as it comes, and times it."""

import contextlib
import time
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

from jaxllm.cli.console import show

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


def follow(pieces: "Generator[Piece, None, None]", shown: bool = True) -> "tuple[Generation, float | None]":
    """The whole reply, and its tokens per second from the first piece on. A reply of one piece has no rate."""
    decoding, tokens = Stopwatch(), 0
    try:
        piece = next(pieces)
        while True:
            if shown and piece.text:
                show(piece.text)
            if piece.generation:
                return piece.generation, tokens / decoding.seconds if tokens and decoding.seconds else None
            with decoding.running():
                piece = next(pieces)
            tokens += len(piece.tokens)
    finally:
        pieces.close()
        if shown:
            show("\n")
