"""Fast LLM inference in JAX: one line loads a model and one generates."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxllm.api import *  # noqa: F403


def __getattr__(name: str) -> Any:
    """The public names are imported on first use, so that `jaxllm --help` does not wait for JAX."""
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    api = importlib.import_module("jaxllm.api")
    if name not in (*api.__all__, "__all__"):
        raise AttributeError(f"module 'jaxllm' has no attribute {name!r}")
    globals()[name] = getattr(api, name)
    return globals()[name]


def __dir__() -> list[str]:
    return __getattr__("__all__")
