"""The listening socket, uvicorn and the signals."""

import asyncio
import socket
import sys
from types import FrameType

import jax
import uvicorn

from jaxllm.engine.model import Model
from jaxllm.serve.app import create_app
from jaxllm.serve.guards import Guard, is_loopback
from jaxllm.serve.pump import Pump


def run(model: Model, host: str, port: int, api_key: str | None) -> None:
    if model.tokenizer is None:
        raise ValueError("the server needs a tokenizer, and this model has none; put tokenizer.json in its folder")
    if jax.process_count() > 1:
        raise ValueError("the server runs in one process; load the model on a mesh of one host")
    if api_key is not None and not (api_key and api_key == api_key.strip()):
        raise ValueError("the API key is empty or has spaces around it; give another, or leave it out")
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        pump = Pump(model.scheduler)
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
        with self._pump.running():  # The pump calls into the loop, so it must end first.
            await super().serve(sockets)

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
