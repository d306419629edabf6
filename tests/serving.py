"""The tiny Llama with a template that knows tools, and servers: as a process, or inside this one."""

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
from jaxllm.text.tokenizer import Tokenizer

FOLDER = Path(__file__).parent / "fixtures" / "families" / "llama"
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool.function.name }};{% endfor %}
{%- for message in messages %}{{ message.role }}: {{ message.content }}
{%- for call in message.tool_calls %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}{{ eos_token }}
{%- endfor %}{{ mood }}assistant:"""
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY | {"additionalProperties": False}}},
    {"type": "function", "function": {"name": "now"}},
]


def load(template=TEMPLATE, backend="xla", **options):
    model = jaxllm.load(FOLDER, backend=backend, **options)
    model.tokenizer = Tokenizer(model.tokenizer.definition, model.tokenizer.settings | {"chat_template": template})
    return model


def say(text):
    return [{"role": "user", "content": text}]


@contextmanager
def inside(model, api_key=None, cors_origins=(), draft=None):
    """An HTTP client of a server in this process, which reuses its compiled programs. Streams arrive all at once."""
    from starlette.testclient import TestClient

    from jaxllm.serve.app import create_app
    from jaxllm.serve.async_engine import AsyncEngine
    from jaxllm.serve.guards import Access

    engine = AsyncEngine(model.engine)
    app = create_app(model, engine, draft, Access.create(api_key, cors_origins), "localhost")

    async def without_lifespan(scope, receive, send):  # As uvicorn is set up.
        await (app.router if scope["type"] == "lifespan" else app)(scope, receive, send)

    with TestClient(without_lifespan, base_url="http://localhost") as client, engine.running():
        yield client


def events(response):
    """The data of each server-sent event. One that has a type must be named after it."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    found = []
    for event in response.text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in event.split("\n"))
        found.append(json.loads(fields["data"]))
        assert fields.get("event") == found[-1].get("type")
    return found


def server(log, **options):
    """Gives the process and its base URL. What it prints goes to the file `log`."""
    return started(log, "tests.serving", json.dumps(options))


@contextmanager
def started(log, module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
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
    serve(model, port=0, api_key=api_key, warm_up=False)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
