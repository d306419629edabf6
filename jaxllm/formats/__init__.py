"""Reading and writing checkpoints."""

from jaxllm.formats.checkpoint import Checkpoint
from jaxllm.formats.open import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
