"""`jaxllm convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

import jaxllm
from jaxllm.cli.console import note
from jaxllm.cli.options import SOURCES, Weights


def convert(
    source: Annotated[str, typer.Argument(help=SOURCES)],
    folder: Annotated[Path, typer.Argument(help="The folder to save it in.")],
    *,
    format: Annotated[Literal["orbax", "hf"], typer.Option(help="transformers opens hf too.")] = "orbax",
    weights: Weights,
) -> None:
    """Save a model in another format or type, or quantised."""
    from jaxllm.formats.destination import checked_destination

    checked_destination(folder)  # Before a load that may take minutes.
    model = jaxllm.load(source, backend="xla", **vars(weights))  # XLA's form of the weights is the one that is saved.
    jaxllm.save(model, folder, format)
    size = sum(file.stat().st_size for file in folder.expanduser().rglob("*") if file.is_file())
    note(f"Saved the model in {folder}, which holds {size / 1e6:,.1f} MB")
