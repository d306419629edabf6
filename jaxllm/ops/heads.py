"""What `attend` does to queries, keys and values before they meet."""

from jaxtyping import Array, Float

from jaxllm.cache.span import Span
from jaxllm.layers import across, normalize, rope
from jaxllm.weights.nodes import Heads

ByHead = Float[Array, "batch time _ dim"]


def split_heads(qkv: list[Float[Array, "batch time _"]], heads: Heads, span: Span) -> tuple[ByHead, ByHead, ByHead]:
    """With queries and keys normed and turned."""
    q, k, v = (x.reshape(*x.shape[:2], -1, heads.dim) for x in qkv)
    q, k = normalize(q, heads.q_norm), normalize(k, heads.k_norm)
    if heads.rope:
        q, k = (rope(x, span.positions, heads.rope, span.totals) for x in (q, k))
    if heads.query_scale is not None:
        q *= across(heads.query_gains(), q)
    return q, k, v
