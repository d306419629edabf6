"""Every struct that crosses into a kernel, declared once. A field is a NumPy type's name, with * for a pointer."""

import numpy as np


class Struct:
    def __init__(self, **fields: str) -> None:
        self.fields = fields
        stored = [(name, "int64" if kind.endswith("*") else kind) for name, kind in fields.items()]
        self.dtype = np.dtype(stored, align=True)
        self.size = (
            self.offset(stored[-1][0]) + self.dtype[-1].itemsize
        )  # As XLA counts it, with no padding at the end.

    def offset(self, name: str) -> int:
        return self.dtype.fields[name][1]  # type: ignore


def _each(kind: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), kind)


# XLA's own, from xla/ffi/api/c_api.h, as far as the last field in use. Nested structs are spelled out.
VERSION = 0, 3  # That of the oldest jax's header. XLA promises to take an old version for only a year.
METADATA_EXTENSION, FAILED_PRECONDITION = 1, 9
EXTENSION = Struct(size="int64", type="int32", next="int64", metadata="int64")
METADATA = Struct(**_each("int64", "size version_size version_extension"), **_each("int32", "major minor traits"))
BUFFER = Struct(size="int64", extension="int64", dtype="int32", data="int64", rank="int64", dims="int64*")
ARRAY = Struct(dtype="int32", size="int64", data="int64*")
FRAME = Struct(
    **_each("int64", "size extension api context stage args_size args_extension args_count args_types"),
    args="int64*",
    **_each("int64", "rets_size rets_extension rets_count rets_types"),
    rets="int64*",
    **_each("int64", "attrs_size attrs_extension attrs_count attrs_types attrs_names"),
    attrs="int64*",
)
API = Struct(
    **_each("int64", "size extension version_size version_extension version internal"),
    **_each("int64", "create_error describe_error destroy_error"),
    **{f"unused_{index}": "int64" for index in range(8)},
    **_each("int64", "schedule count_threads"),
)
# What the functions of `API` take.
CREATE_ERROR = Struct(**_each("int64", "size extension message"), code="int32")
DESTROY_ERROR = Struct(**_each("int64", "size extension error"))
SCHEDULE = Struct(**_each("int64", "size extension context task data"))
COUNT_THREADS = Struct(**_each("int64", "size extension context count"))

# Where threads find work: a board, and after it a seat for each. The gaps give busy words cache lines of their own.
BOARD = Struct(**_each("int64", "task call seats done"), gap="V96", owned="int64", last_gap="V120")
SEAT = Struct(ticket="int64", gap="V56", taken="int64", last_gap="V56")

# Each call starts with these. The handler fills in all but `threads`.
_CALL = _each("int64", "api context threads")
CALL = Struct(**_CALL)

# One tile's worth of a matrix product: out[row, lane] = sum over k of x[row, k] * weights[k, lane].
PRODUCT = Struct(
    out="float32*",
    x="uint32*",
    **_each("int64", "weights scales group_scales mins group_mins"),
    **_each("int64", "out_stride x_stride weights_stride depth zero"),
    **_each("int64", "ahead ahead_step"),  # What to prefetch on the way, and how many bytes for each step.
)

LINEAR = Struct(
    **_CALL,
    **_each("float32*", "x norm_scale norm_bias out_norm_scale out_norm_bias bias residual out"),
    **_each("void*", "weights scales group_scales mins group_mins"),
    live="bool*",
    experts="int32*",
    prepared="uint32*",
    **_each("int64", "rows inputs outputs tiles expert_count depth zero group form stride norm activation gated"),
    **_each("int64", "weights_bytes scales_bytes group_scales_bytes mins_bytes group_mins_bytes block_rows"),
    out_norm="int64",
    copies="int64",  # So many rows in turn read the same row of `x`.
    **_each("float32", "epsilon norm_offset out_epsilon out_norm_offset scale"),
    **_each("int64", "live_rows task_rows shares"),  # The kernel's own plan.
)

# The steps of `experts` each work on one row at a time.
BY_ROW = Struct(**_CALL, rows="int64")
ROUTE = Struct(
    **BY_ROW.fields,
    **_each("float32*", "logits selection_bias expert_scales weights"),
    **_each("bool*", "live live_choices"),
    experts="int32*",
    **_each("int64", "count per_token groups groups_per_token sigmoid normalize"),
    **_each("float32", "logit_scale normalize_epsilon routing_scale"),
)
GATED = Struct(
    **BY_ROW.fields,
    **_each("float32*", "gate up gate_bias up_bias out"),
    live="bool*",
    experts="int32*",
    **_each("int64", "hidden activation"),
    **_each("float32", "alpha limit"),  # Of the clamped SwiGLU, which applies where there is no `activation`.
)
COMBINE = Struct(
    **BY_ROW.fields,
    **_each("float32*", "results weights bias shared shared_logits residual out"),
    **_each("float32*", "norm_scale norm_bias out_norm_scale out_norm_bias"),
    live="bool*",
    experts="int32*",
    **_each("int64", "per_token width norm out_norm"),
    **_each("float32", "epsilon norm_offset out_epsilon out_norm_offset scale"),
)

ATTEND = Struct(
    **_CALL,
    **_each("float32*", "qkv angles q_norm q_norm_bias k_norm k_norm_bias gains sinks out queries partials"),
    **_each("int32*", "query_starts query_lengths past_lengths prefix_lengths page_table first_tasks"),
    **_each("void*", "keys values"),
    **_each("uint32*", "key_affine value_affine selected"),
    **_each("int64", "sequences tokens heads kv_heads dim value_dim pairs pages table_width window stored itemsize"),
    **_each("int64", "writes norm block_rows partial_count"),
    **_each("float32", "scale cap epsilon norm_offset"),
    segments="int64",  # The kernel's own plan.
)

SELECT = Struct(
    **_CALL,
    **_each("float32*", "q k keys"),
    **_each("int32*", "positions sequence_of_token page_table"),
    live="bool*",
    out="uint32*",
    **_each("int64", "tokens sequences table_width pages heads dim block chosen"),
)

NORM_GROUPS = Struct(
    **_CALL,
    **_each("float32*", "x scale out"),
    live="bool*",
    **_each("int64", "tokens width size scales norm"),
    **_each("float32", "epsilon norm_offset"),
)

_RUNS = _each("int32*", "query_starts query_lengths past_lengths state_slots") | _each(
    "int64", "sequences tokens slots"
)
CONVOLVE = Struct(
    **_CALL, **_RUNS, **_each("float32*", "x weights bias state out"), **_each("int64", "channels taps activation")
)
RECUR = Struct(
    **_CALL,
    **_RUNS,
    **_each("float32*", "qkv time_step strength gate time_step_bias log_rate skip norm_scale state out factors"),
    **_each("int64", "heads key_heads key_dim value_dim norm sigmoid_gate tiled_heads"),
    **_each("float32", "epsilon norm_offset min_time_step max_time_step"),
)
FACTORS = 4  # For each head and token of `recur`: its decay and strength, and the scales of its query and key.

SAMPLE = Struct(
    **_CALL,
    **_each("float32*", "logits bias temperature top_p min_p repetition_penalty presence_penalty frequency_penalty"),
    **_each("int32*", "top_k min_new_tokens eos_ids steps token"),
    **_each("uint32*", "seed allowed"),
    **_each("bool*", "biased done"),
    history="uint16*",
    **_each("float32*", "logprob scratch"),
    **_each("int64", "batch vocab limit ends stride"),
)

# Kernels take these choices by their index.
NORMS = ("rms", "rms_clamped", "layer")
ACTIVATIONS = (None, "silu", "gelu", "gelu_tanh")
FORMS = ("float32", "bfloat16", "float16", "int8")

CHUNK_WORDS = 12  # 32 activations as int8, their scale, two groups' sums times -zero, and their sum as a float.
SEGMENT = 256  # Positions that attention handles at a time.

# A block of queries that share a key head, and where one segment's results for them go.
BLOCK = Struct(call="int64", **_each("int64", "sequence head first size"), partial="float32*")

COUNT, COUNTED = Struct(**_CALL, out="int32*"), 64  # The bridge's check of itself, and how many tasks that has.
RESERVE = Struct(**_CALL, out="void*")
PEAK = Struct(**_CALL, data="uint32*", out="uint32*", **_each("int64", "tasks steps"))
