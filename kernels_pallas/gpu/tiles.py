"""The sizes that the kernels' inputs are laid out in. Reading them does not import Pallas."""

KEYS = 64  # Attention reads a cache in tiles of so many tokens.
OUTPUTS, INPUTS, COLUMNS = 64, 256, 8  # Of a quantised tile, and the columns of words that hold its codes.
