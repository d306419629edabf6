"""What the sampler remembers about each row between steps."""

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Float32, Int, Int32, UInt16

from jaxllm.sampling.settings import Sampling
from kernels_pallas.scores import IN_PROMPT, MAX_COUNT


class SamplerState(struct.PyTreeNode):
    # The top bit says that the token is in the prompt. The rest is the count that presence and frequency use.
    history: UInt16[Array, "batch vocab"]
    bias: Float32[Array, "batch vocab"]
    biased: Bool[Array, "batch"]  # Kernels read `bias` only for these rows.
    steps: Int32[Array, "batch"]  # New tokens so far.
    done: Bool[Array, "batch"]

    @classmethod
    def create(
        cls,
        sampling: Sampling,
        tokens: Int[Array, "batch time"],
        lengths: Int[Array, "batch"],
        vocab: int,
        prompt_lengths: Int[Array, "batch"] | None = None,
    ) -> "SamplerState":
        """The state after `tokens`. Those from `prompt_lengths` on are earlier output, which resumes a row."""
        tokens, lengths = jnp.asarray(tokens), jnp.asarray(lengths, jnp.int32)
        prompt_lengths = lengths if prompt_lengths is None else jnp.asarray(prompt_lengths, jnp.int32)
        batch, time = tokens.shape
        if len(sampling.seed) != batch:
            raise ValueError(f"the settings have {len(sampling.seed)} rows and the tokens {batch}; make them agree")

        def tally(ids: Array, values: Array) -> Array:
            entries = jnp.zeros((batch, vocab), values.dtype).at[jnp.arange(batch)[:, None], ids]
            return entries.add(values, mode="drop", wrap_negative_indices=False)

        positions = jnp.arange(time, dtype=jnp.int32)[None]
        in_prompt = positions < prompt_lengths[:, None]
        counted = (positions < lengths[:, None]) & (~in_prompt | sampling.penalize_prompt[:, None])
        counts = jnp.minimum(tally(tokens, counted.astype(jnp.int32)), MAX_COUNT)
        history = jnp.where(tally(tokens, in_prompt.astype(jnp.int32)) > 0, counts | IN_PROMPT, counts)
        return cls(
            history=history.astype(jnp.uint16),
            bias=tally(sampling.bias_ids, sampling.bias_values),
            biased=jnp.any(sampling.bias_ids >= 0, axis=1),
            steps=lengths - prompt_lengths,
            done=jnp.zeros(batch, bool),
        )

    def put(self, slots: Int[Array, "rows"], rows: "SamplerState") -> "SamplerState":
        """Sets these slots to `rows`. A slot number out of range sets nothing."""

        def set_slots(old: Array, new: Array) -> Array:
            return jnp.asarray(old).at[jnp.asarray(slots)].set(new, mode="drop", wrap_negative_indices=False)

        return jax.tree.map(set_slots, self, rows)

    def advance(self, token: Int32[Array, "batch"], sampling: Sampling) -> "SamplerState":
        """Records a drawn token in each row that is not done."""
        entries = jnp.asarray(self.history).at[jnp.arange(len(token)), token]
        counts = ~self.done & (entries.get() & MAX_COUNT < MAX_COUNT)
        ends = False if sampling.eos_ids is None else jnp.any(sampling.eos_ids == token[:, None], axis=1)
        return self.replace(
            history=entries.add(counts.astype(jnp.uint16), indices_are_sorted=True, unique_indices=True),
            steps=self.steps + (~self.done).astype(jnp.int32),
            done=self.done | ends,
        )
