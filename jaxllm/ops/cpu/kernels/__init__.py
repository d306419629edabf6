"""The kernels. They work on raw pointers and never allocate or raise; `native.link` compiles them on first use.

Each public function here defines one unit: it gives a Python function of two integers for Numba to compile.
"""
