"""Errors, in the form that each protocol's clients read."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

from jaxllm.engine.prompts import PromptTooLong

log = logging.getLogger("jaxllm.serve")

OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error"}
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @property
    def openai_body(self) -> dict[str, Any]:
        kind = OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def body_at(self, path: str) -> dict[str, Any]:
        return self.anthropic_body if path.startswith("/v1/messages") else self.openai_body

    @property
    def headers(self) -> dict[str, str]:
        return {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status, {})


def bad_request(mistake: ValueError) -> ApiError:
    """For what the library raises while it checks a prompt and its settings."""
    code = "context_length_exceeded" if isinstance(mistake, PromptTooLong) else None
    return ApiError(400, str(mistake), code=code)


def reported(error: BaseException) -> ApiError:
    """What to tell the client. A fault of the server's is logged too, without its message, which may quote a prompt."""
    if isinstance(error, ApiError):
        return error
    log.error(
        "%s while answering a request\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    cause = str(error) if type(error) is ValueError else f"{type(error).__name__}; see the server's log"
    return ApiError(500, f"the server failed on this request: {cause}")
