"""llama.cpp's file format."""

from jaxllm.formats.gguf.open import open_gguf

__all__ = ["open_gguf"]
