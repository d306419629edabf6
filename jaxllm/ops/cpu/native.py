"""Compiles kernels with Numba, keeps their machine code on disk, and links them by symbol.

A warm start loads object files and never imports Numba. Every unit is a C function `int64 (int64, int64)`.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib
import importlib.metadata
import itertools
import tempfile
import threading
from pathlib import Path

import llvmlite.binding as llvm

from jaxllm.folders import cache_folder
from jaxllm.ops.cpu.host import CPU, FEATURES, TRIPLE

ENTRY = "jaxllm_unit"
# LLVM has one table of symbols for the whole process. With a dot, no name of ours can hide a C function, such as write.
SYMBOL_PREFIX = "jaxllm."
PACKAGE = Path(__file__).parents[3]

_lock = threading.RLock()
_libraries = itertools.count()


@functools.cache
def link(unit: str, *options: object, **symbols: int) -> int:
    """The address of what `kernels.<unit>(*options)` defines, with `symbols` standing for the names that it uses."""
    with _lock:
        library = llvm.JITLibraryBuilder().add_object_img(machine_code(unit, options)).add_current_process()
        for name, address in symbols.items():
            library.import_symbol(SYMBOL_PREFIX + name, address)
        linked = library.export_symbol(ENTRY).link(_jit(), f"library_{next(_libraries)}")
        address = linked[ENTRY]
        linked.detach()  # XLA's threads may still be running it while Python exits.
        return address


def compile_unit(unit: str, options: tuple[object, ...]) -> llvm.ModuleRef:
    from jaxllm.ops.cpu.kernels.memory import compile_function  # It imports Numba.

    file, name = unit.split(".")
    function = compile_function(getattr(importlib.import_module(f"jaxllm.ops.cpu.kernels.{file}"), name)(*options))
    module = llvm.parse_assembly(function.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == function.native_name:
            value.name = ENTRY
        elif not value.is_declaration:
            value.linkage = "internal"
    # This removes Numba's path for reporting an exception. If the unit could raise, it would then fail to link.
    builder = llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options(speed_level=1))
    builder.getModulePassManager().run(module, builder)
    return module


@functools.cache
def fingerprint() -> str:
    """Changes with anything that the machine code depends on."""
    sources = [*(PACKAGE / "jaxllm/ops/cpu").rglob("*.py"), *(PACKAGE / "jaxllm/weights").glob("*.py")]
    sources += [*(PACKAGE / "kernels_pallas").glob("*.py"), PACKAGE / "jaxllm/config/model.py"]
    tools = [CPU, FEATURES, TRIPLE, *map(importlib.metadata.version, ("numba", "llvmlite"))]
    return hashlib.sha256(b"\0".join([repr(tools).encode(), *map(Path.read_bytes, sorted(sources))])).hexdigest()[:20]


@functools.cache
def machine_code(unit: str, options: tuple[object, ...]) -> bytes:
    path = cache_folder("kernels", fingerprint(), "-".join([unit, *map(str, options)]))
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():  # Damaged code would crash the process.
            return stored[32:]
    code = _machine().emit_object(compile_unit(unit, options))
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as staging:  # A write that fails leaves nothing behind.
            staged = Path(staging, path.name)
            staged.write_bytes(hashlib.sha256(code).digest() + code)
            staged.replace(path)
    return code


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(CPU, FEATURES, opt=3, reloc="pic", codemodel="small")


@functools.cache
def _jit() -> llvm.LLJIT:
    jit = llvm.create_lljit_compiler(_machine(), use_jit_link=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(jit))  # Never freed, for the same reason as the code in it.
    return jit
