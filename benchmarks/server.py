"""The server's throughput with streaming clients against `generate`'s on the same batch, and time to first token.

The server is `jaxllm serve` in a process of its own. This process holds a second copy of the model for `generate`,
and plays the clients with bare sockets. The two take turns on the same prompts, which are fresh in every round, so
that no prefix is cached. End tokens are banned, so that every reply has the same length.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np

import jaxllm
from benchmarks.models import DEFAULT

WARM_UP = 2  # Rounds that compile, and are not counted.
ROUND_SECONDS = 600


@contextmanager
def server(options):
    """Gives its port."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    command = [sys.executable, "-m", "jaxllm", "serve", "--port=0", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "JAXLLM_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", line):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
                    yield int(found[1])
                    return
            raise SystemExit("the server did not start")
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


async def client(port, body):
    """The seconds until the first text, and the number of new tokens."""
    start, first, usage = time.perf_counter(), None, None
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    payload = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json"
    writer.write(f"{head}\r\nContent-Length: {len(payload)}\r\n\r\n{payload}".encode())
    async for line in reader:
        if b'{"error":' in line:
            raise RuntimeError(line.decode())
        if line.startswith(b"data: {"):
            first, usage = first or time.perf_counter(), line
    writer.close()
    return first - start, json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"]


async def clients(port, bodies):
    async with asyncio.timeout(ROUND_SECONDS):
        return await asyncio.gather(*(client(port, body) for body in bodies))


def measure(model, port, prompts, tokens, server_first):
    """Tokens per second of `generate` and of the server, and each client's time to first token."""
    bias, waits = dict.fromkeys(model.config.eos_ids, -100), []

    def direct():
        results = jaxllm.generate(model, prompts, max_new_tokens=tokens, temperature=0, logit_bias=bias)
        return sum(len(result.tokens) for result in results)

    def served():
        bodies = [{"prompt": prompt, "max_tokens": tokens, "temperature": 0, "logit_bias": bias} for prompt in prompts]
        answers = asyncio.run(clients(port, bodies))
        waits.extend(wait for wait, _ in answers)
        return sum(count for _, count in answers)

    speeds = {}
    for run in (served, direct) if server_first else (direct, served):
        start = time.perf_counter()
        speeds[run] = run() / (time.perf_counter() - start)
    return speeds[direct], speeds[served], waits


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    options = {"quantize": arguments.quantize, "backend": arguments.backend, "max_batch": arguments.clients}
    model, random, rounds = jaxllm.load(arguments.model, **options), np.random.default_rng(0), []
    with server({"model": arguments.model, **options}) as port:
        for index in range(WARM_UP + arguments.rounds):
            prompts = random.integers(model.tokenizer.size, size=(arguments.clients, arguments.prompt_tokens))
            rounds.append(measure(model, port, prompts.tolist(), arguments.new_tokens, server_first=index % 2))
    direct, served, waits = map(np.array, zip(*rounds[WARM_UP:], strict=True))
    ratios, (median, worst) = served / direct, np.percentile(waits, [50, 99]) * 1000
    print(model)
    print(f"{arguments.clients} clients at once, {arguments.prompt_tokens} + {arguments.new_tokens} tokens each")
    print(f"generate: {np.median(direct):.0f} tokens/s; server: {np.median(served):.0f} tokens/s (medians)")
    print(
        f"server / generate: {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}, {len(ratios)} rounds)"
    )
    print(f"time to first token: median {median:.0f} ms, 99th percentile {worst:.0f} ms ({waits.size} requests)")


if __name__ == "__main__":
    main()
