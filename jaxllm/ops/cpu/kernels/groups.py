"""`norm_groups`: one pass over each live row, which is bound by reading it."""

from jaxllm.ops.cpu.kernels.functions import normalize
from jaxllm.ops.cpu.kernels.memory import Unit, ceil_div, struct_at, symbol
from jaxllm.ops.cpu.kernels.threads import parallel
from jaxllm.ops.cpu.structs import NORM_GROUPS

call_at = struct_at(NORM_GROUPS)
TASK_ROWS = 16


def main() -> Unit:
    def unit(at: int, _: int) -> int:
        parallel(call_at(at), symbol("task"), ceil_div(call_at(at).tokens, TASK_ROWS))
        return 0

    return unit


def norm_rows() -> Unit:
    def unit(at: int, task: int) -> int:
        call = call_at(at)
        for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, call.tokens)):
            for group in range(call.width // call.size if call.live[row] else 0):
                first = group * call.size
                place, scale = row * call.width + first, call.scale + first % call.scales
                normalize(call.out + place, call.x + place, call.size, scale, call.norm, call.epsilon, call.norm_offset)
        return 0

    return unit
