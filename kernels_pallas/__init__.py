"""Pallas kernels for GPU and TPU. This package imports jax alone."""
