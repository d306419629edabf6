"""An HTTP server that speaks OpenAI's and Anthropic's protocols."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxllm.engine.model import Model


def require_extra() -> None:
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise ValueError(f"serving needs the serve extra; install it with: pip install {' '.join(missing)}")


def serve(
    model: "Model",
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | Sequence[str] | None = None,
    *,
    cors_origins: str | Sequence[str] = (),
    draft: "Model | str | None" = None,
    warm_up: bool = True,
) -> None:
    """Answer requests until SIGTERM or Ctrl-C, then let the running ones finish.

    Port 0 picks a free port. `api_key` is a list of keys, or a string with one on each line. `draft` is the setting
    of `generate`. With `warm_up`, the usual programs are compiled before the first request is taken.
    """
    require_extra()
    from jaxllm.serve.guards import Access
    from jaxllm.serve.process import run

    run(model, host, port, Access.create(api_key, cors_origins), draft, warm_up)
