"""Spreads a kernel's tasks over XLA's own threads.

Each thread is dealt a run of neighbouring tasks, so that it reads one stream of memory, and then takes what is left of
the others' runs. So a helper that starts late or never costs nothing. A step makes hundreds of calls of some
microseconds each, which is less than it takes to wake a thread, so a helper keeps watching its seat for a while before
it goes back to XLA.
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
    pause,
    peek,
    publish,
    struct_at,
    struct_of,
    symbol,
)
from jaxllm.ops.cpu.structs import API, BOARD, CALL, COUNT, COUNT_THREADS, COUNTED, DESTROY_ERROR, SCHEDULE, SEAT

board_at, call_at, api_at, counting_at = map(struct_at, (BOARD, CALL, API, COUNT))
yield_core = types.ExternalFunction("sched_yield", types.int32())

DONE, OWNED, TAKEN = BOARD.offset("done"), BOARD.offset("owned"), SEAT.offset("taken")
BOARD_SIZE, SEAT_SIZE = BOARD.size, SEAT.size
COUNT_THREADS_SIZE, SCHEDULE_SIZE, DESTROY_ERROR_SIZE = COUNT_THREADS.size, SCHEDULE.size, DESTROY_ERROR.size
PATIENCE = 20_000  # Looks at a seat, a few hundred microseconds in all.
LOOKS_PER_YIELD = 1024


@inline
def parallel(call: Record, task: int, count: int) -> None:
    """Run the unit `task(call, index)` for each index below `count`."""
    invoke(symbol("parallel"), call, struct_of((task, count)))


@inline
def _seat(number: int) -> int:
    return symbol("board") + BOARD_SIZE + number * SEAT_SIZE


@inline
def _is_open(ticket: int) -> bool:
    """A ticket holds its run's end above its next index, so one addition claims a task of whatever is posted."""
    return ticket & 0xFFFFFFFF < ticket >> 32


@inline
def _work(own: int, seats: int) -> int:
    board, claimed = board_at(symbol("board")), 0
    for step in range(seats):
        seat = _seat(own + step - seats * (own + step >= seats))
        while _is_open(peek(seat)):
            ticket = fetch_add(seat, 1)
            if _is_open(ticket):
                invoke(board.task, board.call, ticket & 0xFFFFFFFF)
                claimed += 1
    return claimed


@inline
def _wait(looks: int) -> int:
    pause()
    if looks % LOOKS_PER_YIELD == LOOKS_PER_YIELD - 1:  # The thread that we wait for may need this core.
        yield_core()
    return looks + 1


@inline
def _fails(api: Record, function: int, arguments: int) -> bool:
    """Call one of XLA's functions, which fail where it has no threads. The error is then ours to free."""
    error = invoke(function, arguments, 0)
    if error:
        invoke(api.destroy_error, struct_of((DESTROY_ERROR_SIZE, 0, error)), 0)
    return error != 0


def helper() -> Unit:
    def unit(own: int, _: int) -> int:
        board, looks = symbol("board"), 0
        while looks < PATIENCE:
            if _is_open(peek(_seat(own))):
                fetch_add(board + DONE, _work(own, max(board_at(board).seats, own + 1)))
                looks = 0
            looks = _wait(looks)
        return exchange(_seat(own) + TAKEN, 0)

    return unit


def share() -> Unit:
    def unit(at: int, job: int) -> int:
        call, board, task, count = call_at(at), symbol("board"), longs(job)[0], longs(job)[1]
        # If another call owns the board, the cores are busy as it is.
        if count < 2 or call.threads < 2 or exchange(board + OWNED, 1):
            for index in range(count):
                invoke(task, at, index)
            return 0
        api, pool, posted = api_at(call.api), longs(struct_of((0,))), board_at(board)
        _fails(api, api.count_threads, struct_of((COUNT_THREADS_SIZE, 0, call.context, address(pool))))
        seats = max(min(pool[0], call.threads, count), 1)
        posted.task, posted.call, posted.seats, posted.done = task, at, seats, 0
        for own in range(seats - 1, -1, -1):
            publish(_seat(own), (own + 1) * count // seats << 32 | own * count // seats)
            if own and not peek(_seat(own) + TAKEN):
                publish(_seat(own) + TAKEN, 1)
                if _fails(api, api.schedule, struct_of((SCHEDULE_SIZE, 0, call.context, symbol("helper"), own))):
                    publish(_seat(own) + TAKEN, 0)
        others, looks = count - _work(0, seats), 0
        while others and peek(board + DONE) < others:
            looks = _wait(looks)
        publish(board + OWNED, 0)
        return 0

    return unit


def count() -> Unit:
    """With `number`, the smallest kernel there is: the bridge checks itself on it."""

    def unit(at: int, _: int) -> int:
        parallel(call_at(at), symbol("task"), COUNTED)
        return 0

    return unit


def number() -> Unit:
    def unit(at: int, index: int) -> int:
        counting_at(at).out[index] = index
        return 0

    return unit
