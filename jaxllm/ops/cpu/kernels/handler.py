"""The function that XLA calls: it turns a call frame into the kernel's own struct."""

from jaxllm.ops.cpu.kernels.memory import Unit, invoke, longs, stack, struct_at, struct_of, symbol, text
from jaxllm.ops.cpu.structs import (
    API,
    ARRAY,
    BUFFER,
    CALL,
    CREATE_ERROR,
    EXTENSION,
    FAILED_PRECONDITION,
    FRAME,
    METADATA,
    METADATA_EXTENSION,
    VERSION,
)

frame_at, api_at, buffer_at, array_at, call_at = map(struct_at, (FRAME, API, BUFFER, ARRAY, CALL))
extension_at, metadata_at = struct_at(EXTENSION), struct_at(METADATA)

FRAME_SIZE, API_SIZE, BUFFER_SIZE, CREATE_ERROR_SIZE = FRAME.size, API.size, BUFFER.size, CREATE_ERROR.size
LIST_SIZE = FRAME.offset("rets_size") - FRAME.offset("args_size")


def handler() -> Unit:
    def unit(at: int, _: int) -> int:
        frame = frame_at(at)
        if frame.extension and extension_at(frame.extension).type == METADATA_EXTENSION:
            metadata = metadata_at(extension_at(frame.extension).metadata)  # XLA is registering us.
            metadata.major, metadata.minor = VERSION
            metadata.traits = 0
            return 0
        api = api_at(frame.api)
        known = frame.size >= FRAME_SIZE and api.size >= API_SIZE and frame.args_size == frame.rets_size == LIST_SIZE
        if known and frame.attrs_count == 1 and buffer_at(frame.rets[0]).size >= BUFFER_SIZE:
            # The plan is the struct's size in words, the struct, and the word where each buffer's address goes.
            plan = array_at(frame.attrs[0])
            size, buffers = plan.data[0], frame.args_count + frame.rets_count
            if plan.size == 1 + size + buffers:
                words = longs(stack(2 * size))
                for index in range(size):
                    words[index] = plan.data[1 + index]
                for index in range(buffers):
                    buffer = frame.args[index] if index < frame.args_count else frame.rets[index - frame.args_count]
                    words[plan.data[1 + size + index]] = buffer_at(buffer).data
                call = call_at(words)
                call.api, call.context = frame.api, frame.context
                invoke(symbol("main"), call, 0)
                return 0
        message = text("XLA's call frame is not the one that jaxllm's kernels know")
        return invoke(api.create_error, struct_of((CREATE_ERROR_SIZE, 0, message, FAILED_PRECONDITION)), 0)

    return unit


def nothing() -> Unit:
    """A kernel that leaves its output as XLA allocated it."""

    def unit(_at: int, _: int) -> int:
        return 0

    return unit
