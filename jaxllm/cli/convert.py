"""`jaxllm convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import jaxllm
from jaxllm.cli.console import note
from jaxllm.cli.options import SOURCES, Weights


def convert(
    source: Annotated[str, typer.Argument(help=SOURCES)],
    folder: Annotated[Path, typer.Argument(help="Where to save it.")],
    *,
    format: Annotated[Literal["orbax", "hf"], typer.Option(help="transformers opens hf too.")] = "orbax",
    weights: Weights,
) -> None:
    """Save a model in another format or type, or quantised."""
    model = jaxllm.load(source, backend="xla", **vars(weights))  # XLA's form of the weights is the one that is saved.
    jaxllm.save(model, folder, format)
    note(f"Saved {model.packed.nbytes / 1e6:,.1f} MB of weights in {folder}")
