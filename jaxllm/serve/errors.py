"""Errors in OpenAI's form."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

log = logging.getLogger("jaxllm.serve")


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @property
    def body(self) -> dict[str, Any]:
        kind = {429: "rate_limit_error", 500: "server_error"}.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


def reported(error: BaseException) -> ApiError:
    """What to tell the client. A fault of the server's is logged too, without its message, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error
    log.error(
        "%s while answering a request\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    cause = str(error) if type(error) is ValueError else f"{type(error).__name__}; see the server's log"
    return ApiError(500, f"the server failed on this request: {cause}")
