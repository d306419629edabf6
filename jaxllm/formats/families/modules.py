"""How transformers lays out the tensors that one of its modules holds. Reading and writing both follow this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxllm.config import LatentAttention, LayerConfig

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Module:
    """It holds one or more tensors `[*experts, outputs, inputs]`, one after the other along their outputs.

    Here a vector counts as a matrix with one input. `layer` is None outside the layers.
    """

    name: str
    bare: bool = False  # The name is the tensor's own, with no ".weight" after it. Its bias has "_bias" after it.
    transposed: bool = False  # Matrices are stored as inputs by outputs.
    # Where the outputs are interleaved: how many rows each piece has at its turn.
    turns: Callable[[Any], Shape] | None = None

    def stored_shape(self, shapes: list[Shape], layer: LayerConfig | None) -> Shape:
        *experts, _, inputs = shapes[0]
        matrix = sum(shape[-2] for shape in shapes), inputs
        return (*experts, *(matrix[::-1] if self.transposed else matrix))

    def part(self, stored: Any, shapes: list[Shape], index: int, layer: LayerConfig | None) -> Any:
        """One of the tensors. Unless they are interleaved, it is a view."""
        joined = stored.swapaxes(-1, -2) if self.transposed else stored
        first = sum(shape[-2] for shape in shapes[:index])
        rows = slice(first, first + shapes[index][-2])
        return joined[..., self._order(joined.shape[-2], layer)[rows] if self.turns else rows, :]

    def join(self, parts: list[np.ndarray], layer: LayerConfig | None) -> np.ndarray:
        joined = np.concatenate(parts, axis=-2) if len(parts) > 1 else parts[0]
        if self.turns:
            joined = joined[..., np.argsort(self._order(joined.shape[-2], layer)), :]
        return joined.swapaxes(-1, -2) if self.transposed else joined

    def _order(self, outputs: int, layer: LayerConfig | None) -> np.ndarray:
        """The stored rows of the first piece, then those of the second, and so on."""
        assert self.turns
        turns = self.turns(layer)
        pieces = np.split(np.arange(outputs).reshape(-1, sum(turns)), np.cumsum(turns[:-1]), axis=1)
        return np.concatenate([piece.ravel() for piece in pieces])


@dataclass(frozen=True)
class Conv1d(Module):
    """Stored as `[channels, 1, taps]`."""

    taps: Callable[[Any], int] = lambda layer: layer.mixer.taps

    def stored_shape(self, shapes: list[Shape], layer: LayerConfig | None) -> Shape:
        return shapes[0][0] // self.taps(layer), 1, self.taps(layer)

    def part(self, stored: Any, shapes: list[Shape], index: int, layer: LayerConfig | None) -> Any:
        return stored.T.reshape(shapes[0])

    def join(self, parts: list[np.ndarray], layer: LayerConfig | None) -> np.ndarray:
        return parts[0].reshape(self.taps(layer), 1, -1).T


@dataclass(frozen=True)
class KeysAndValuesUp(Module):
    """Latent attention's `k_up` and `v_up`. It has each head's keys and then its values, from the latent."""

    def stored_shape(self, shapes: list[Shape], layer: LayerConfig | None) -> Shape:
        mixer = layer and layer.mixer
        assert isinstance(mixer, LatentAttention)
        return mixer.heads * (mixer.key_dim + mixer.value_dim), mixer.latent_dim

    def part(self, stored: Any, shapes: list[Shape], index: int, layer: LayerConfig | None) -> Any:
        heads, latent_dim, key_dim = shapes[0]
        keys, values = np.split(stored.reshape(heads, -1, latent_dim), [key_dim], axis=1)
        return values if index else keys.swapaxes(1, 2)

    def join(self, parts: list[np.ndarray], layer: LayerConfig | None) -> np.ndarray:
        keys, values = parts
        return np.concatenate([keys.swapaxes(1, 2), values], axis=1).reshape(-1, values.shape[2])
