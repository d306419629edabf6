"""The listening socket, uvicorn and the signals."""

import asyncio
import logging
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import jax
import uvicorn

from jaxllm.engine.model import Model
from jaxllm.engine.warmup import check_draft, warm_up
from jaxllm.serve.app import create_app
from jaxllm.serve.async_engine import AsyncEngine
from jaxllm.serve.errors import log
from jaxllm.serve.guards import Access, is_loopback

STALL_SECONDS = 30  # A client that takes none of its reply for so long is dropped.
STALL_SECONDS_AT_EXIT = 2
STALL_CHECK_SECONDS = 0.25


class _Backlog(NamedTuple):
    """The bytes that wait for a client to read, and since when there have been just so many."""

    size: int
    since: float


def run(model: Model, host: str, port: int, access: Access, draft: Any, warms_up: bool) -> None:
    if model.tokenizer is None:
        raise ValueError("the server needs a tokenizer, and this model has none; put tokenizer.json in its folder")
    if jax.process_count() > 1:
        raise ValueError("the server runs in one process; load the model on a mesh of one host")
    check_draft(model, draft)
    with _listen(host, port) as listener:  # First, so that a port that is taken is reported without a wait.
        if warms_up:
            print("Compiling the usual programs...", file=sys.stderr, flush=True)
            warm_up(model, draft)
        address, port = listener.getsockname()[:2]
        engine = AsyncEngine(model.engine)
        app = create_app(model, engine, draft, access, host if is_loopback(address) else None)
        # uvicorn's own access log has whole URLs, which may hold anything.
        config = uvicorn.Config(app, lifespan="off", ws="none", access_log=False, log_level="warning")
        with _logging_to_stderr():
            _Server(config, engine, _banner(model, address, port, access)).run([listener])


def _banner(model: Model, address: str, port: int, access: Access) -> str:
    url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
    lines = [f"Serving {model.name} at {url}"]
    if not access.keys and not is_loopback(address):
        lines.append("Warning: there is no API key, so anyone who can reach this address can use the model.")
    if not access.keys and "*" in access.cors_origins:
        lines.append("Warning: there is no API key and every origin is allowed, so any web page can use the model.")
    return "\n".join(lines)


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """A program that has given the server's logger a level or a handler keeps its own."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    if not log.hasHandlers():
        log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def _listen(host: str, port: int) -> socket.socket:
    if type(port) is not int or not 0 <= port < 2**16:
        raise ValueError(f"port is {port!r}, but must be an integer in [0, 65535]")
    if not host:  # To a socket that means every interface.
        raise ValueError("host is empty; give 127.0.0.1 for this machine, or 0.0.0.0 for every interface")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise ValueError(f"cannot listen on {host} port {port}: {cause}; choose another port or host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it. Events are small.
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, engine: AsyncEngine, banner: str) -> None:
        super().__init__(config)
        self._engine, self._banner = engine, banner

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        watcher = asyncio.create_task(self._drop_stalled_readers())
        try:
            with self._engine.running():  # The engine calls into the loop, so it must end first.
                await super().serve(sockets)
        finally:
            watcher.cancel()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(self._banner, file=sys.stderr, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal lets requests finish, and the second drops them. Unlike uvicorn's, neither kills."""
        if self.should_exit:
            self._loop.call_soon_threadsafe(self._hang_up)
        self.should_exit = True

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    async def _drop_stalled_readers(self) -> None:
        """A timeout on `send` would not do: closing a connection also waits until its client has read everything."""
        backlogs: dict[asyncio.Transport, _Backlog] = {}
        while True:
            await asyncio.sleep(STALL_CHECK_SECONDS)
            now = time.monotonic()
            patience = STALL_SECONDS_AT_EXIT if self.should_exit else STALL_SECONDS
            earlier, backlogs = backlogs, {}
            for transport in [connection.transport for connection in self.server_state.connections]:
                size = transport.get_write_buffer_size()
                is_stuck = size > 0 and transport in earlier and earlier[transport].size == size
                backlogs[transport] = earlier[transport] if is_stuck else _Backlog(size, now)
                if now - backlogs[transport].since > patience:
                    transport.abort()
