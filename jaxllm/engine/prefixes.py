"""Finds the slot whose cache already holds the most of a request."""

from jaxllm.engine.request import Request
from jaxllm.engine.slots import Slots

WORTH_COPYING = 32  # Tokens. Fewer are prefilled sooner than a slot is copied.


def best_slot(slots: Slots, request: Request) -> tuple[int, int, int]:
    """A free slot, the slot to fill it from, and how many tokens that spares."""
    kept = [reusable(slots, slot, request) for slot in range(len(slots.held))]
    free = [slot for slot in range(len(kept)) if slot not in slots.requests]
    # Of the free slots, take the one that gains the most, and of those the one that has the least to lose.
    slot = max(free, key=lambda slot: (kept[slot], -len(slots.held[slot])))
    source = max(range(len(kept)), key=kept.__getitem__)
    empty = [slot for slot in free if not slots.held[slot]]
    if empty and len(slots.held[slot]) - kept[slot] > WORTH_COPYING:  # Someone may come back for the rest.
        return empty[0], source if kept[source] else empty[0], kept[source]
    source = source if kept[source] >= kept[slot] + WORTH_COPYING else slot
    return slot, source, kept[source]


def reusable(slots: Slots, slot: int, request: Request) -> int:
    held = slots.held[slot]
    # A prefix-LM's keys depend on the whole prompt, and LongRoPE's on the sequence's length.
    if not held or slots.params.config.prefix_lm or slots.long[slot] != slots.is_long(request):
        return 0
    limit = (len(request.tokens) if request.scored_from is None else max(request.scored_from, 1)) - 1
    return shared_length(held, request.tokens[:limit])


def shared_length(first: list[int], second: list[int]) -> int:
    """How many leading tokens are the same."""
    limit = min(len(first), len(second))
    if first[:limit] == second[:limit]:
        return limit
    return next(index for index in range(limit) if first[index] != second[index])
