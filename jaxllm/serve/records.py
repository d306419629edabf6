"""What is kept of each request: one line in the log and its part in the metrics. Neither holds a client's text."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxllm.serve.async_engine import Submission
from jaxllm.serve.errors import log
from jaxllm.serve.query import Usage

HUNG_UP = 499  # nginx's status for a client that left first.
METHODS = ("GET", "POST", "OPTIONS")
POLLED_ROUTES = ("/health", "/metrics")
UNKNOWN = "-"


@dataclass
class Record:
    """It is filled in on the way through the server, and found with `record_of`."""

    method: str
    route: str
    status: int = HUNG_UP  # For a stream that fails, the status that the error would have had.
    key_number: int | None = None  # Which of the server's keys, from 1.
    submission: Submission | None = None
    usage: Usage | None = None
    arrived_at: float = field(default_factory=time.monotonic)
    seconds: float = 0

    @property
    def seconds_to_first_token(self) -> float | None:
        if self.submission is None or self.submission.first_token_at is None:
            return None
        return self.submission.first_token_at - self.arrived_at

    @property
    def tokens_per_second(self) -> float | None:
        """Of one choice, after its first token."""
        if self.submission is None or self.usage is None or self.seconds_to_first_token is None:
            return None
        later_tokens = self.usage.generated / len(self.submission.requests) - 1
        seconds = self.seconds - self.seconds_to_first_token
        return later_tokens / seconds if later_tokens > 0 and seconds > 0 else None

    def log_line(self) -> str:
        words = [self.method, self.route, str(self.status), f"seconds={self.seconds:.3f}"]
        if self.key_number is not None:
            words.append(f"key={self.key_number}")
        if self.usage is not None:
            words += [f"prompt={self.usage.prompt}", f"cached={self.usage.cached}", f"generated={self.usage.generated}"]
        if self.seconds_to_first_token is not None:
            words.append(f"ttft={self.seconds_to_first_token:.3f}")
        return " ".join(words)


def record_of(scope: Scope) -> Record:
    return scope["jaxllm.record"]


@dataclass
class Recorder:
    """The outermost middleware, so that it sees refusals too."""

    app: ASGIApp
    route_of: Callable[[str], str | None]  # A URL may hold anything, so only the name of its route is kept.
    observe: Callable[[Record], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in METHODS else UNKNOWN
        record = scope["jaxllm.record"] = Record(method, self.route_of(scope["path"]) or UNKNOWN)

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self.app(scope, receive, send_and_record)
        finally:
            record.seconds = time.monotonic() - record.arrived_at
            self.observe(record)
            if not (record.route in POLLED_ROUTES and record.status == 200):
                log.info("%s", record.log_line())
