"""`jaxllm serve`."""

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
    from jaxllm.serve import require_extra, serve

    require_extra()
    if api_key == "":
        raise ValueError("--api-key is empty; give a key, or leave the flag out to serve without one")
    serve(loading.load(), host=host, port=port, api_key=api_key)
