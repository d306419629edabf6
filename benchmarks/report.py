"""Rounds of measurements, summed up and printed."""

from operator import truediv
from statistics import median


def summarize(speeds, ceilings):
    """`speeds` holds one task's rounds for each engine. Ratios are taken within a round, since the machine drifts."""
    summary = {}
    for engine, rounds in speeds.items():
        rivals = [other for name, other in speeds.items() if name not in (engine, "jaxllm")]
        summary[engine] = {"rounds": rounds, "tokens_per_second": median(rounds)}
        if rivals and engine == "jaxllm":
            summary[engine]["ratio"] = median(own / max(others) for own, *others in zip(rounds, *rivals, strict=True))
        summary[engine]["shares"] = {name: median(map(truediv, rounds, most)) for name, most in ceilings.items()}
    return summary


def describe(kind, result):
    engines = list(result["peak_bytes"])
    rows = [[kind, *engines, "jaxllm / best rival"]]
    for task, summary in result["tasks"].items():
        ratio = summary.get("jaxllm", {}).get("ratio")
        rows.append([task, *(_speed(summary[engine]) for engine in engines), f"{ratio:.2f}×" if ratio else ""])
    rows.append(["peak memory, GB", *(f"{peak / 1e9:.2f}" for peak in result["peak_bytes"].values()), ""])
    bandwidths = [limit["bytes_per_second"] / 1e9 for limit in result["limits"]]
    form = "bfloat16" if kind == "bf16" else "int8"
    peak = median(limit["operations_per_second"][form] for limit in result["limits"]) / 1e9
    notes = [
        f"Median tokens per second over {len(bandwidths)} rounds. In brackets, the shares of the memory bandwidth, "
        f"{median(bandwidths):.0f} GB/s ({min(bandwidths):.0f} to {max(bandwidths):.0f}), "
        f"and of the peak {form} arithmetic, {peak:,.0f} GOP/s.",
        *(f"{engine} could not run: {reason}" for engine, reason in result["failed"].items()),
    ]
    return "\n".join([table(rows), "", *notes, ""])


def table(rows):
    """In Markdown, with the first row as its head."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _speed(summary):
    shares = ", ".join(f"{share:.0%}" for share in summary["shares"].values())
    return f"{summary['tokens_per_second']:.0f} ({shares})"
