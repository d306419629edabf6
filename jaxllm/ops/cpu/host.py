"""The processor that the kernels are compiled for. Numba's own variables narrow it."""

import os

import llvmlite.binding as llvm

TRIPLE = llvm.get_process_triple()
CPU = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES = os.environ.get("NUMBA_CPU_FEATURES", "" if CPU == "generic" else llvm.get_host_cpu_features().flatten())


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")
