"""`select` on the CPU: calls the kernel, which writes the new blocks' keys in place."""

from jaxtyping import Array, Float, UInt32

from jaxllm.cache.batch import Batch
from jaxllm.config import PAGE, IndexedAttention
from jaxllm.ops.cpu import bridge, native
from jaxllm.ops.cpu.structs import SELECT

MAX_BLOCKS = 1 << 19  # A query's scores lie in the thread's stack.


def select(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens dim"],
    config: IndexedAttention,
    batch: Batch,
    keys: Array,
) -> tuple[UInt32[Array, "tokens words"], Array]:
    table, tokens, dim = batch.page_table(None), len(batch.tokens), config.head_dim
    sequences, table_width = table.shape
    if table_width * PAGE // config.block > MAX_BLOCKS:
        raise ValueError(f'no kernel indexes over {MAX_BLOCKS * config.block:,} tokens; use backend="xla"')
    scalars = {
        "tokens": tokens,
        "sequences": sequences,
        "table_width": table_width,
        "pages": len(keys),
        "heads": config.heads,
        "dim": dim,
        "block": config.block,
        "chosen": config.budget // config.block,
    }
    operands = {
        "q": (q, (tokens, config.heads, dim)),
        "k": (k, (tokens, dim)),
        **{name: (getattr(batch, name), (tokens,)) for name in ("positions", "sequence_of_token", "live")},
        "page_table": (table, table.shape),
        "keys": (keys, (len(keys), 1, PAGE // config.block, dim)),
    }
    main = native.link("select.main", parallel=bridge.parallel(), task=native.link("select.choose"))
    new = bridge.call("select", main, SELECT, scalars, operands, {"out": (tokens, table_width * PAGE // 32)}, ("keys",))
    return new["out"], new["keys"]
