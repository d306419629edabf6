"""`jaxllm serve`."""

import os
from typing import Annotated, Any

import typer

from jaxllm.cli.options import Loading, with_draft_model

KEY_VARIABLE = "JAXLLM_API_KEY"


def serve(
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    api_key: Annotated[
        list[str] | None, typer.Option(help=f"A key that clients need. Can be repeated, or set in {KEY_VARIABLE}.")
    ] = None,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="Let web pages of this origin use the server. Can be repeated.")
    ] = None,
    draft: Annotated[str | None, typer.Option(help="Speculate with a smaller model, or with ngram.")] = None,
    no_warm_up: Annotated[
        bool, typer.Option("--no-warm-up", help="Start at once, and compile each program on first use.")
    ] = False,
    loading: Loading,
) -> None:
    """Serve a model over OpenAI's and Anthropic's protocols."""
    from jaxllm.serve import require_extra, serve

    require_extra()
    if api_key and "" in api_key:
        raise ValueError("--api-key is empty; give a key, or leave the flag out to serve without one")
    # Typer would split the variable at spaces, and make each word of a passphrase a key.
    options: dict[str, Any] = {"api_key": api_key or os.environ.get(KEY_VARIABLE) or None}
    if cors_origin:
        options["cors_origins"] = cors_origin
    if draft:
        options["draft"] = draft
    if no_warm_up:
        options["warm_up"] = False
    serve(loading.load(), host=host, port=port, **with_draft_model(options, loading))
