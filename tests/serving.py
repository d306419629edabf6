"""The tiny Llama with a template that knows tools, a way to script its replies, and its server as a process."""

import json
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import jaxllm
from jaxllm.engine import settings
from jaxllm.text.tokenizer import Tokenizer

FOLDER = Path(__file__).parent / "fixtures" / "families" / "llama"
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{%- for message in messages %}{{ message.role }}: {{ message.content }}
{%- for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}{{ eos_token }}
{%- endfor %}{{ mood }}assistant:"""
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}},
    {"type": "function", "function": {"name": "now"}},
]
HERMES = (
    'On it.<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
)
LLAMA = '{"name": "weather", "parameters": {"city": "Oslo"}}'
SCRIPTS = {"hermes": HERMES, "llama": LLAMA, "prose": 'No {"name": "weather"} <tool_ today 🦊'}
SCRIPTS |= {"fault": None, "cut": "Half of a"}  # These fail: before the reply, and in the middle of it.


def load(template=TEMPLATE, backend="xla", **options):
    model = jaxllm.load(FOLDER, backend=backend, **options)
    model.tokenizer = Tokenizer(model.tokenizer.definition, model.tokenizer.settings | {"chat_template": template})
    return model


def say(text):
    return [{"role": "user", "content": text}]


class Script:
    """Stands in for a grammar and allows only the next token, so the real sampler and scheduler write the reply."""

    def __init__(self, tokens):
        self.tokens = tokens

    def fill(self, row):
        row[:] = 0
        row[self.tokens[0] // 32] = 1 << self.tokens[0] % 32

    def advance(self, token):
        assert token == self.tokens.pop(0)
        if not self.tokens:
            raise ValueError("the script was cut")


def scripted(equipped):
    """Wraps the last step of making a request: a prompt with "play NAME" in it gets that script as its reply."""

    def wrapper(request, model, *others):
        prompt = model.tokenizer.decode(request.prompt)
        if played := re.search(f"play ({'|'.join(SCRIPTS)})", prompt):
            if SCRIPTS[played[1]] is None:
                raise KeyError(prompt)
            tokens = model.tokenizer.encode(SCRIPTS[played[1]], add_special_tokens=False)
            request.grammar = Script(tokens if played[1] == "cut" else [*tokens, model.tokenizer.eos_id])
        return equipped(request, model, *others)

    return wrapper


@contextmanager
def server(log, **options):
    """Gives the process and its base URL. What it prints goes to the file `log`."""
    command = [sys.executable, "-m", "tests.serving", json.dumps(options)]
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=FOLDER.parents[3])
    try:
        wait_for(lambda: "/v1\n" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        yield process, re.search(r"http://\S+/v1", log.read_text())[0]
    finally:
        process.send_signal(signal.SIGTERM)
        try:
            process.wait(30)
        finally:
            process.kill()


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.02)


def with_small_buffers(listen):
    """Sockets usually take megabytes, so only a long reply would ever wait for its reader."""

    def wrapper(host, port):
        listener = listen(host, port)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    return wrapper


def main(api_key=None, gate=None, stall_seconds=None, **options):
    """While the file `gate` exists, prompts that start with id 7 get no further than their first token."""
    from jaxllm.serve import process, serve

    model = load(**options)
    settings._equipped = scripted(settings._equipped)
    if stall_seconds:
        process.STALL_SECONDS = stall_seconds
        process._listen = with_small_buffers(process._listen)
    (scheduler,) = model.engine.schedulers
    schedule = scheduler.schedule

    def is_held(sequence):
        return sequence.tokens[0] == 7 and len(sequence.tokens) > sequence.prompt_length

    def gated_schedule():
        plan = schedule()
        if Path(gate).exists():
            time.sleep(0.005)
            plan.work = [work for work in plan.work if not is_held(work.sequence)]
        return plan

    if gate:
        scheduler.schedule = gated_schedule
    serve(model, port=0, api_key=api_key)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
