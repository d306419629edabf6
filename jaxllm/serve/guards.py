"""What a request must pass before it is parsed: the key, the host name, the content type and the size."""

import asyncio
import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxllm.serve.errors import ApiError, reported
from jaxllm.serve.records import HUNG_UP, record_of

MAX_BODY = 4 << 20
BODY_SECONDS = 60
ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^\s/*?#@A-Z]+")  # As browsers write it: in lower case, with no path.


@dataclass(frozen=True)
class Access:
    """Who may use the server."""

    keys: list[str] = field(repr=False)
    cors_origins: list[str]

    @classmethod
    def create(cls, api_key: str | Sequence[str] | None, cors_origins: str | Sequence[str]) -> Self:
        keys = api_key.splitlines() if isinstance(api_key, str) else list(api_key or ())
        if api_key is not None and not (keys and all(key and key == key.strip() for key in keys)):
            raise ValueError("the API key is empty or has spaces around it; give another, or leave it out")
        origins = [cors_origins] if isinstance(cors_origins, str) else list(cors_origins)
        for origin in origins:
            if not ORIGIN.fullmatch(origin):
                raise ValueError(f"the CORS origin {origin!r} would match no page; write it as http://localhost:3000")
        return cls(keys, origins)


@dataclass
class Guard:
    """Wraps the routes. It also answers for whatever they raise, so that uvicorn never logs a message."""

    app: ASGIApp
    keys: list[str] = field(repr=False)
    loopback_name: str | None  # The name that the server was bound by, if that is a loopback address.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, record = Headers(scope=scope), record_of(scope)
        scope["auth"] = None  # The client's key, which routes read as `request.auth`.
        try:
            if not self.keys:
                self._check_host(headers)
            elif scope["path"] != "/health":
                scope["auth"] = self._checked_key(headers)
                record.key_number = self.keys.index(scope["auth"]) + 1
            await self.app(scope, receive, send)
        except ClientDisconnect:
            record.status = HUNG_UP
        except Exception as error:
            refusal = reported(error)
            await JSONResponse(refusal.body_at(scope["path"]), refusal.status, refusal.headers)(scope, receive, send)

    def _checked_key(self, headers: Headers) -> str:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offers = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for offer in offers:
            for key in self.keys:
                if hmac.compare_digest(offer.strip().encode("latin-1"), key.encode()):
                    return key
        message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY' or as 'X-Api-Key: KEY'"
        raise ApiError(401, message, code="invalid_api_key")

    def _check_host(self, headers: Headers) -> None:
        """A web page can point a name of its own at 127.0.0.1."""
        if self.loopback_name is None:
            return
        host = headers.get("host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name not in ("localhost", self.loopback_name.lower()) and not is_loopback(name):
            raise ApiError(403, "the Host header is not this machine; use localhost, or give the server an API key")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


async def json_body(request: Request) -> bytearray:
    # Browsers let any page post other types anywhere, but ask the server before they post JSON.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "the body must be JSON; send it with 'Content-Type: application/json'")
    too_large = ApiError(413, f"the body is larger than {MAX_BODY >> 20} MiB; send less", code="request_too_large")
    if int(request.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY:
                    raise too_large
    except TimeoutError:
        raise ApiError(408, f"the body did not arrive within {BODY_SECONDS} seconds; send it again") from None
    return body
