"""The sizes that the kernels' inputs are laid out in. Reading them does not import Pallas."""

KEYS = 64  # The tokens in a page of the cache, which attention reads as one tile.
OUTPUTS, INPUTS, COLUMNS = 64, 256, 8  # Of a quantised tile, and the columns of words that hold its codes.
