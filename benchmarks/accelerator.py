"""Time jaxllm on one accelerator, on random weights in real shapes, against transformers at its fastest.

    python -m benchmarks.accelerator

Each engine has a process of its own. A model's engines compile at once and then take turns, so Llama-3-8B needs 70 GB
on the card. transformers runs with torch.compile, CUDA graphs and a static cache. To check the script on a CPU, give
--models tiny.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from statistics import median

import numpy as np

from benchmarks.compiled import MODELS
from benchmarks.report import table
from jaxllm.model.params import random_tensor, specs

RIVAL = "transformers"
BYTES, SPARE_GB = {"int8": 1.1, "int4": 0.6}, 6  # For each weight, and for an engine's caches and compiler.


def jaxllm_engine(config, weights):
    """A function that generates, and the bytes that a step reads."""
    import jax

    import jaxllm
    from jaxllm.engine.bench import bytes_read
    from jaxllm.formats import Checkpoint

    tensors = specs(config)
    keys = dict(zip(tensors, jax.random.split(jax.random.key(0), len(tensors)), strict=True))
    checkpoint = Checkpoint(config, lambda name: random_tensor(tensors[name], config, keys[name]), None, {}, None)
    options = {"bfloat16": {}, "xla": {"backend": "xla"}}.get(weights, {"quantize": weights})
    model = jaxllm.load(checkpoint, **options)

    def generate(prompts, new):
        jaxllm.generate(model, prompts, max_new_tokens=new, eos_token_id=[])

    return generate, bytes_read(model.packed)


def transformers_engine(config, _):
    import torch
    import transformers

    sizes = transformers.LlamaConfig(
        vocab_size=config.vocab,
        hidden_size=config.width,
        intermediate_size=config.hidden,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_dim,
        max_position_embeddings=config.context,
        tie_word_embeddings=config.tied_head,
    )
    with torch.device(device := "cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(sizes, dtype=torch.bfloat16).eval()
    model.generation_config.eos_token_id, caches = None, {}
    compiling = transformers.CompileConfig(fullgraph=True, dynamic=False, mode="reduce-overhead")

    def generate(prompts, new):
        ids, settings = torch.tensor(prompts, device=device), {}
        if new > 1 or prompts.shape in caches:  # A prefill alone is faster without a static cache.
            cache = caches.setdefault(prompts.shape, transformers.StaticCache(sizes, prompts.shape[1] + new))
            cache.reset()
            settings = {"past_key_values": cache, "compile_config": compiling}
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **settings).tolist()

    return generate, None


def work(name, weights, tasks):
    """Answers each line of input with a round of rates. A task is rows, prompt tokens, and new ones or 0 to prefill."""
    generate, step_bytes = (transformers_engine if weights == RIVAL else jaxllm_engine)(MODELS[name], weights)
    random = np.random.default_rng(0)

    def seconds(rows, prompt, new):
        prompts, start = random.integers(MODELS[name].vocab, size=(rows, prompt)), time.perf_counter()
        generate(prompts, new)
        return time.perf_counter() - start

    def rate(rows, prompt, new):
        if not new:
            return prompt / seconds(rows, prompt, 1)
        return rows * new / (seconds(rows, prompt, 1 + new) - seconds(rows, prompt, 1))

    for _ in sys.stdin:
        print(json.dumps({"bytes": step_bytes, "rates": {task: rate(*sizes) for task, sizes in tasks.items()}}))


def start(name, engine, tasks, memory):
    code = f"from benchmarks.accelerator import work; work{name, engine, tasks}"
    weights = sum(math.prod(spec.shape) for spec in specs(MODELS[name]).values()) * BYTES.get(engine, 2)
    environment = os.environ | {"XLA_PYTHON_CLIENT_MEM_FRACTION": str((weights / 1e9 + SPARE_GB) / memory)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 1, "text": True}
    return subprocess.Popen([sys.executable, "-uc", code], env=environment, **pipes)


def ask(workers):
    for worker in workers:
        print(file=worker.stdin)
    return [json.loads(worker.stdout.readline()) for worker in workers]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama-3.2-1b", "llama-3-8b"])
    engines = [RIVAL, "bfloat16", "int8", "int4"]
    parser.add_argument("--engines", nargs="+", choices=[*engines, "xla"], default=engines)
    parser.add_argument("--bandwidth", type=float, default=3350, help="in GB/s; an H100 SXM's by default")
    parser.add_argument("--memory", type=float, default=85, help="in GB")
    for name, default in {"batch": 32, "tokens": 200, "context": 1800, "prompt": 2048, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    shared = {
        "batch 1": (1, 32, options.tokens),
        f"batch {options.batch}": (options.batch, 32, options.tokens),
        f"prefill, {options.prompt:,}": (1, options.prompt, 0),
    }
    tasks = shared | {f"batch 1 after {options.context:,}": (1, options.context, options.tokens)}
    rounds = [{} for _ in range(options.rounds)]
    for name in options.models:
        workers = {e: start(name, e, shared if e == RIVAL else tasks, options.memory) for e in options.engines}
        ask(workers.values())
        for one in rounds:
            one |= {(name, engine): ask([worker])[0] for engine, worker in workers.items()}
        for worker in workers.values():
            worker.communicate()

    def cell(name, engine, task):
        if task not in rounds[0][name, engine]["rates"]:
            return ""
        text = f"{median(one[name, engine]['rates'][task] for one in rounds):,.0f}"
        if engine == RIVAL or RIVAL not in options.engines or task not in shared:
            return text
        ratio = median(one[name, engine]["rates"][task] / one[name, RIVAL]["rates"][task] for one in rounds)
        return f"{text} ({ratio:.2f}×)"

    def share(key):
        rate, step_bytes = median(one[key]["rates"]["batch 1"] for one in rounds), rounds[0][key]["bytes"]
        return f"{rate * step_bytes / 1e9 / options.bandwidth:.0%}" if step_bytes else ""

    rows = [[*key, *(cell(*key, task) for task in tasks), share(key)] for key in rounds[0]]
    print(table([["model", "engine", *tasks, f"batch 1, of {options.bandwidth:,.0f} GB/s"], *rows]))


if __name__ == "__main__":
    main()
