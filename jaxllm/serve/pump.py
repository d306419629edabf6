"""The thread that keeps the engine running, and the way that its results reach the event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect

from jaxllm.engine.engine import Engine
from jaxllm.engine.request import Request
from jaxllm.engine.results import Piece
from jaxllm.serve.errors import ApiError, reported
from jaxllm.text.grammar import GrammarError

MAX_QUEUE = 256  # Sequences that may wait for a place in the batch.
GATHER_SECONDS = 0.05

News = dict[Request, list[Piece]]


class Pump:
    """The public methods run on the event loop."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.sequences = 0  # Accepted and not yet answered.
        self._submitted: set[Request] = set()  # Someone is waiting for each of these.
        self._work = threading.Event()
        self._closing = False

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._drive, name="jaxllm-pump")  # A daemon inside JAX would abort at exit.
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._work.set()
            thread.join()

    @contextmanager
    def room_for(self, sequences: int) -> Iterator[None]:
        if sequences > MAX_QUEUE:
            raise ApiError(400, f"the request asks for {sequences} choices; split it into ones of {MAX_QUEUE} at most")
        if self.sequences + sequences > self.engine.max_batch + MAX_QUEUE:
            raise ApiError(429, f"the queue of {MAX_QUEUE} sequences is full; try again soon", code="queue_full")
        self.sequences += sequences
        try:
            yield
        finally:
            self.sequences -= sequences

    async def pieces(
        self, requests: list[Request], streamed: bool, hung_up: asyncio.Future[Any]
    ) -> AsyncGenerator[News, None]:
        """Runs the requests. Gives the pieces that each has gained: once a step if streamed, or else when it ends."""
        loop, progress = asyncio.get_running_loop(), asyncio.Event()
        given = dict.fromkeys(requests, 0)  # How many pieces of each unfinished request.

        def wake(request: Request) -> None:
            if streamed or request.finished:
                loop.call_soon_threadsafe(progress.set)

        def cancel(_: object = None) -> None:
            for request in given:
                request.cancel()
            progress.set()

        for request in requests:
            request.streamed, request.on_progress = streamed, partial(wake, request)
        hung_up.add_done_callback(cancel)  # Also while this generator is suspended, behind a slow reader.
        self._submitted.update(requests)
        self.engine.submit(requests)
        self._work.set()
        try:
            while given:
                if hung_up.done():
                    raise ClientDisconnect
                progress.clear()
                if news := _take(given, streamed):
                    yield news
                else:
                    await progress.wait()
        finally:
            cancel()
            self._submitted.difference_update(requests)

    def _drive(self) -> None:
        while not self._closing:
            self._work.wait()
            self._work.clear()
            self._gather()
            try:
                self.engine.run_until(lambda: self._closing or self.engine.idle)
            except BaseException as error:  # The engine could not tell whose fault it was.
                self._fail_all(reported(error))

    def _fail_all(self, error: ApiError) -> None:
        for request in self._submitted.copy():
            request.fail(error)
            request.report_progress()

    def _gather(self) -> None:
        """Requests that arrived together are prefilled together. A lone one does not wait."""
        expected, deadline = min(self.sequences, self.engine.max_batch), time.monotonic() + GATHER_SECONDS
        while 0 < len(self.engine.arrivals) < expected and time.monotonic() < deadline:
            time.sleep(0.001)
            expected = min(self.sequences, self.engine.max_batch)


def _take(given: dict[Request, int], streamed: bool) -> News:
    news = {}
    for request, count in list(given.items()):
        if isinstance(request.error, GrammarError):
            raise ApiError(400, str(request.error))
        if request.error:
            raise reported(request.error)
        if (streamed or request.finished) and (pieces := request.pieces[count:]):
            news[request] = pieces
            given[request] += len(pieces)
            if pieces[-1].finish_reason:
                del given[request]
    return news
