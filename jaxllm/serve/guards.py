"""What a request must pass before it is parsed: the key, the host name, the content type and the size."""

import asyncio
import hmac
import ipaddress
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from jaxllm.serve.errors import ApiError, reported

MAX_BODY = 4 << 20
BODY_SECONDS = 60


@dataclass
class Guard:
    """Wraps the routes. It also answers for whatever they raise, so that uvicorn never logs a message."""

    app: ASGIApp
    api_key: str | None
    loopback_name: str | None  # The name that the server was bound by, if that is a loopback address.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check(scope["path"], Headers(scope=scope))
            await self.app(scope, receive, send)
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = reported(error)
            await JSONResponse(refusal.body, refusal.status, refusal.headers)(scope, receive, send)

    def _check(self, path: str, headers: Headers) -> None:
        if self.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if path != "/health" and not (matches and scheme.lower() == "bearer"):
                message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
                raise ApiError(401, message, code="invalid_api_key")
        elif self.loopback_name:  # A web page can point a name of its own at 127.0.0.1.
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
