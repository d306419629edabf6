"""jaxllm beside llama.cpp, OpenVINO GenAI and transformers on a Linux CPU, in interleaved rounds on the same weights.

Decoding is timed as the difference between generating n + 1 tokens and generating one. Each rival first races its own
settings, once for each model, format and task. Peak memory is that of a process that has run every task.
"""

import argparse
import json
import math
import sys
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

from benchmarks import models
from benchmarks.engines import CORES, ENGINES, choices
from benchmarks.gguf_files import gguf_file
from benchmarks.report import describe, summarize
from benchmarks.tuning import Contestant, run_round
from benchmarks.workers import EngineFailed, Task
from jaxllm.backend import Backend, Choice
from jaxllm.config import Experts
from jaxllm.engine.ceilings import gauge
from jaxllm.formats.gguf import open_gguf
from jaxllm.formats.gguf.header import read_header

PACKAGES = ("jax", "numba", "llama-cpp-python", "openvino-genai", "torch", "transformers")


def ceilings(path, kind, task, limits):
    """The most tokens per second that memory and arithmetic each allow, in each round.

    A step reads the weights once, and each row's cache in 16 bits. Only the matrices' arithmetic is counted.
    """
    config, tensors = open_gguf(path).config, dict(read_header(path).tensors)
    embedding = tensors.pop("token_embd.weight")
    head = tensors.pop("output.weight", embedding)
    tensors.pop("per_layer_token_embd.weight", None)
    experts = config.layer_configs[-1].ffn
    chosen = experts.per_token / experts.count if isinstance(experts, Experts) else 1
    used = [(tensor, chosen if len(tensor.shape) == 3 else 1) for tensor in tensors.values()]
    used.append((head, 1 if task.steps else 1 / task.prompt))
    weights = sum(tensor.nbytes * share for tensor, share in used)
    operations = 2 * sum(math.prod(tensor.shape) * share for tensor, share in used)
    per_token = sum(2 * mixer.kv_heads * (mixer.head_dim + mixer.value_dim) for mixer in config.attentions)
    cache = per_token * (task.prompt + task.steps / 2)
    read = weights / task.rows + cache if task.steps else weights / task.prompt
    form = "bfloat16" if kind == "bf16" else "int8"
    return {
        "bandwidth": [limit.bytes_per_second / read for limit in limits],
        "arithmetic": [limit.operations_per_second[form] / operations for limit in limits],
    }


def race(kind, folder, cache, tasks, measure, options):
    path, contestants, failed = gguf_file(folder, kind, cache), {}, {}
    with ExitStack() as stack:
        for engine in (engine for engine in options.engines if choices(engine, kind)):
            contestant = stack.enter_context(closing(Contestant(engine, choices(engine, kind), folder, cache, tasks)))
            try:
                contestant.get_ready(options.tune)
                contestants[engine] = contestant
            except EngineFailed as error:
                failed[engine] = str(error)

        speeds, limits = {task: {engine: [] for engine in contestants} for task in tasks}, []
        for number in range(options.rounds):
            print(f"{kind}: round {number + 1} of {options.rounds}", file=sys.stderr)
            limits.append(measure())
            run_round(contestants, tasks, number, speeds)
        return {
            "tasks": {task.name: summarize(speeds[task], ceilings(path, kind, task, limits)) for task in tasks},
            "peak_bytes": {engine: contestant.peak_bytes for engine, contestant in contestants.items()},
            "settings": {e: {task.name: c.settings[task] for task in tasks} for e, c in contestants.items()},
            "limits": [vars(limit) for limit in limits],
            "failed": failed,
        }


def parse_options():
    def commas(text):
        return [item for item in text.split(",") if item]

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default=models.DEFAULT, help=f"a hub name, a folder, or a random model: {', '.join(models.SHAPES)}")
    add("--formats", type=commas, default="bf16,Q8_0,Q4_0,Q4_K_M", help="bf16, or types of llama.cpp's quantiser")
    add("--engines", type=commas, default=",".join(ENGINES), help="which to run")
    add("--batches", type=lambda text: list(map(int, commas(text))), default="1,16", help="rows decoded together")
    add("--context", type=int, default=16, help="tokens in each row before decoding starts")
    add("--steps", type=int, help="tokens decoded in each row; if not given, 64, or more after a long context")
    add("--prefill", type=int, default=512, help="tokens in the prefill task; 0 leaves it out")
    add("--rounds", type=int, default=5, help="times that each engine runs each task")
    add("--tune", choices=("once", "again", "never"), default="once", help="when to search the rivals' settings")
    add("--json", type=Path, help="a file for every round's figures and the chosen settings")
    options = parser.parse_args()
    if unknown := set(options.engines) - set(ENGINES):
        parser.error(f"there is no engine {min(unknown)}; choose from {', '.join(ENGINES)}")
    if min(options.rounds, options.context, *options.batches) < 1:
        parser.error("rounds, context and batches start at 1")
    return options


def main():
    options = parse_options()
    steps = options.steps or max(64, options.context // 16)  # Enough to stand out from the prefill's noise.
    tasks = [Task(f"decode, batch {rows}", rows, options.context, steps) for rows in options.batches]
    tasks += [Task(f"prefill, {options.prefill} tokens", 1, options.prefill, 0)] if options.prefill else []
    (folder, cache), measure = models.locate(options.model), gauge(Backend(linear=Choice("numba")))
    record = {"model": options.model, "cores": CORES, "context": options.context, "steps": steps}
    record |= {"versions": {package: version(package) for package in PACKAGES}, "formats": {}}
    for kind in options.formats:
        record["formats"][kind] = race(kind, folder, cache, tasks, measure, options)
        print(describe(kind, record["formats"][kind]), flush=True)
        if options.json:
            options.json.write_text(json.dumps(record, indent=1))
    if any("jaxllm" in result["failed"] for result in record["formats"].values()):
        sys.exit(1)


if __name__ == "__main__":
    main()
