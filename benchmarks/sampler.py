"""Times one sampling step against rivals: `python -m benchmarks.sampler`. It needs torch, and transformers on a CPU.

On a CPU the rival is transformers' logits processors, and on a GPU a compiled PyTorch sampler in a CUDA graph. jaxllm's
steps run inside one jitted loop, as they do in decoding, and include the log-probability and the state's update, which
the rivals leave out. Contenders take turns, and each figure is the median over the rounds.
"""

import argparse
import functools
import os
import statistics
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card.

import jax
import numpy as np
import torch

from jaxllm.backend import Backend, Choice
from jaxllm.ops.gpu import COMPILER_OPTIONS
from jaxllm.ops.sample import sample
from jaxllm.sampling import SamplerState, Sampling

HISTORY = 512  # Tokens before the first step, half of them prompt.
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
CASES = {
    "all on": {"temperature": 0.8, "top_k": 50, "top_p": 0.9, **PENALTIES},
    "top-p alone": {"temperature": 1.0, "top_p": 0.9},
    "greedy": {},
}


def jaxllm_sampler(name, logits, tokens, settings, steps):
    batch, vocab = logits.shape
    sampling = Sampling.create(batch, seed=0, **settings).with_default_eos(())
    state = SamplerState.create(sampling, tokens, np.full(batch, HISTORY), vocab, np.full(batch, HISTORY // 2))
    arguments = jax.device_put((logits, sampling, state))
    return lambda: jax.block_until_ready(draws(name, steps, *arguments))


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def draws(name, steps, logits, sampling, state):
    def step(state, _):
        # The barrier keeps work on the logits and the settings from being hoisted out of the loop.
        inputs = jax.lax.optimization_barrier((logits, sampling, state))
        token, logprob, new = sample(*inputs, backend=Backend(sample=Choice(name)))
        return new, (token, logprob)

    return jax.lax.scan(step, state, length=steps)[1]


def transformers_sampler(logits, tokens, settings, steps):
    import transformers

    makers = {  # transformers has no presence or frequency penalty.
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    used = [name for name in makers if settings.get(name, 1) != 1]
    processors = transformers.LogitsProcessorList(makers[name](settings[name]) for name in used)
    logits, tokens = torch.tensor(logits), torch.tensor(tokens).long()

    def run():
        for _ in range(steps):
            scores = processors(tokens, logits)
            scores.softmax(-1).multinomial(1) if settings else scores.argmax(-1)

    return run


def pytorch_sampler(logits, tokens, settings, steps):
    """Its settings are constants, so with top-k it sorts only k scores."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    logits, tokens = torch.tensor(logits, device=device), torch.tensor(tokens, device=device).long()
    output = tokens[:, HISTORY // 2 :]
    seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, tokens, True)
    counts = torch.zeros_like(logits).scatter_add_(1, output, torch.ones_like(output).float()).short()
    torch.compiler.reset()
    for tensor in (logits, seen, counts):
        torch._dynamo.mark_static_address(tensor)  # Or the CUDA graph copies its inputs.

    @torch.compile(mode="reduce-overhead", fullgraph=True, dynamic=False)
    def step(x, seen, counts):
        if not settings:
            return x.argmax(-1)
        if "repetition_penalty" in settings:
            repetition, presence, frequency = PENALTIES.values()
            x = torch.where(seen, torch.where(x > 0, x / repetition, x * repetition), x)
            x = x - presence * (counts > 0) - frequency * counts
        x, ids = x.topk(settings["top_k"]) if "top_k" in settings else x.sort(descending=True)
        p = (x / settings["temperature"]).softmax(-1)
        p = torch.where(p.cumsum(-1) - p < settings["top_p"], p, 0)
        return ids.gather(1, (p / torch.empty_like(p).exponential_()).argmax(-1, keepdim=True))

    def run():
        for _ in range(steps):
            torch.compiler.cudagraph_mark_step_begin()
            token = step(logits, seen, counts)
        token.cpu()

    return run


def median_microseconds(contenders, rounds):
    """`contenders` maps a name to a function and the steps that it runs."""
    times = {name: [] for name in contenders}
    for _ in range(2 + rounds):  # The first two compile and warm up.
        for name, (run, steps) in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(1e6 * (time.perf_counter() - start) / steps)
    return {name: statistics.median(values[2:]) for name, values in times.items()}


def main():
    on_cpu = jax.default_backend() == "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocab", type=int, default=151_936 if on_cpu else 128_256)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16] if on_cpu else [1, 32, 256])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    if not on_cpu and not torch.cuda.is_available():
        parser.error("JAX has an accelerator and PyTorch does not; install its CUDA build, or set JAX_PLATFORMS=cpu")
    kernel = "numba" if on_cpu else "pallas"
    rival, make_rival = ("transformers", transformers_sampler) if on_cpu else ("pytorch", pytorch_sampler)
    kernel_steps, other_steps = (50, 3) if on_cpu else (200, 20)

    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, torch {torch.__version__}")
    print(f"Microseconds a step, {options.vocab} float32 logits drawn from N(0, 3 ** 2)\n")
    print(f"| settings | batch | {kernel} | xla | {rival} | {rival} / {kernel} |\n|---|---|---|---|---|---|")
    rng = np.random.default_rng(0)
    for case, settings in CASES.items():
        for batch in options.batches:
            logits = 3 * rng.standard_normal((batch, options.vocab), np.float32)
            problem = logits, rng.integers(options.vocab, size=(batch, HISTORY), dtype=np.int32), settings
            contenders = {
                kernel: (jaxllm_sampler(kernel, *problem, kernel_steps), kernel_steps),
                "xla": (jaxllm_sampler("xla", *problem, other_steps), other_steps),
                rival: (make_rival(*problem, other_steps), other_steps),
            }
            times = median_microseconds(contenders, options.rounds)
            cells = " | ".join(f"{value:,.1f}" for value in times.values())
            print(f"| {case} | {batch} | {cells} | {times[rival] / times[kernel]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
