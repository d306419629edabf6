"""Imports run one way."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = [
    "folders",
    "pytree",
    "config",
    "backend",
    "sharding",
    "weights",
    "layers",
    "cache",
    "sampling",
    "ops",
    "model",
    "decoding",
]
ORDER += ["text", "formats", "engine", "api", "serve", "cli"]


def imports(file):
    return set(re.findall(r"^\s*(?:from|import) jaxllm\.?(\w*)", file.read_text(), re.MULTILINE))


def test_each_part_imports_only_those_below_it():
    for file in (ROOT / "jaxllm").rglob("*.py"):
        part = file.relative_to(ROOT / "jaxllm").parts[0].removesuffix(".py")
        if part in ORDER:
            allowed = {*ORDER[: ORDER.index(part) + 1], *([""] if part in ("serve", "cli") else [])}
            assert imports(file) <= allowed, file
        else:
            assert part in ("__init__", "__main__")


def test_the_pallas_kernels_never_import_jaxllm():
    assert not any(map(imports, (ROOT / "kernels_pallas").rglob("*.py")))
