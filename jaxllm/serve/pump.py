"""The thread that drives the scheduler, and the way that its results reach the event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect

from jaxllm.engine.request import Request
from jaxllm.engine.results import Piece
from jaxllm.engine.scheduler import Scheduler
from jaxllm.serve.errors import ApiError

MAX_QUEUE = 256  # Sequences that may wait for a slot.
GATHER_SECONDS = 0.05

News = dict[Request, list[Piece]]


class Pump:
    """The public methods run on the event loop."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.sequences = 0  # Accepted and not yet answered.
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
        if self.sequences + sequences > self.scheduler.max_batch + MAX_QUEUE:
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
        self.scheduler.submit(requests)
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

    def _drive(self) -> None:
        scheduler = self.scheduler
        while not self._closing:
            self._work.wait()
            self._work.clear()
            self._gather()
            try:
                scheduler.run_until(lambda: self._closing or scheduler.idle)
            except BaseException as error:  # Such as a panic in a Rust library. Nobody may be left waiting.
                for request in list(scheduler.waiting):
                    request.fail(RuntimeError(type(error).__name__).with_traceback(error.__traceback__))
                    if request.on_progress:
                        request.on_progress()

    def _gather(self) -> None:
        """Requests that arrived together are prefilled together. A lone one does not wait."""
        scheduler, deadline = self.scheduler, time.monotonic() + GATHER_SECONDS
        while 0 < len(scheduler.waiting) < min(self.sequences, scheduler.max_batch) and time.monotonic() < deadline:
            time.sleep(0.001)


def _take(given: dict[Request, int], streamed: bool) -> News:
    news = {}
    for request, count in list(given.items()):
        if request.error:
            the_schemas_fault = request.grammar and type(request.error) is ValueError and "JSON" in str(request.error)
            raise ApiError(400, str(request.error)) if the_schemas_fault else request.error
        if (streamed or request.finished) and (pieces := request.pieces[count:]):
            news[request] = pieces
            given[request] += len(pieces)
            if pieces[-1].finish_reason:
                del given[request]
    return news
