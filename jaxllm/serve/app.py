"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterable, Callable
from contextlib import aclosing
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxllm.engine.model import Model
from jaxllm.serve.bodies import Body, ChatBody, CompletionBody
from jaxllm.serve.errors import ApiError, reported
from jaxllm.serve.guards import json_body
from jaxllm.serve.pump import News, Pump
from jaxllm.serve.replies import ChatReply, CompletionReply, Json, Reply

ROUTES = "POST /v1/chat/completions, POST /v1/completions, GET /v1/models and GET /health"
EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def create_app(model: Model, pump: Pump) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "jaxllm"}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = ChatBody.parse(await json_body(request))
        return Answer(pump, body, partial(ChatReply, model, body))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = CompletionBody.parse(await json_body(request))
        return Answer(pump, body, partial(CompletionReply, model, body))

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        if name != model.name:
            raise ApiError(404, f"this server has only the model {model.name}", "model", "model_not_found")
        return card

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok", "sequences": pump.sequences}

    @app.exception_handler(404)
    @app.exception_handler(405)
    async def no_route(request: Request, error: HTTPException) -> Response:
        refusal = ApiError(error.status_code, f"there is no such route; the server has {ROUTES}")
        return JSONResponse(refusal.body, refusal.status, error.headers)

    return app


class Answer(Response):
    """Generates while it is being sent, and stops as soon as the client hangs up, streaming or not."""

    def __init__(self, pump: Pump, body: Body, prepare: Callable[[], Reply]) -> None:
        super().__init__()
        self._pump, self._prepare, self._sequences = pump, prepare, len(body.prompts) * body.copies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._pump.room_for(self._sequences):
            reply = await asyncio.to_thread(self._prepare)
            hung_up = asyncio.ensure_future(receive())  # The body has been read, so only a disconnect can come.
            try:
                async with aclosing(self._pump.pieces(reply.requests, reply.streamed, hung_up)) as steps:
                    if reply.streamed:
                        await _stream(reply, steps, send)
                    else:
                        ended = {request: pieces async for news in steps for request, pieces in news.items()}
                        response = await asyncio.to_thread(_whole, reply, ended)  # Long with many logprobs.
                        await response(scope, receive, send)
            finally:
                hung_up.cancel()


def _whole(reply: Reply, ended: News) -> Response:
    choices = [reply.choice(request, ended[request]) for request in reply.requests]
    return JSONResponse(reply.with_usage([choice for choice in choices if choice]))


async def _stream(reply: Reply, steps: AsyncIterable[News], send: Send) -> None:
    async def write(events: list[Json], end: str = "") -> None:
        # ASCII only: some clients split lines at Unicode's other line breaks too.
        if text := "".join([f"data: {json.dumps(event, separators=(',', ':'))}\n\n" for event in events]) + end:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})

    await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
    try:
        await write([reply.chunk(choice) for choice in reply.opening()])
        async for news in steps:
            await write([reply.chunk(choice) for one in news.items() if (choice := reply.choice(*one))])
        last = [reply.with_usage([])] if reply.streams_usage else []
    except ClientDisconnect:
        raise
    except Exception as error:  # The status has been sent, so the error goes in an event.
        last = [reported(error).body]
    await write(last, "data: [DONE]\n\n")
