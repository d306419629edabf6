"""Spreads a kernel's tasks over XLA's own threads.

Tasks are posted on one board, and everyone claims them from its ticket, the caller included, so a helper that starts
late or never costs nothing. A step makes hundreds of calls of some microseconds each, which is less than it takes to
wake a thread, so a helper keeps watching the board for a while before it goes back to XLA.
"""

from numba import types

from jaxllm.ops.cpu.kernels.memory import (
    Record,
    Unit,
    address,
    exchange,
    fetch_add,
    inline,
    invoke,
    longs,
    peek,
    struct_at,
    struct_of,
    symbol,
)
from jaxllm.ops.cpu.structs import API, BOARD, CALL, Struct

board_at, call_at, api_at = struct_at(BOARD), struct_at(CALL), struct_at(API)
counting_at = struct_at(Struct(**CALL.fields, out="int32*"))
yield_core = types.ExternalFunction("sched_yield", types.int32())

DONE, OWNED, HELPERS = map(BOARD.offset, ("done", "owned", "helpers"))
PATIENCE = 20_000  # Looks at the board, a few hundred microseconds in all.
LOOKS_PER_YIELD = 1024


@inline
def parallel(call: Record, task: int, count: int) -> None:
    """Run the unit `task(call, index)` for each index below `count`."""
    invoke(symbol("parallel"), call, struct_of((task, count)))


@inline
def _work(board: int) -> int:
    """The ticket holds the count of tasks above the next index, so one addition claims a task of whatever is posted."""
    claimed = 0
    while True:
        ticket = fetch_add(board, 1)
        if ticket & 0xFFFFFFFF >= ticket >> 32:
            return claimed
        invoke(board_at(board).task, board_at(board).call, ticket & 0xFFFFFFFF)
        claimed += 1


@inline
def _wait(looks: int) -> int:
    if looks % LOOKS_PER_YIELD == LOOKS_PER_YIELD - 1:  # The thread that we wait for may need this core.
        yield_core()
    return looks + 1


def helper() -> Unit:
    def unit(_: int, __: int) -> int:
        board, looks = symbol("board"), 0
        while looks < PATIENCE:
            ticket, looks = peek(board), _wait(looks)
            if ticket & 0xFFFFFFFF < ticket >> 32:
                fetch_add(board + DONE, _work(board))
                looks = 0
        return fetch_add(board + HELPERS, -1)

    return unit


def share() -> Unit:
    def unit(at: int, job: int) -> int:
        call, board, task, count = call_at(at), symbol("board"), longs(job)[0], longs(job)[1]
        # If another call owns the board, the cores are busy as it is.
        if count < 2 or call.threads < 2 or exchange(board + OWNED, 1):
            for index in range(count):
                invoke(task, at, index)
            return 0
        posted = board_at(board)
        posted.task, posted.call, posted.done = task, at, 0
        exchange(board, count << 32)
        helpers = fetch_add(board + HELPERS, 0)
        if helpers < call.threads - 1:
            api, pool = api_at(call.api), longs(struct_of((0,)))
            invoke(api.count_threads, struct_of((32, 0, call.context, address(pool))), 0)
            for _ in range(min(pool[0], call.threads) - 1 - helpers):
                fetch_add(board + HELPERS, 1)
                if invoke(api.schedule, struct_of((40, 0, call.context, symbol("helper"), 0)), 0):
                    fetch_add(board + HELPERS, -1)
        others, looks = count - _work(board), 0
        while others and peek(board + DONE) < others:
            looks = _wait(looks)
        return exchange(board + OWNED, 0)

    return unit


def count() -> Unit:
    """With `number`, the smallest kernel there is: the bridge checks itself on it."""

    def unit(at: int, _: int) -> int:
        parallel(call_at(at), symbol("task"), 64)
        return 0

    return unit


def number() -> Unit:
    def unit(at: int, index: int) -> int:
        counting_at(at).out[index] = index
        return 0

    return unit
