"""Time jaxllm on one accelerator, on random weights in real shapes, against transformers at its fastest.

    python -m benchmarks.accelerator

transformers runs first and in a process of its own, with torch.compile and a static cache. If torch is in another
environment, name its interpreter with --torch-python. To check the script on a CPU, give --models tiny.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

H100_BANDWIDTH = 3350  # GB/s, of the SXM card.


def time_jaxllm(config, mode, options):
    """Rates for decoding one row, decoding a batch, and prefilling."""
    import jax

    import jaxllm
    from jaxllm.engine.bench import time_decode, time_prefill
    from jaxllm.formats import Checkpoint
    from jaxllm.model.params import random_tensor, specs

    tensors = specs(config)
    keys = dict(zip(tensors, jax.random.split(jax.random.key(0), len(tensors)), strict=True))
    checkpoint = Checkpoint(config, lambda name: random_tensor(tensors[name], config, keys[name]), None, {}, None)
    model = jaxllm.load(checkpoint, quantize=mode)
    decoding = [time_decode(model, batch, options.tokens, options.rounds) for batch in (1, options.batch)]
    return *decoding, time_prefill(model, options.prompt, options.rounds)


def time_transformers(sizes, batch, tokens, prompt, rounds):
    """Tokens per second in the same three cases, timed in the same way."""
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes), dtype=torch.bfloat16)
    model.eval().generation_config.eos_token_id = None
    compiling = transformers.CompileConfig(fullgraph=True, mode="reduce-overhead")
    compiling._compile_all_devices = True  # Or it would compile only on a GPU.

    def seconds(rows, length, new):
        times = []
        for _ in range(2 + rounds):  # One call compiles, and the next records CUDA graphs.
            ids = torch.randint(sizes["vocab_size"], (rows, length), device=device)
            settings = {"max_new_tokens": new, "cache_implementation": "static", "compile_config": compiling}
            start = time.perf_counter()
            model.generate(ids, attention_mask=torch.ones_like(ids), **settings).tolist()
            times.append(time.perf_counter() - start)
        return statistics.median(times[2:])

    decoding = [rows * tokens / (seconds(rows, 8, 1 + tokens) - seconds(rows, 8, 1)) for rows in (1, batch)]
    return *decoding, prompt / seconds(1, prompt, 1)


def ask_transformers(config, options):
    sizes = {
        "vocab_size": config.vocab,
        "hidden_size": config.width,
        "intermediate_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.context,
        "tie_word_embeddings": config.tied_head,
    }
    arguments = sizes, options.batch, options.tokens, options.prompt, options.rounds
    code = f"import json, benchmarks.accelerator as a; print(json.dumps(a.time_transformers{arguments}))"
    output = subprocess.run([options.torch_python, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main(arguments=None):
    import jax

    from benchmarks.compiled import MODELS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama-3.2-1b", "llama-3-8b"])
    parser.add_argument("--weights", nargs="+", choices=(kinds := ["bfloat16", "int8", "int4"]), default=kinds)
    parser.add_argument("--bandwidth", type=float, default=H100_BANDWIDTH, help="of the device's memory, in GB/s")
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--no-transformers", action="store_true")
    for name, default in {"batch": 32, "tokens": 200, "prompt": 2048, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args(arguments)
    # JAX keeps most of a GPU's memory once it has started.
    rivals = {name: ask_transformers(MODELS[name], options) for name in options.models if not options.no_transformers}
    print(
        f"{jax.devices()[0].device_kind}, jax {jax.__version__}. Tokens per second, and jaxllm's over transformers'.\n"
    )
    columns = ["model", "engine", "batch 1", f"batch {options.batch}", f"prefill {options.prompt}"]
    print(*["", *columns, f"batch 1, share of {options.bandwidth:,.0f} GB/s", "\n" + "|---" * 6], "", sep="|")
    for name in options.models:
        if rival := rivals.get(name):
            print("", name, "transformers, bfloat16", *(f"{rate:,.0f}" for rate in rival), "", "", sep="|")
        for weights in options.weights:
            rates = time_jaxllm(MODELS[name], None if weights == "bfloat16" else weights, options)
            cells = [
                f"{r.tokens:,.0f}" + (f" ({r.tokens / rival[i]:.2f}×)" if rival else "") for i, r in enumerate(rates)
            ]
            share = f"{rates[0].bytes / 1e9 / options.bandwidth:.0%}"
            print("", name, f"jaxllm, {weights}", *cells, share, "", sep="|", flush=True)


if __name__ == "__main__":
    main()
