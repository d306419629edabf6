"""`sample` on the CPU: one task a row, and no sort."""

import jax.numpy as jnp

from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.structs import SAMPLE
from jaxllm.sampling import SamplerState, Sampling
from jaxllm.sampling.reference import Allowed, Drawn, Logits
from jaxllm.weights.tiled import LANES, tile_count

SETTINGS = ("temperature", "top_k", "top_p", "min_p", "min_new_tokens")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


def draw(logits: Logits, sampling: Sampling, state: SamplerState, allowed: Allowed | None, limit: int) -> Drawn:
    batch, vocab = logits.shape
    ends, stride = 0 if sampling.eos_ids is None else sampling.eos_ids.shape[1], (tile_count(vocab) + 1) * LANES
    operands = {
        "logits": (logits.astype(jnp.float32), (batch, vocab)),
        **{name: (getattr(sampling, name), (batch,)) for name in (*SETTINGS, *PENALTIES)},
        **{name: (getattr(state, name), (batch,)) for name in ("biased", "steps", "done")},
        **{name: (getattr(state, name), (batch, vocab)) for name in ("history", "bias")},
        "seed": (sampling.seed, (batch, 2)),
        "eos_ids": (sampling.eos_ids, (batch, ends)),
        "allowed": (allowed, (batch, tile_count(vocab))),
    }
    scalars = {"batch": batch, "vocab": vocab, "limit": min(limit, vocab), "ends": ends, "stride": stride}
    results = {"token": (batch,), "logprob": (batch,), "scratch": (batch, 3, stride)}
    main = native.link("sample.main", parallel=bridge.parallel(), row=native.link("sample.row"))
    drawn = bridge.call("sample", main, SAMPLE, scalars, operands, results)
    return drawn["token"], drawn["logprob"]
