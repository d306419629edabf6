"""`jaxllm bench`."""

from typing import Annotated

import typer

from jaxllm.cli.console import note, show, write_json
from jaxllm.cli.options import AsJson, Loading

BATCHES = (1, 16)


def bench(
    *,
    batch: Annotated[
        list[int] | None, typer.Option(min=1, help="A batch size; 1 and 16 by default. Repeatable.")
    ] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode in each row.")] = 64,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens to prefill.")] = 512,
    rounds: Annotated[int, typer.Option(min=1, help="Each figure is the median of so many runs.")] = 3,
    as_json: AsJson = False,
    loading: Loading,
) -> None:
    """Measure a model's speed, and how near that is to this machine's limits."""
    from jaxllm.engine.bench import product_type, time_decode, time_prefill
    from jaxllm.engine.ceilings import measure

    model = loading.load()
    if not loading.verbose:
        note(repr(model))
    if model.max_context < 2:
        raise ValueError("a context of one token has no room for a reply; raise --max-context")
    prompt_tokens, new_tokens = (min(tokens, model.max_context - 1) for tokens in (prompt_tokens, new_tokens))
    products = product_type(model.packed)
    ceilings = [measure(model.backend)]
    cases = {f"decode, batch {size}": time_decode(model, size, new_tokens, rounds) for size in batch or BATCHES}
    cases[f"prefill, {prompt_tokens} tokens"] = time_prefill(model, prompt_tokens, rounds)
    ceilings.append(measure(model.backend))  # A shared machine's limits drift, and the higher one flatters less.
    bandwidth = max(one.bytes_per_second for one in ceilings)
    peak = max(one.operations_per_second[products] for one in ceilings)

    if as_json:
        results = [
            {
                "case": case,
                "tokens_per_second": rates.tokens,
                "share_of_bandwidth": rates.bytes / bandwidth,
                "share_of_arithmetic": rates.operations / peak,
            }
            for case, rates in cases.items()
        ]
        machine = {"bytes_per_second": bandwidth, "operations_per_second": peak, "products": products}
        write_json({"model": model.name, "limits": machine, "results": results})
        return
    show(f"{'':24}{'tokens/s':>12}{'of bandwidth':>15}{'of arithmetic':>15}\n")
    for case, rates in cases.items():
        show(f"{case:24}{rates.tokens:12,.1f}{rates.bytes / bandwidth:15.1%}{rates.operations / peak:15.1%}\n")
    show(f"This machine reads {bandwidth / 1e9:,.1f} GB/s and does {peak / 1e9:,.0f} GOP/s in {products}.\n")
