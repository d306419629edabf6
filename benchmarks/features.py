"""What each feature costs or saves, as ratios of interleaved runs. Name some features to run only those."""

import argparse
import dataclasses
import functools
import threading
import time
from statistics import median

import jax
import numpy as np
import psutil

import jaxllm
from benchmarks import models
from jaxllm.engine.slots import Slots

random = np.random.default_rng(0)
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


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


def per_step(generate, steps=48):
    return (seconds(generate, steps + 1) - seconds(generate, 1)) / steps


def capacity(load):
    def run(model, tokens):
        model.scheduler.slots = model.scheduler.slots or Slots(model.packed, 1, tokens)
        taken = seconds(jaxllm.generate, model, ids(36), **exactly(64))
        assert model.scheduler.slots.cache.capacity == tokens
        return taken

    model = load()
    runs = {f"room for {n}": functools.partial(run, dataclasses.replace(model), n) for n in (256, 8192)}
    compare("A 100-token conversation", runs, rounds=9)


def interfaces(load):
    model, text = load(), STORY[0]["content"]
    arguments = jaxllm.pad([model.tokenizer.apply_chat_template(STORY)])
    sampling = jaxllm.Sampling.create(1, eos_token_id=[])

    def cold(function):
        jaxllm.generate(model, ids(3), max_new_tokens=1)  # So that no prefix is reused.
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
    person = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    people = {
        "type": "array",
        "minItems": 100,
        "items": person | {"required": ["name", "age"], "additionalProperties": False},
    }
    prompt = [{"role": "user", "content": "List many people with their ages, as JSON."}]
    free = functools.partial(seconds, jaxllm.generate, model, prompt, **exactly(128))
    bound = functools.partial(seconds, jaxllm.generate, model, prompt, max_new_tokens=128, schema=people)
    compare("128 tokens", {"free": free, "with a schema": bound}, rounds=9)


def int8_cache(load):
    prompts, runs = [ids(4000)] * 8, {}  # The prompt is prefilled once, and its slot copied.
    for kv_cache in "bfloat16", "int8":
        model = load(kv_cache=kv_cache, max_context=4096)
        jaxllm.generate(model, prompts[0], max_new_tokens=1)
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
            model.scheduler.slots = None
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
        model.scheduler.slots = None
        _, before = with_peak(functools.partial(job, size))
        small, large = seconds(job, size), seconds(job, 10 * size)
        _, after = with_peak(functools.partial(job, 10 * size))  # Apart, since watching takes time.
        print(f"{size:,} {name}: {small:.2f} s. {10 * size:,}: {large:.2f} s, {large / small:.1f}×")
        print(f"  The peak goes from {before / 1e9:.2f} to {after / 1e9:.2f} GB", flush=True)


FEATURES = {f.__name__: f for f in (capacity, interfaces, schema, int8_cache, beams, chat, growth, scale)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"any of {', '.join(FEATURES)}")
    parser.add_argument("--model", default=models.DEFAULT)
    parser.add_argument("--quantize")
    options = parser.parse_args()
    for feature in options.features or FEATURES:
        FEATURES[feature](functools.partial(jaxllm.load, options.model, quantize=options.quantize))
