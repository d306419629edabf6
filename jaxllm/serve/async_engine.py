"""The engine as the event loop sees it: a bounded queue, a thread that has steps taken, and streams of pieces."""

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
# Each write to a client takes the GIL and a core from the engine. So after one, a stream pauses for this long times
# the number of open streams, and its next event holds more tokens.
PAUSE_SECONDS_A_STREAM, MAX_PAUSE_SECONDS = 0.01, 0.15

NewPieces = dict[Request, list[Piece]]


class Submission:
    """One client's requests, and how far their pieces have been read. Create it on the event loop."""

    def __init__(self, requests: list[Request], streamed: bool) -> None:
        self.requests, self.streamed = requests, streamed
        self.first_token_at: float | None = None  # By `time.monotonic`.
        self.unread = dict.fromkeys(requests, 0)  # Where the new pieces start, for each request that has not ended.
        self._loop = asyncio.get_running_loop()
        self._progress = asyncio.Event()
        self._wakes_for_pieces = streamed
        for request in requests:
            request.streamed = streamed
            request.on_progress = partial(self._notify, request)

    def take(self) -> NewPieces:
        """The pieces since the last call. Unless they are streamed, a request's come together, when it has ended."""
        self._progress.clear()
        self._wakes_for_pieces = self.streamed
        new = {}
        for request, start in list(self.unread.items()):
            if isinstance(request.error, GrammarError):
                raise ApiError(400, str(request.error))
            if request.error:
                raise reported(request.error)
            if (self.streamed or request.finished) and (pieces := request.pieces[start:]):
                new[request] = pieces
                self.unread[request] += len(pieces)
                if pieces[-1].finish_reason:
                    del self.unread[request]
        return new

    async def wait(self) -> None:
        """Until there is something to take."""
        await self._progress.wait()

    async def pause(self, seconds: float) -> None:
        """Let pieces pile up, unless a request ends meanwhile."""
        self._wakes_for_pieces = False
        timer = self._loop.call_later(seconds, self._progress.set)
        await self._progress.wait()
        timer.cancel()

    def cancel(self) -> None:
        for request in self.unread:
            request.cancel()
        self._progress.set()

    def _notify(self, request: Request) -> None:
        """Runs on the engine's thread."""
        if self.first_token_at is None and request.pieces:
            self.first_token_at = time.monotonic()
        if request.finished or (self._wakes_for_pieces and request.pieces):
            self._loop.call_soon_threadsafe(self._progress.set)


class AsyncEngine:
    """The public methods run on the event loop."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.sequences = 0  # Accepted and not yet answered.
        self._submissions: set[Submission] = set()
        self._has_work = threading.Event()
        self._closing = False

    @contextmanager
    def running(self) -> Iterator[None]:
        # Not a daemon: one that is inside JAX would abort the process at exit.
        thread = threading.Thread(target=self._run_engine, name="jaxllm-server")
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._has_work.set()
            thread.join()

    @contextmanager
    def reserve(self, sequences: int) -> Iterator[None]:
        """Hold places in the queue, or refuse."""
        if sequences > MAX_QUEUE:
            raise ApiError(400, f"the request asks for {sequences} choices; split it into ones of {MAX_QUEUE} at most")
        if self.sequences + sequences > self.engine.max_batch + MAX_QUEUE:
            raise ApiError(429, f"the queue of {MAX_QUEUE} sequences is full; try again soon", code="queue_full")
        self.sequences += sequences
        try:
            yield
        finally:
            self.sequences -= sequences

    async def generate(self, submission: Submission, hung_up: asyncio.Future[Any]) -> AsyncGenerator[NewPieces, None]:
        """Runs the requests, and gives their pieces as they come."""
        hung_up.add_done_callback(lambda _: submission.cancel())  # Also while this waits behind a slow reader.
        self._submissions.add(submission)
        self.engine.submit(submission.requests)
        self._has_work.set()
        try:
            while submission.unread:
                if hung_up.done():
                    raise ClientDisconnect
                new = submission.take()
                if not new:
                    await submission.wait()
                    continue
                yield new
                if submission.streamed and submission.unread:
                    await submission.pause(min(PAUSE_SECONDS_A_STREAM * len(self._submissions), MAX_PAUSE_SECONDS))
        finally:
            submission.cancel()
            self._submissions.remove(submission)

    def _run_engine(self) -> None:
        while not self._closing:
            self._has_work.wait()
            self._has_work.clear()
            self._gather()
            try:
                self.engine.run_until(lambda: self._closing or self.engine.idle)
            except BaseException as error:  # The engine could not tell whose fault it was.
                self._fail_all(reported(error))

    def _fail_all(self, error: ApiError) -> None:
        for submission in self._submissions.copy():
            for request in submission.requests:
                request.fail(error)
                request.report_progress()

    def _gather(self) -> None:
        """Requests that arrived together are prefilled together. A lone one does not wait."""
        deadline = time.monotonic() + GATHER_SECONDS
        while 0 < len(self.engine.arrivals) < min(self.sequences, self.engine.max_batch):
            if time.monotonic() > deadline:
                return
            time.sleep(0.001)
