"""What makes a command start sooner. These touch the whole process, so the library leaves them alone."""

import contextlib
import gc
import importlib
import os
import sys
from typing import TYPE_CHECKING, Any

import jaxllm
from jaxllm.folders import cache_folder

if TYPE_CHECKING:
    from jaxllm import Model


def set_environment() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # More would only spin for a while after NumPy's import.
    if "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    with contextlib.suppress(OSError):  # JAX's compile cache stays off where there is nowhere to write.
        folder = cache_folder("xla")
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
            os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def load(source: str, **options: Any) -> "Model":
    """`jaxllm.load`, after a quicker import."""
    _import_for_good("jaxllm.api")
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
