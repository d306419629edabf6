"""Sends a reply, whole or as server-sent events, in any protocol."""

import asyncio
import json
from collections.abc import AsyncIterable, Callable
from contextlib import aclosing

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from jaxllm.serve.async_engine import AsyncEngine, NewPieces, Submission
from jaxllm.serve.errors import reported
from jaxllm.serve.protocols.base import Json, Reply
from jaxllm.serve.query import Query
from jaxllm.serve.records import Record, record_of

EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Answer(Response):
    """Generates while it is being sent, and stops as soon as the client hangs up, streaming or not."""

    def __init__(self, engine: AsyncEngine, query: Query, prepare: Callable[[], Reply]) -> None:
        super().__init__()
        self._engine, self._query, self._prepare = engine, query, prepare

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        with self._engine.reserve(self._query.sequences):
            reply = await asyncio.to_thread(self._prepare)
            record.submission = Submission(reply.requests, self._query.stream)
            hung_up = asyncio.ensure_future(receive())  # The body has been read, so only a disconnect can come.
            try:
                async with aclosing(self._engine.generate(record.submission, hung_up)) as updates:
                    if self._query.stream:
                        await _stream(reply, updates, send, record)
                    else:
                        async for _ in updates:
                            pass
                        response = await asyncio.to_thread(lambda: JSONResponse(reply.whole()))  # Long with logprobs.
                        await response(scope, receive, send)
            finally:
                hung_up.cancel()
                record.usage = reply.usage


async def _stream(reply: Reply, updates: AsyncIterable[NewPieces], send: Send, record: Record) -> None:
    async def write(text: str, more: bool = True) -> None:
        if text or not more:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": list(EVENT_HEADERS)})
    try:
        await write(_encoded(reply.first_events()))
        async for new in updates:
            await write("".join(_encoded(reply.events(request, pieces)) for request, pieces in new.items()))
        last = reply.last_events()
    except ClientDisconnect:
        raise
    except Exception as error:  # The status has been sent, so the error goes in an event.
        failure = reported(error)
        record.status = failure.status
        last = reply.error_events(failure)
    await write(_encoded(last) + reply.end_of_stream, more=False)


def _encoded(events: list[Json]) -> str:
    """An event with a type is named after it. The text is ASCII, since some clients split lines at U+2028 too."""
    lines = []
    for event in events:
        if "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {json.dumps(event, separators=(',', ':'))}\n\n")
    return "".join(lines)
