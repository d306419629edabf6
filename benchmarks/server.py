"""What reasoning, strict tools and a protocol together cost, against plain `generate` on the same batch.

The server is `jaxllm serve` in a process of its own. This process holds a second copy of the model for `generate`,
and plays the streaming clients with bare sockets. The chat template opens a reasoning block and end tokens are biased
against, so any model reasons up to its budget and then makes the call that `tool_choice` asks for.

Plain `generate` gets the same prompts as token ids and writes as many tokens for each, with no template, parser or
grammar. Every run starts with no cached prefix, and the order of the runs turns from round to round.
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
import uuid
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np

import jaxllm
from benchmarks.models import DEFAULT
from benchmarks.report import table

RUN_SECONDS = 600
MAX_CALL_TOKENS = 160
TARGET = 0.95
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }}
{% endfor %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
<think>
"""
CITIES = ["Oslo", "Lima", "Cairo", "Delhi", "Quito", "Perth", "Hanoi", "Accra"]
FIELDS = {"city": {"enum": CITIES}, "days": {"type": "integer", "minimum": 1, "maximum": 14}}
PARAMETERS = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
FUNCTION = {"name": "weather", "description": "A city's forecast.", "parameters": PARAMETERS, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]


class Protocol(NamedTuple):
    path: str
    messages_field: str
    budget_field: str
    fields: dict
    reasoning_mark: bytes  # Only an event with reasoning has this.
    call_mark: bytes


ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
PROTOCOLS = {
    "chat": Protocol(
        "/v1/chat/completions",
        "messages",
        "max_tokens",
        ONE_CALL | {"tools": TOOLS, "stream_options": {"include_usage": True}},
        b'"reasoning_content"',
        b'"finish_reason":"tool_calls"',
    ),
    "responses": Protocol(
        "/v1/responses",
        "input",
        "max_output_tokens",
        ONE_CALL | {"tools": [{"type": "function", **FUNCTION}]},
        b"reasoning_text.delta",
        b"function_call_arguments.done",
    ),
    "messages": Protocol(
        "/v1/messages",
        "messages",
        "max_tokens",
        {
            "tools": [{"input_schema" if name == "parameters" else name: value for name, value in FUNCTION.items()}],
            "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        },
        b"thinking_delta",
        b'"stop_reason":"tool_use"',
    ),
}


class Run(NamedTuple):
    tokens: int
    first_token_seconds: tuple = ()  # One for each client.


@contextmanager
def server(options):
    """Gives its port."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items() if value is not None]
    command = [sys.executable, "-m", "jaxllm", "serve", "--port=0", "--no-warm-up", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "JAXLLM_API_KEY"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            for line in process.stderr:
                print(line, end="", file=sys.stderr)
                if found := re.search(r"http://127\.0\.0\.1:(\d+)/v1", line):
                    faults = (line for line in process.stderr if " 200 " not in line)
                    threading.Thread(target=sys.stderr.writelines, args=[faults], daemon=True).start()
                    yield int(found[1])
                    return
            raise SystemExit("the server did not start")
        finally:
            process.terminate()
            try:
                process.wait(30)
            finally:
                process.kill()


async def client(port, protocol, body):
    """It does as little as it can while the server runs, since they share the cores."""
    start, received = time.perf_counter(), bytearray()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    payload = json.dumps(body)
    head = f"POST {protocol.path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json"
    writer.write(f"{head}\r\nContent-Length: {len(payload)}\r\n\r\n{payload}".encode())
    while protocol.reasoning_mark not in received and not reader.at_eof():
        received += await reader.read(1 << 16)
    first_token_seconds = time.perf_counter() - start
    received += await reader.read()
    writer.close()
    if protocol.reasoning_mark not in received or protocol.call_mark not in received:
        raise RuntimeError(f"a reply did not reason and call the tool: {received[-1000:].decode()}")
    *_, tokens = re.findall(rb'"(?:completion|output)_tokens":(\d+)', received)
    return Run(int(tokens), (first_token_seconds,))


class Workload:
    def __init__(self, model, port, clients, reasoning_tokens):
        self.model, self.port = model, port
        questions = [f"Trip {index}: what should I pack for {CITIES[index % len(CITIES)]}?" for index in range(clients)]
        self.conversations = [[{"role": "user", "content": question}] for question in questions]
        self.budget = reasoning_tokens + MAX_CALL_TOKENS
        self.sampling = {"temperature": 0, "logit_bias": dict.fromkeys(model.config.eos_ids, -100)}
        self.reasoning = {"max_reasoning_tokens": reasoning_tokens}
        self.replies = []  # Of the last `with_tools`. Greedy decoding gives the same in every run.

    def with_tools(self):
        settings = self.sampling | self.reasoning | ONE_CALL
        self.replies = self._generate(self.conversations, tools=TOOLS, max_new_tokens=self.budget, **settings)
        assert all(reply.reasoning and reply.tool_calls for reply in self.replies), self.replies
        return Run(sum(len(reply.tokens) for reply in self.replies))

    def plain(self):
        prompts = [reply.prompt_tokens for reply in self.replies]
        budgets = [len(reply.tokens) for reply in self.replies]
        results = self._generate(prompts, max_new_tokens=budgets, eos_token_id=[], **self.sampling)
        return Run(sum(len(result.tokens) for result in results))

    def served(self, protocol):
        shared = protocol.fields | self.sampling | self.reasoning | {protocol.budget_field: self.budget}
        shared |= {"stream": True, "cache_salt": uuid.uuid4().hex}

        async def clients():
            bodies = [shared | {protocol.messages_field: messages} for messages in self.conversations]
            async with asyncio.timeout(RUN_SECONDS):
                return await asyncio.gather(*(client(self.port, protocol, body) for body in bodies))

        runs = asyncio.run(clients())
        return Run(sum(run.tokens for run in runs), sum((run.first_token_seconds for run in runs), ()))

    def _generate(self, prompts, **settings):
        for scheduler in self.model.engine.schedulers:
            scheduler.pages.trim_idle(0)
        return jaxllm.generate(self.model, prompts, **settings)


def measure(runs, seconds):
    """Each run's tokens per second in every round, and its clients' times to first token."""
    speeds, waits = {name: [] for name in runs}, {name: [] for name in runs}
    order, start, rounds = list(runs), time.perf_counter(), 0
    while rounds == 0 or (time.perf_counter() - start) * (rounds + 1) / rounds < seconds:
        for name in order:
            began = time.perf_counter()
            run = runs[name]()
            speeds[name].append(run.tokens / (time.perf_counter() - began))
            waits[name] += run.first_token_seconds
        order = order[2:] + order[:2]
        rounds += 1
    return speeds, waits


def report(speeds, waits):
    rows = [["run", "tokens/s", "of plain generate", "range", "first token, ms (median, 99th)"]]
    for name, rounds in speeds.items():
        ratios = np.array(rounds) / speeds["generate"]  # Within a round, since the machine drifts.
        first = "{:.0f}, {:.0f}".format(*np.percentile(waits[name], [50, 99]) * 1000) if waits[name] else ""
        spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
        rows.append([name, f"{np.median(rounds):.0f}", f"{np.median(ratios):.2f}", spread, first])
    return f"{table(rows)}\n\nMedians of {len(speeds['generate'])} rounds. The target for each protocol is {TARGET}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT)
    parser.add_argument("--quantize", choices=["int8", "int4"])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--reasoning-tokens", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=70, help="For the rounds, after loading and compiling.")
    arguments = parser.parse_args()

    options = {"quantize": arguments.quantize, "backend": arguments.backend, "max_batch": arguments.clients}
    options["chat_template"] = TEMPLATE
    model = jaxllm.load(arguments.model, **options)
    with server({"model": arguments.model, **options}) as port:
        work = Workload(model, port, arguments.clients, arguments.reasoning_tokens)
        runs = {"generate": work.plain, "generate, reasoning and tools": work.with_tools}
        runs |= {name: partial(work.served, protocol) for name, protocol in PROTOCOLS.items()}
        for compile_programs in work.with_tools, work.plain, runs["chat"]:
            compile_programs()
        speeds, waits = measure(runs, arguments.seconds)
    prompt, new = (np.mean([len(getattr(one, name)) for one in work.replies]) for name in ("prompt_tokens", "tokens"))
    print(model)
    print(f"{arguments.clients} clients at once. Each has {prompt:.0f} tokens of prompt and {new:.0f} of reply.\n")
    print(report(speeds, waits))


if __name__ == "__main__":
    main()
