"""An HTTP server that speaks OpenAI's protocol."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxllm.engine.model import Model


def require_extra() -> None:
    if missing := [name for name in ("fastapi", "uvicorn") if find_spec(name) is None]:
        raise ValueError(f"serving needs the serve extra; install it with: pip install {' '.join(missing)}")


def serve(model: "Model", host: str = "127.0.0.1", port: int = 8000, api_key: str | None = None) -> None:
    """Answer requests until SIGTERM or Ctrl-C, then let the running ones finish. Port 0 picks a free port."""
    require_extra()
    from jaxllm.serve.process import run

    run(model, host, port, api_key)
