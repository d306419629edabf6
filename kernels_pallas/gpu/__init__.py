"""Mosaic GPU kernels. They need jax 0.11.2 or later."""
