"""The routes, and the middleware around them."""

import asyncio
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from jaxllm.engine.model import Model
from jaxllm.serve.answer import Answer
from jaxllm.serve.async_engine import AsyncEngine
from jaxllm.serve.bodies import GENERATION_ROUTES, LOOKUP_ROUTES
from jaxllm.serve.errors import ApiError, bad_request
from jaxllm.serve.guards import Access, Guard, json_body
from jaxllm.serve.metrics import Metrics
from jaxllm.serve.protocols.base import Json
from jaxllm.serve.query import context_length
from jaxllm.serve.records import Recorder

POST_ROUTES = (*GENERATION_ROUTES, *LOOKUP_ROUTES)
GET_ROUTES = ("/v1/models", "/health", "/metrics")


def create_app(model: Model, engine: AsyncEngine, draft: Any, access: Access, loopback_name: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    metrics = Metrics(model.engine)
    card = {"id": model.name, "object": "model", "created": int(time.time()), "owned_by": "jaxllm"}
    card |= dict.fromkeys(("max_model_len", "context_length"), context_length(model))  # vLLM's name and OpenRouter's.

    async def generate(request: Request) -> Response:
        body = GENERATION_ROUTES[request.scope["path"]].parse(await json_body(request))
        return Answer(engine, body.query, lambda: body.reply(model, body.requests(model, draft, request.auth)))

    async def look_up(request: Request) -> Response:
        body = LOOKUP_ROUTES[request.scope["path"]].parse(await json_body(request))
        try:
            return await asyncio.to_thread(lambda: JSONResponse(body.answer(model)))
        except ValueError as mistake:
            raise bad_request(mistake) from None

    for path in GENERATION_ROUTES:
        app.post(path)(generate)
    for path in LOOKUP_ROUTES:
        app.post(path)(look_up)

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
        return {"status": "ok", "sequences": engine.sequences}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(404)
    @app.exception_handler(405)
    async def no_route(request: Request, error: HTTPException) -> Response:
        routes = f"POST {', '.join(POST_ROUTES)}, and GET {', '.join(GET_ROUTES)}"
        refusal = ApiError(error.status_code, f"there is no such route; the server has {routes}")
        return JSONResponse(refusal.body_at(request.scope["path"]), refusal.status, error.headers)

    # From the inside out. A browser's preflight carries no key, and a page must be able to read a refusal.
    app.add_middleware(Guard, access.keys, loopback_name)
    if access.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    app.add_middleware(Recorder, _route_of, metrics.observe)
    return app


def _route_of(path: str) -> str | None:
    if path.startswith("/v1/models/"):
        return "/v1/models/NAME"
    return path if path in POST_ROUTES or path in GET_ROUTES else None
