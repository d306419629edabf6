"""The CPU back end: Numba kernels, and the bridge that XLA calls them through."""
