"""`jaxllm serve`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from jaxllm.cli.options import Loading


def serve(
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar="JAXLLM_API_KEY", help="The key that clients need.")] = None,
    loading: Loading,
) -> None:
    """Serve a model over OpenAI's protocol."""
    if missing := [name for name in ("fastapi", "uvicorn") if find_spec(name) is None]:
        raise ValueError(f'serving needs {" and ".join(missing)}; in the checkout, run pip install ".[serve]"')
    if api_key == "":
        raise ValueError("--api-key is empty; give a key, or leave the flag out to serve without one")
    from jaxllm.serve import serve

    serve(loading.load(), host=host, port=port, api_key=api_key)
