"""The kinds of traffic, and a worker that times them on one engine.

Each engine is behind one call: `generate(prompts, replies, samples)` gives `samples` sequences for each prompt, of
exactly that prompt's number of tokens in `replies`. One sample is greedy, and several are drawn at temperature 1.
"""

import time
from typing import NamedTuple

import numpy as np

from benchmarks.engines import THREADS
from benchmarks.workers import PROMPT_IDS, serve

REPLY_TOKENS = (8, 72)


class Traffic(NamedTuple):
    name: str
    prompts: int
    shared: int  # Tokens that every prompt starts with.
    shortest: int  # A prompt's own tokens, after those.
    longest: int
    samples: int = 1


TRAFFIC = {
    "document": Traffic("24 questions on one document of 700 tokens", 24, shared=700, shortest=8, longest=24),
    "samples": Traffic("8 samples of each of 4 prompts of 300 tokens", 4, 0, shortest=300, longest=300, samples=8),
    "mixed": Traffic("32 prompts of 12 to 1,100 tokens", 32, shared=0, shortest=12, longest=1100),
}


def choices(engine, kind):
    """The settings to try, with the likeliest value first."""
    if engine == "jaxllm":
        return {"weights": [kind]}
    return {
        "weights": [kind],
        "threads": THREADS,
        "kv_cache": ["u8", "bf16"],
        "batched_tokens": [1024, 256, 4096],
        "split_fuse": [True, False],
    }


def jaxllm_engine(path, rows):
    import jaxllm

    model = jaxllm.load(path, max_batch=rows)

    def generate(prompts, replies, samples):
        settings = dict(max_new_tokens=replies, eos_token_id=[], repetition_penalty=1.0, temperature=0.0)
        if samples > 1:
            settings |= dict(num_return_sequences=samples, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
        return [result.tokens for result in jaxllm.generate(model, prompts, **settings)]

    return generate


def openvino_engine(path, rows, threads, kv_cache, batched_tokens, split_fuse):
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = 2  # GB. It holds any one call, so that no time goes on growing it.
    scheduler.dynamic_split_fuse = split_fuse
    longest = max(traffic.shared + traffic.longest for traffic in TRAFFIC.values())
    # A prompt that is not split must fit in one step.
    scheduler.max_num_batched_tokens = batched_tokens if split_fuse else max(batched_tokens, longest)
    properties = {"INFERENCE_NUM_THREADS": threads, "KV_CACHE_PRECISION": kv_cache}
    pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)

    def generate(prompts, replies, samples):
        sampling = dict(num_return_sequences=samples, do_sample=True, temperature=1.0) if samples > 1 else {}
        settings = [genai.GenerationConfig(max_new_tokens=count, ignore_eos=True, **sampling) for count in replies]
        results = pipeline.generate([openvino.Tensor(np.array([ids])) for ids in prompts], settings)
        return [tokens for result in results for tokens in result.m_generation_ids]

    return generate


ENGINES = {"jaxllm": jaxllm_engine, "openvino": openvino_engine}


def measure(generate, traffic, random):
    """New tokens per second of one whole call, prefill included."""
    order = np.random.default_rng(0)  # Every round and engine gets the same lengths.
    lengths = order.permutation(np.geomspace(traffic.shortest, traffic.longest, traffic.prompts).round().astype(int))
    replies = order.permutation(np.linspace(*REPLY_TOKENS, traffic.prompts).round().astype(int)).tolist()
    shared = random.integers(*PROMPT_IDS, traffic.shared).tolist()  # Fresh ids, so no call finds another's prefixes.
    prompts = [shared + random.integers(*PROMPT_IDS, length).tolist() for length in lengths]

    began = time.perf_counter()
    sequences = generate(prompts, replies, traffic.samples)
    elapsed = time.perf_counter() - began
    expected = np.repeat(replies, traffic.samples).tolist()
    assert [len(tokens) for tokens in sequences] == expected, "the replies have other lengths than were asked for"
    return sum(expected) / elapsed


def start(engine, path, tasks, settings):
    rows = max(traffic.prompts * traffic.samples for traffic in TRAFFIC.values())
    generate, random = ENGINES[engine](path, rows, **settings), np.random.default_rng(0)
    return lambda task: measure(generate, Traffic(*task), random)


if __name__ == "__main__":
    serve(start)
