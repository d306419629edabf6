"""Rounds of measurements, summed up and printed."""

from statistics import median


def summarize(speeds, bandwidths, bytes_per_token):
    """`speeds` holds one task's rounds for each engine. Ratios are taken within a round, since the machine drifts."""
    summary = {}
    for engine, rounds in speeds.items():
        rivals = [other for name, other in speeds.items() if name not in (engine, "jaxllm")]
        summary[engine] = {"rounds": rounds, "tokens_per_second": median(rounds)}
        if rivals and engine == "jaxllm":
            summary[engine]["ratio"] = median(own / max(others) for own, *others in zip(rounds, *rivals, strict=True))
        if bytes_per_token:
            shares = (speed * bytes_per_token / limit for speed, limit in zip(rounds, bandwidths, strict=True))
            summary[engine]["bandwidth_share"] = median(shares)
    return summary


def describe(kind, result):
    engines = list(result["peak_bytes"])
    rows = [[kind, *engines, "jaxllm / best rival"]]
    for task, summary in result["tasks"].items():
        ratio = summary.get("jaxllm", {}).get("ratio")
        rows.append([task, *(_speed(summary[engine]) for engine in engines), f"{ratio:.2f}×" if ratio else ""])
    rows.append(["peak memory, GB", *(f"{peak / 1e9:.2f}" for peak in result["peak_bytes"].values()), ""])
    bandwidths = [bandwidth / 1e9 for bandwidth in result["bandwidths"]]
    notes = [
        f"Median tokens per second over {len(bandwidths)} rounds. In brackets, the share of the memory bandwidth, "
        f"which was {median(bandwidths):.0f} GB/s ({min(bandwidths):.0f} to {max(bandwidths):.0f}).",
        *(f"{engine} could not run: {reason}" for engine, reason in result["failed"].items()),
    ]
    return "\n".join([table(rows), "", *notes, ""])


def table(rows):
    """In Markdown, with the first row as its head."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _speed(summary):
    share = summary.get("bandwidth_share")
    return f"{summary['tokens_per_second']:.0f}" + (f" ({share:.0%})" if share else "")
