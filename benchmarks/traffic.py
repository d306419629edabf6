"""jaxllm beside OpenVINO GenAI's continuous batching with prefix caching, on three kinds of traffic on a Linux CPU.

A kind of traffic is one call, with replies of 8 to 72 tokens. Both engines get the same lengths, and fresh random ids
in every call. Rounds are interleaved, and OpenVINO first races its own settings, once for each model, format and kind.
"""

import argparse
import json
import sys
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

from benchmarks import models
from benchmarks.engines import CORES
from benchmarks.report import summarize, table
from benchmarks.traffic_worker import ENGINES, TRAFFIC, choices
from benchmarks.tuning import Contestant, run_round


def race(options):
    folder, cache = models.locate(options.model)
    tasks = [TRAFFIC[name] for name in options.traffic]
    with ExitStack() as stack:
        contestants = {}
        for engine in options.engines:
            contestant = Contestant(
                engine, choices(engine, options.format), folder, cache, tasks, module="benchmarks.traffic_worker"
            )
            contestants[engine] = stack.enter_context(closing(contestant))
            contestant.get_ready(options.tune if engine != "jaxllm" else "never")

        speeds = {task: {engine: [] for engine in contestants} for task in tasks}
        for number in range(options.rounds):
            print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
            run_round(contestants, tasks, number, speeds)
        return {
            "tasks": {task.name: summarize(speeds[task], ceilings={}) for task in tasks},
            "peak_bytes": {engine: contestant.peak_bytes for engine, contestant in contestants.items()},
            "settings": {e: {task.name: c.settings[task] for task in tasks} for e, c in contestants.items()},
        }


def describe(result, options):
    rows = [[options.format, *options.engines, "jaxllm / OpenVINO"]]
    for name, summary in result["tasks"].items():
        speeds = [f"{summary[engine]['tokens_per_second']:.0f}" for engine in options.engines]
        ratio = summary.get("jaxllm", {}).get("ratio")
        rows.append([name, *speeds, f"{ratio:.2f}×" if ratio else ""])
    rows.append(["peak memory, GB", *(f"{peak / 1e9:.2f}" for peak in result["peak_bytes"].values()), ""])
    return f"{table(rows)}\n\nMedian new tokens per second over {options.rounds} rounds, prefill included."


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default=models.DEFAULT, help=f"a hub name, a folder, or a random model: {', '.join(models.SHAPES)}")
    add("--format", choices=("Q8_0", "Q4_0", "f16"), default="Q8_0", help="a GGUF type that both engines read")
    add("--traffic", nargs="+", choices=TRAFFIC, default=list(TRAFFIC), help="which kinds to run")
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="which to run")
    add("--rounds", type=int, default=5, help="times that each engine runs each kind")
    add("--tune", choices=("once", "again", "never"), default="once", help="when to search OpenVINO's settings")
    add("--json", type=Path, help="a file for every round's figures and the chosen settings")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("rounds start at 1")
    return options


def main():
    options = parse_options()
    result = race(options)
    print(describe(result, options))
    if options.json:
        versions = {package: version(package) for package in ("jax", "numba", "openvino-genai")}
        record = {"model": options.model, "format": options.format, "cores": CORES, "versions": versions}
        options.json.write_text(json.dumps(record | result, indent=1))


if __name__ == "__main__":
    main()
