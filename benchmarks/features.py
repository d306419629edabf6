"""What each feature costs or saves, as ratios of interleaved runs. Name some features to run only those."""

import argparse
import dataclasses
import functools
import itertools
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import jax
import numpy as np
import psutil

import jaxllm
from benchmarks import models

random = np.random.default_rng(0)
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
ASK_FOR_PEOPLE = [{"role": "user", "content": "List many people with their ages, as JSON."}]
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
PEOPLE = {
    "type": "array",
    "minItems": 100,
    "items": PERSON | {"required": ["name", "age"], "additionalProperties": False},
}


def ids(count):
    return random.integers(256, 30_000, count).tolist()


def exactly(count):
    return {"max_new_tokens": count, "eos_token_id": []}


def seconds(function, *arguments, **settings):
    start = time.perf_counter()
    function(*arguments, **settings)
    return time.perf_counter() - start


def compare(title, runs, rounds=5):
    """Each run gives a time. Prints the medians, and the median of each round's ratio to the first run."""
    times = {name: [] for name in runs}
    for number in range(-1, rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            times[name] += [runs[name]()][: number >= 0]
    print(title)
    for name, own in times.items():
        ratio = median(a / b for a, b in zip(own, next(iter(times.values())), strict=True))
        print(f"  {name:<28}{median(own) * 1e3:10.2f} ms{ratio:8.3f}×", flush=True)


def forget_prefixes(model):
    model.engine.schedulers[0].pages.trim_idle(0)


def per_step(generate, steps=48):
    return (seconds(generate, steps + 1) - seconds(generate, 1)) / steps


def capacity(load):
    def run(model):
        return seconds(jaxllm.generate, model, ids(36), **exactly(64))

    model = load()
    runs = {f"room for {n}": functools.partial(run, dataclasses.replace(model, max_context=n)) for n in (256, 8192)}
    compare("A 100-token conversation", runs, rounds=9)


def interfaces(load):
    model, text = load(), STORY[0]["content"]
    arguments = jaxllm.pad([model.tokenizer.apply_chat_template(STORY)])
    sampling = jaxllm.Sampling.create(1, eos_token_id=[])

    def cold(function):
        forget_prefixes(model)
        return seconds(function)

    runs = {
        "generate": lambda: jaxllm.generate(model, STORY, **exactly(128)),
        "stream": lambda: list(jaxllm.stream(model, STORY, **exactly(128))),
        "Chat.stream": lambda: list(jaxllm.Chat(model).stream(text, **exactly(128))),
        "generate_tokens": lambda: jax.block_until_ready(
            jaxllm.generate_tokens(model.packed, *arguments, sampling, 128)
        ),
        "generate, all settings on": lambda: jaxllm.generate(
            model,
            STORY,
            **exactly(128),
            temperature=0.8,
            top_k=50,
            top_p=0.9,
            repetition_penalty=1.1,
            presence_penalty=0.1,
        ),
    }
    compare("128 tokens", {name: functools.partial(cold, run) for name, run in runs.items()}, rounds=9)


def schema(load):
    model = load()
    free = functools.partial(seconds, jaxllm.generate, model, ASK_FOR_PEOPLE, **exactly(128))
    bound = functools.partial(seconds, jaxllm.generate, model, ASK_FOR_PEOPLE, max_new_tokens=128, schema=PEOPLE)
    compare("128 tokens", {"free": free, "with a schema": bound}, rounds=9)


def beside_a_schema(load):
    def run(**settings):
        neighbour = jaxllm.stream(model, ASK_FOR_PEOPLE, **settings)
        next(neighbour)
        taken = seconds(jaxllm.generate, model, [ids(8) for _ in range(others)], **exactly(96))
        neighbour.close()
        return taken

    model = load()
    runs = {
        "beside a free one": functools.partial(run, **exactly(500)),
        "beside one with a schema": functools.partial(run, max_new_tokens=500, schema=PEOPLE),
    }
    for others in 1, 15:
        compare(f"{others} free requests of 96 tokens", runs, rounds=9)


def stall(load):
    def longest_wait():
        pieces, times = jaxllm.stream(model, ids(8), **exactly(4000)), []
        next(pieces)
        (prompt := threading.Thread(target=jaxllm.generate, args=(model, ids(4000)), kwargs=exactly(1))).start()
        while prompt.is_alive():
            times.append(time.perf_counter())
            next(pieces)
        pieces.close()
        return max(after - before for before, after in itertools.pairwise([*times, time.perf_counter()]))

    model = load()
    compare("A stream's longest wait while 4,000 tokens are prefilled", {"wait": longest_wait}, rounds=3)


def prompt_cache(load):
    def first_token(folder):
        """A model with nothing in memory, as in a new process once it has loaded."""
        fresh = dataclasses.replace(model, cache_options=dataclasses.replace(model.cache_options, prompt_cache=folder))
        return seconds(jaxllm.generate, fresh, document, **exactly(1))

    model, document = load(), ids(4000)
    with tempfile.TemporaryDirectory() as folder:
        runs = {
            "from disk": functools.partial(first_token, Path(folder)),
            "from cold": functools.partial(first_token, None),
        }
        compare("The first token after a document of 4,000", runs, rounds=3)


def programs(load):
    """Traffic of every length and number of rows, in waves."""
    model, compiled, lengths = load(), [], np.random.default_rng(1)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiled.append(seconds) if event.endswith("backend_compile_duration") else None
    )
    for wave in range(3):
        before = len(compiled)
        for rows in 1, 2, 3, 7, 20, 1, 5, 1, 12, 1:
            prompts = [ids(int(length)) for length in np.exp(lengths.uniform(np.log(12), np.log(1100), rows))]
            jaxllm.generate(model, prompts, max_new_tokens=lengths.integers(8, 72, rows), eos_token_id=[])
        print(
            f"Wave {wave + 1} compiled {len(compiled) - before} programs in {sum(compiled[before:]):.1f} s", flush=True
        )


def memory(load):
    model = load()
    jaxllm.generate(model, [ids(600), *(ids(10) for _ in range(15))], **exactly(8))  # Compiles.
    model, before = dataclasses.replace(model), psutil.Process().memory_info().rss
    _, peak = with_peak(lambda: jaxllm.generate(model, [ids(8000), *(ids(10) for _ in range(15))], **exactly(8)))
    needed = 8150 * model.engine.memory.groups[0].page_bytes / 64
    print(f"8,000 tokens among 15 prompts of 10 add {(peak - before) / 1e6:.0f} MB, and need {needed / 1e6:.0f} MB.")


def int8_cache(load):
    prompts, runs = [ids(4000) for _ in range(8)], {}  # Rows that shared their pages would read less memory.
    for kv_cache in "bfloat16", "int8":
        model = load(kv_cache=kv_cache, max_context=4096)
        jaxllm.generate(model, prompts, max_new_tokens=1)
        runs[kv_cache] = functools.partial(per_step, lambda n, m=model: jaxllm.generate(m, prompts, **exactly(n)), 16)
    compare("A step of 8 rows at 4,096 tokens", runs)


def beams(load):
    import torch
    import transformers

    model, prompt = load(), ids(32)
    rival = transformers.AutoModelForCausalLM.from_pretrained(model.name, dtype=torch.bfloat16)
    tokens = torch.tensor([prompt])
    settings = {"attention_mask": torch.ones_like(tokens), "do_sample": False, "num_beams": 4, "pad_token_id": 0}
    runs = {
        "4 beams": lambda n: jaxllm.generate(model, prompt, num_beams=4, **exactly(n)),
        "one row": lambda n: jaxllm.generate(model, prompt, **exactly(n)),
        "transformers, 4 beams": lambda n: rival.generate(tokens, max_new_tokens=n, min_new_tokens=n, **settings),
    }
    compare("A step", {name: functools.partial(per_step, run) for name, run in runs.items()})


def chat(load):
    chat = jaxllm.Chat(model := load())
    history = model.tokenizer.decode(model.tokenizer.encode("The tide came in and went out again. " * 300)[:1980])
    chat.messages = [{"role": "user", "content": history}, {"role": "assistant", "content": "I see."}]

    def turn(cold):
        del chat.messages[2:]
        if cold:
            forget_prefixes(model)
        else:
            jaxllm.generate(
                model, model.tokenizer.apply_chat_template(chat.messages, add_generation_prompt=False), max_new_tokens=1
            )
        return seconds(lambda: next(chat.stream(f"{random.integers(1000)} more words, please.")))

    compare("The first token after 2,000 of history", {"warm": lambda: turn(False), "cold": lambda: turn(True)})


def with_peak(function):
    """The function's result, and the most memory that was resident meanwhile."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.0005):
            sizes[0] = max(sizes[0], process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    result = function()
    done.set(), watcher.join()
    return result, sizes[0]


def growth(load):
    params = load().packed
    jaxllm.KVCache.create(params, 8, 2048).grow(4096, donate=True)  # Compiles.
    cache = jax.block_until_ready(jaxllm.KVCache.create(params, 8, 2048))
    others, layer = psutil.Process().memory_info().rss - cache.nbytes, cache.nbytes / len(cache.layers)
    grown, peak = with_peak(lambda: cache.grow(4096, donate=True))
    peak -= others
    print(f"Growing to {grown.nbytes / 1e6:.0f} MB peaks at {peak / 1e6:.0f} MB. An old layer is {layer / 1e6:.0f} MB.")


def scale(load):
    """Ten times the job should take ten times as long. Attention's own work grows with the square of the context."""
    model = load()
    jobs = {
        "prompts": (1000, lambda n: jaxllm.generate(model, [ids(2) for _ in range(n)], **exactly(2))),
        "tokens of prompt": (800, lambda n: jaxllm.generate(model, ids(n), **exactly(1))),
        "streamed tokens": (400, lambda n: list(jaxllm.stream(model, ids(4), **exactly(n)))),
        "stop strings": (100, lambda n: jaxllm.generate(model, ids(4), **exactly(64), stop=[f"<{i}>" for i in ids(n)])),
    }
    for name, (size, job) in jobs.items():
        forget_prefixes(model)
        _, before = with_peak(functools.partial(job, size))
        small, large = seconds(job, size), seconds(job, 10 * size)
        _, after = with_peak(functools.partial(job, 10 * size))  # Apart, since watching takes time.
        print(f"{size:,} {name}: {small:.2f} s. {10 * size:,}: {large:.2f} s, {large / small:.1f}×")
        print(f"  The peak goes from {before / 1e9:.2f} to {after / 1e9:.2f} GB", flush=True)


ALL = capacity, interfaces, schema, beside_a_schema, stall, prompt_cache, programs, memory, int8_cache, beams, chat
FEATURES = {feature.__name__: feature for feature in (*ALL, growth, scale)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"any of {', '.join(FEATURES)}")
    parser.add_argument("--model", default=models.DEFAULT)
    parser.add_argument("--quantize")
    options = parser.parse_args()
    for feature in options.features or FEATURES:
        FEATURES[feature](functools.partial(jaxllm.load, options.model, quantize=options.quantize))
