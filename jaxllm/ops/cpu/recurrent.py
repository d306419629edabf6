"""`convolve` and `recur` on the CPU: calls the kernels, which update the state in place."""

from jaxtyping import Array, Float

from jaxllm.cache.batch import Batch
from jaxllm.config import Activation
from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.linear import norm_scalars
from jaxllm.ops.cpu.structs import ACTIVATIONS, CONVOLVE, FACTORS, RECUR
from jaxllm.weights.nodes import Convolution, Recurrence, Rule

MAX_HEAD_VALUES = 1 << 16  # A head's memory is worked on in the thread's stack.


def convolve(
    x: Float[Array, "tokens channels"], weights: Convolution, activation: Activation | None, batch: Batch, window: Array
) -> tuple[Float[Array, "tokens channels"], Array]:
    channels, taps = x.shape[1], window.shape[2] + 1
    scalars = _sizes(batch, window) | {"channels": channels, "taps": taps, "activation": ACTIVATIONS.index(activation)}
    operands = _sequences(batch) | {
        "x": (x, (len(batch.tokens), channels)),
        "weights": (weights.taps, (taps * channels,)),
        "bias": (weights.bias, (channels,)),
        "state": (window, (len(window), 1, taps - 1, channels)),
    }
    main = native.link(
        "recurrent.convolve", parallel=bridge.parallel(), task=native.link("recurrent.convolve_channels")
    )
    new = bridge.call("convolve", main, CONVOLVE, scalars, operands, {"out": x.shape}, ("state",))
    return new["out"], new["state"]


def recur(
    qkv: Float[Array, "tokens _"],
    time_step: Float[Array, "tokens heads"],
    strength: Float[Array, "tokens heads"] | None,
    gate: Float[Array, "tokens heads*value_dim"],
    weights: Recurrence,
    rule: Rule,
    batch: Batch,
    memory: Array,
) -> tuple[Float[Array, "tokens heads*value_dim"], Array]:
    tokens, (heads, key_dim, value_dim) = len(batch.tokens), memory.shape[2:]
    norm = weights.norm
    if key_dim * value_dim > MAX_HEAD_VALUES or heads % rule.key_heads or (norm and norm.bias is not None):
        raise ValueError(f'no kernel runs {heads} recurrent heads of {key_dim} by {value_dim}; use backend="xla"')
    scalars = _sizes(batch, memory) | norm_scalars(norm)
    scalars |= {"heads": heads, "key_heads": rule.key_heads, "key_dim": key_dim, "value_dim": value_dim}
    scalars |= {"min_time_step": rule.min_time_step, "max_time_step": rule.max_time_step}
    scalars |= {"sigmoid_gate": rule.gate == "sigmoid", "tiled_heads": rule.tiled_heads}
    operands = _sequences(batch) | {
        "qkv": (qkv, (tokens, 2 * rule.key_heads * key_dim + heads * value_dim)),
        "time_step": (time_step, (tokens, heads)),
        "time_step_bias": (weights.time_step_bias, (heads,)),
        "log_rate": (weights.log_rate, (heads,)),
        "strength": (strength, (tokens, heads)),
        "gate": (gate, (tokens, heads * value_dim)),
        "skip": (weights.skip, (heads,)),
        "norm_scale": (norm and norm.scale, (value_dim,)),
        "state": (memory, (len(memory), 1, heads, rule.key_dim, value_dim)),
    }
    task = native.link("recurrent.recur_head", rule.is_delta)
    main = native.link("recurrent.recur", parallel=bridge.parallel(), task=task)
    results = {"out": gate.shape, "factors": (heads, tokens, FACTORS)}
    new = bridge.call(f"recur_{rule.is_delta}", main, RECUR, scalars, operands, results, ("state",))
    return new["out"], new["state"]


def _sizes(batch: Batch, state: Array) -> dict[str, int]:
    return {"sequences": len(batch.query_lengths), "tokens": len(batch.tokens), "slots": len(state)}


def _sequences(batch: Batch) -> dict[str, bridge.Shaped]:
    names = "query_starts", "query_lengths", "past_lengths", "state_slots"
    return {name: (getattr(batch, name), batch.query_lengths.shape) for name in names}
