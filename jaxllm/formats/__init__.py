"""Reading and writing checkpoints."""

from os import PathLike

from jaxllm.formats.checkpoint import Checkpoint
from jaxllm.formats.destination import checked_destination
from jaxllm.formats.open import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint", "write_checkpoint"]


def write_checkpoint(checkpoint: Checkpoint, folder: str | PathLike, format: str = "orbax") -> None:
    """Write to a new or empty folder, or over an earlier save. With several processes, all must call it."""
    if format == "orbax":
        from jaxllm.formats.orbax import write_orbax as write
    elif format == "hf":
        from jaxllm.formats.export import write_hf as write
    else:
        raise ValueError(f"format is {format!r}, but must be 'orbax' or 'hf'.")
    write(checkpoint, checked_destination(folder))
