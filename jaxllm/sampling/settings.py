"""Sampling settings as data: one value per row, so that changing one never recompiles."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.core import Tracer
from jaxtyping import Array, Bool, Float32, Int32, UInt32

from jaxllm.sampling.limits import BIAS, SETTINGS, check_count, id_limits, is_traced, listed, per_row
from jaxllm.sampling.seeds import check_seeded, seed_words

# Lists are padded to multiples of these, so that their lengths seldom change a shape.
BIAS_BUCKET = 512
EOS_BUCKET = 16
UNUSED = -1

Setting = Any  # None, one value, or one per row: numbers, arrays or tracers.


class Sampling(struct.PyTreeNode):
    temperature: Float32[Array, "batch"]
    top_k: Int32[Array, "batch"]
    top_p: Float32[Array, "batch"]
    min_p: Float32[Array, "batch"]
    repetition_penalty: Float32[Array, "batch"]
    presence_penalty: Float32[Array, "batch"]
    frequency_penalty: Float32[Array, "batch"]
    min_new_tokens: Int32[Array, "batch"]
    penalize_prompt: Bool[Array, "batch"]
    seed: UInt32[Array, "batch 2"]  # Low word first.
    bias_ids: Int32[Array, "batch biases"]
    bias_values: Float32[Array, "batch biases"]
    eos_ids: Int32[Array, "batch ends"] | None  # None stands for the config's.

    @classmethod
    def create(
        cls,
        batch: int,
        *,
        vocab: int | None = None,
        temperature: Setting = None,
        top_k: Setting = None,
        top_p: Setting = None,
        min_p: Setting = None,
        repetition_penalty: Setting = None,
        presence_penalty: Setting = None,
        frequency_penalty: Setting = None,
        min_new_tokens: Setting = None,
        penalize_prompt: Setting = None,
        logit_bias: Mapping[int, Any] | Sequence[Mapping[int, Any] | None] | None = None,
        eos_token_id: Any = None,
        seed: Setting = None,
    ) -> "Sampling":
        """Checks and broadcasts settings. Without tracers the result is NumPy, and no device is touched.

        A row with no temperature is greedy, unless it is given a cut. Ids are held to `vocab` where it is known.
        Under `jit`, only greedy rows can do without a seed.
        """
        if batch < 1:
            raise ValueError(f"batch is {batch}, but must be at least 1")
        cuts = {"top_k": top_k, "top_p": top_p, "min_p": min_p}
        given = [_given(name, value, batch) for name, value in cuts.items()]
        others = {
            **cuts,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "min_new_tokens": min_new_tokens,
            "penalize_prompt": penalize_prompt,
        }
        bias_ids, bias_values = _biases(logit_bias, batch, vocab)
        sampling = cls(
            temperature=_column("temperature", temperature, [float(any(row)) for row in zip(*given, strict=True)]),
            **{name: _column(name, value, [SETTINGS[name].default] * batch) for name, value in others.items()},
            seed=seed_words(seed, batch),  # pyright: ignore[reportArgumentType]
            bias_ids=bias_ids,
            bias_values=bias_values,
            eos_ids=None if eos_token_id is None else _end_ids(eos_token_id, batch, vocab),
        )
        samples = [True] * batch if is_traced(sampling.temperature) else (sampling.temperature > 0).tolist()
        check_seeded(seed, samples)
        return sampling

    @classmethod
    def stack(cls, rows: Sequence["Sampling"]) -> "Sampling":
        """Joins batches on the host."""
        if len({row.eos_ids is None for row in rows}) > 1:
            raise ValueError("only some rows have end tokens; call with_default_eos on each before stacking them")
        return cls(**{name: _concatenate([getattr(row, name) for row in rows]) for name in cls.__dataclass_fields__})

    def with_default_eos(self, ids: Sequence[int]) -> "Sampling":
        return self.replace(eos_ids=_end_ids(ids, len(self.seed), None)) if self.eos_ids is None else self


def _given(name: str, value: Setting, batch: int) -> list[bool]:
    return [True] * batch if isinstance(value, Tracer) else [one is not None for one in per_row(name, value, batch)]


def _column(name: str, value: Setting, defaults: list[float]) -> Any:
    limits, batch = SETTINGS[name], len(defaults)
    if value is None:
        return np.array(defaults, limits.dtype)
    if isinstance(value, Tracer):
        check_count(name, value.shape, batch)
        return jnp.broadcast_to(limits.check(name, value).astype(limits.dtype), (batch,))
    rows = enumerate(per_row(name, value, batch))
    values = [defaults[row] if one is None else limits.check(name, one, row) for row, one in rows]
    return (jnp if is_traced(values) else np).asarray(values, limits.dtype)


def _biases(logit_bias: Any, batch: int, vocab: int | None) -> tuple[Any, Any]:
    ids, values, limits = [], [], id_limits(vocab)
    for row, bias in enumerate(per_row("logit_bias", logit_bias, batch)):
        if not isinstance(bias, Mapping | None):
            raise ValueError(f"logit_bias is a {type(bias).__name__} in row {row}, but must be a dict of id to bias")
        ids.append([limits.check("an id in logit_bias", token, row) for token in bias or {}])
        values.append([BIAS.check(f"logit_bias[{token}]", value, row) for token, value in (bias or {}).items()])
    return _padded(ids, BIAS_BUCKET, np.int32), _padded(values, BIAS_BUCKET, np.float32)


def _end_ids(ids: Any, batch: int, vocab: int | None) -> Any:
    return _padded([[id_limits(vocab).check("eos_token_id", one) for one in listed(ids)]] * batch, EOS_BUCKET, np.int32)


def _padded(rows: list[list[Any]], bucket: int, dtype: type) -> Any:
    width = max(1, -(-max(map(len, rows)) // bucket)) * bucket
    if is_traced(rows):
        return jnp.stack([jnp.full(width, UNUSED, dtype).at[: len(row)].set(jnp.asarray(row, dtype)) for row in rows])
    table = np.full((len(rows), width), UNUSED, dtype)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table


def _concatenate(parts: list[Any]) -> Any:
    if parts[0] is None:
        return None
    if parts[0].ndim == 2:
        width = max(part.shape[1] for part in parts)
        parts = [part if part.shape[1] == width else _widened(part, width) for part in parts]
    return np.concatenate(parts)


def _widened(table: Any, width: int) -> np.ndarray:
    return np.pad(table, ((0, 0), (0, width - table.shape[1])), constant_values=UNUSED)
