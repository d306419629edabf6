"""The listening socket, uvicorn and the signals."""

import asyncio
import socket
import sys
import time
from types import FrameType
from typing import NamedTuple

import jax
import uvicorn

from jaxllm.engine.model import Model
from jaxllm.serve.app import create_app
from jaxllm.serve.guards import Guard, is_loopback
from jaxllm.serve.pump import Pump

STALL_SECONDS = 30  # A client that takes none of its reply for so long is dropped.
STALL_SECONDS_AT_EXIT = 2
STALL_CHECK_SECONDS = 0.25


class _Backlog(NamedTuple):
    """The bytes that wait for a client to read, and since when there have been just so many."""

    size: int
    since: float


def run(model: Model, host: str, port: int, api_key: str | None) -> None:
    if model.tokenizer is None:
        raise ValueError("the server needs a tokenizer, and this model has none; put tokenizer.json in its folder")
    if jax.process_count() > 1:
        raise ValueError("the server runs in one process; load the model on a mesh of one host")
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise ValueError("the API key is empty or has spaces around it; give another, or leave it out")
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        pump = Pump(model.engine)
        app = create_app(model, pump)
        app.add_middleware(Guard, api_key, host if is_loopback(address) else None)
        # No access log: a URL may hold anything.
        config = uvicorn.Config(app, lifespan="off", ws="none", access_log=False, log_level="warning")
        url = f"http://[{address}]:{port}/v1" if ":" in address else f"http://{address}:{port}/v1"
        banner = f"Serving {model.name} at {url}"
        if not api_key and not is_loopback(address):
            banner += "\nWarning: there is no API key, so anyone who can reach this address can use the model."
        _Server(config, pump, banner).run([listener])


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
    def __init__(self, config: uvicorn.Config, pump: Pump, banner: str) -> None:
        super().__init__(config)
        self._pump, self._banner = pump, banner

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        watcher = asyncio.create_task(self._drop_stalled_readers())
        try:
            with self._pump.running():  # The pump calls into the loop, so it must end first.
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
