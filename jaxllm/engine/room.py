"""How many slots the engine keeps, and how long they are: what the requests need, as far as memory allows."""

import itertools
from weakref import WeakSet

import jax
import psutil

from jaxllm.cache.kv import KVCache
from jaxllm.engine.prefixes import reusable
from jaxllm.engine.programs import MAX_BURST
from jaxllm.engine.request import Request
from jaxllm.engine.slots import MIN_CAPACITY, Slots, bucket
from jaxllm.model.params import Params
from jaxllm.sharding import whole_shards

LOOKAHEAD = 512  # New tokens that room is made for in advance.
USABLE = 0.8  # Of the memory that the weights leave. The rest is for a step's temporaries.

Shape = tuple[int, int]  # Slots, and tokens in each.


def memory(mesh: jax.sharding.Mesh | None) -> int:
    """The bytes that a model's devices have in all."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit * (mesh.size if mesh else 1)
    return psutil.virtual_memory().total * (jax.process_count() if mesh else 1)


class Room:
    def __init__(self, params: Params, max_batch: int, max_context: int) -> None:
        self.params, self.max_batch, self.max_context = params, max_batch, max_context
        self.chats: WeakSet[object] = WeakSet()  # Each gets a slot to keep its history in.
        mesh = params.backend.mesh
        weights = params.nbytes * (mesh.shape.get("data", 1) if mesh else 1)
        token_bytes = jax.eval_shape(lambda: KVCache.create(params, 1, MIN_CAPACITY)).nbytes / MIN_CAPACITY
        self.tokens = max(int(USABLE * (memory(mesh) - weights) / token_bytes), MIN_CAPACITY)

    def needed(self, slots: Slots | None, arrivals: list[Request]) -> Shape:
        running = slots.requests.values() if slots else ()
        needs = [len(request.tokens) + min(request.remaining, LOOKAHEAD) for request in arrivals]
        needs += [len(request.tokens) + min(request.remaining, MAX_BURST) for request in running]
        count, capacity = self._count(len(needs)), min(bucket(max(needs), MIN_CAPACITY), self.max_context)
        shape = _grown(slots, (count, capacity)) if running else (count, capacity)
        roomier = max(shape[0], self._count(len(self.chats))), shape[1]
        return roomier if self.fits(roomier) else shape

    def _count(self, sequences: int) -> int:
        return whole_shards(min(bucket(sequences), self.max_batch), self.params.backend.mesh)

    def fits(self, shape: Shape) -> bool:
        return shape[0] * shape[1] <= self.tokens

    def is_worth_keeping(self, slots: Slots, shape: Shape, arrivals: list[Request]) -> bool:
        """Slots left from earlier work go if they would cost far more than new ones, and save little prefilling."""
        count, capacity = _grown(slots, shape)
        if not self.fits((count, capacity)):
            return False
        # The CPU kernel skips unused room, so there only growth has a cost.
        free = self.params.backend.attend.name == "numba" and (count, capacity) == _grown(slots, (0, 0))
        if free or count * capacity <= 2 * shape[0] * shape[1] or len(self.chats) > 1:
            return True
        pairs = itertools.product(range(slots.cache.batch), arrivals)
        return any(2 * reusable(slots, slot, request) >= len(request.tokens) for slot, request in pairs)


def _grown(slots: Slots | None, shape: Shape) -> Shape:
    return (max(shape[0], slots.cache.batch), max(shape[1], slots.cache.capacity)) if slots else shape
