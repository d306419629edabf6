"""Imports run one way, and match what is declared."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = [
    "folders",
    "host",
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


def test_the_declared_libraries_are_the_imported_ones():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = [
        *project["dependencies"],
        *(x for extra in project["optional-dependencies"].values() for x in extra),
    ]
    declared = {re.match(r"[\w-]+", x)[0].removesuffix("-checkpoint").replace("-", "_") for x in requirements}
    own = {"jaxllm", "kernels_pallas"}
    source = "\n".join(file.read_text() for package in own for file in (ROOT / package).rglob("*.py"))
    imported = set(
        re.findall(r"^ *(?:from (?=\S+ import )|import (?=\S+(?: as \w+)?(?:  #.*)?$))(\w+)", source, re.MULTILINE)
    )
    assert imported - own - sys.stdlib_module_names - {"ml_dtypes"} == declared - {"ml_dtypes"}  # That one is JAX's.
