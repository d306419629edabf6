"""What makes a command start sooner. These touch the whole process, so the library leaves them alone."""

import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

import jaxllm
from jaxllm.cli import compile_cache, compiling

if TYPE_CHECKING:
    from jaxllm import Model


def set_environment() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # More would only spin for a while after NumPy's import.
    compile_cache.enable()


def load(source: str, **options: Any) -> "Model":
    """`jaxllm.load`, after a quicker import."""
    _import_for_good("jaxllm.api")
    with compiling.noticing():
        return jaxllm.load(source, **options)


def _import_for_good(module: str) -> None:
    """Imports make many objects and no garbage, so the collector is spared them, now and later."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()
