"""Keys, queues, hang-ups and signals. A gate holds chosen requests in their slots, so nothing depends on timing."""

import asyncio
import http.client
import json
import re
import signal
import socket
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
import serving

import jaxllm
from jaxllm.engine.settings import prepare
from jaxllm.serve import serve
from jaxllm.serve.async_engine import AsyncEngine, Submission

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

HELD = {"model": "any", "prompt": [7, 8, 9], "max_tokens": 40, "logit_bias": {"2": -100}}
FREE = HELD | {"prompt": [9, 8, 7]}
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer key"}


@pytest.fixture(scope="module")
def model():
    return serving.load(max_batch=1, max_context=256)


@pytest.fixture(scope="module")
def expected(model):
    held, free = jaxllm.generate(model, [HELD["prompt"], FREE["prompt"]], max_new_tokens=40, logit_bias={2: -100})
    return SimpleNamespace(held=held.text, free=free.text)


@contextmanager
def gated(folder, max_batch=1, **options):
    gate, log = folder / "gate", folder / "log"
    gate.touch()
    options |= {"api_key": "key", "gate": str(gate), "max_batch": max_batch, "max_context": 256}
    with (
        serving.server(log, **options) as (process, url),
        openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=60) as client,
    ):
        yield SimpleNamespace(
            process=process, url=url, client=client, create=client.completions.create, gate=gate, log=log
        )
    assert process.returncode == 0
    _, *lines = log.read_text().splitlines()
    assert all(re.fullmatch(r"\S+ \S+ (GET|POST) /\S+ [24]\d\d( \w+=[\d.]+)+", line) for line in lines), lines


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    options = {"max_cache_bytes": model.engine.memory.least_bytes(128), "stall_seconds": 1}
    with gated(tmp_path_factory.mktemp("serve"), **options) as server:
        yield server


def wait_for_sequences(server, count):
    def reached():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url[:-3]}/health") as answer:
            return json.load(answer)["sequences"] == count

    serving.wait_for(reached)


def post(server, body):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    connection.request("POST", "/v1/completions", json.dumps(body), HEADERS)
    return connection


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(server.url).port)) == 0


def test_key(server):
    for key in "ke", "keys", "KEY":
        with pytest.raises(openai.AuthenticationError) as caught:
            server.client.with_options(api_key=key).models.list()
        assert caught.value.code == "invalid_api_key"
    with pytest.raises(openai.AuthenticationError):
        server.create(**FREE, extra_headers={"Authorization": openai.omit})
    assert server.client.models.list(extra_headers={"Host": "proxy.example"}).data


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_the_only_slot(server, expected, stream):
    connection = post(server, HELD | {"stream": stream})
    wait_for_sequences(server, 1)
    with pytest.raises(openai.APITimeoutError):  # This one leaves from the queue.
        server.create(**HELD, timeout=0.3)
    connection.close()
    assert server.create(**FREE).choices[0].text == expected.free
    wait_for_sequences(server, 0)
    assert "POST /v1/completions 499 " in server.log.read_text()


def test_full_queue(server, expected):
    connections = [post(server, HELD | {"n": n}) for n in (1, 128, 128)]
    wait_for_sequences(server, 257)
    with pytest.raises(openai.RateLimitError) as caught:
        server.create(**FREE)
    assert caught.value.response.headers["Retry-After"] == "1"
    queue = 'jaxllm_sequences{state="running"} 1.0\njaxllm_sequences{state="waiting"} 256.0\n'
    serving.wait_for(lambda: queue in server.client.get(f"{server.url[:-3]}/metrics", cast_to=str))
    for connection in connections:
        connection.close()
    wait_for_sequences(server, 0)
    assert server.create(**FREE).choices[0].text == expected.free


@pytest.mark.slow
def test_requests_join_a_batch_and_finish_after_sigterm(tmp_path, expected):
    with gated(tmp_path, max_batch=2) as server, ThreadPoolExecutor() as pool:
        stream = server.create(**HELD, stream=True, logprobs=0)
        first = next(stream)
        assert server.create(**FREE).choices[0].text == expected.free
        running, waiting = (pool.submit(server.create, **HELD) for _ in range(2))
        wait_for_sequences(server, 3)
        server.process.send_signal(signal.SIGTERM)
        serving.wait_for(lambda: not is_listening(server))
        server.gate.unlink()
        assert "".join(chunk.choices[0].text for chunk in (first, *stream)) == expected.held
        assert running.result().choices[0].text == waiting.result().choices[0].text == expected.held
        server.process.wait(30)


@pytest.mark.slow
def test_a_second_signal_drops_requests(tmp_path):
    with gated(tmp_path) as server:
        connection = post(server, HELD)
        wait_for_sequences(server, 1)
        server.process.send_signal(signal.SIGINT)
        serving.wait_for(lambda: not is_listening(server))
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(ConnectionError):
            connection.getresponse()
        server.process.wait(30)


@pytest.mark.slow
def test_a_stream_advances_between_the_chunks_of_a_long_prompt():
    model = serving.load(max_batch=2)
    (short,) = prepare(model, [5, 6], max_new_tokens=500, logit_bias={2: -100}).requests
    (long,) = prepare(model, [9] * 1000, max_new_tokens=1).requests
    engine = model.engine
    engine.submit([short])
    engine.run_until(lambda: bool(short.pieces))
    before = len(short.pieces)
    engine.submit([long])
    engine.run_until(lambda: len(short.pieces) > before)
    (scheduler,) = engine.schedulers
    assert 0 < scheduler.running[-1].computed <= scheduler.config.prefill_budget < 999


@contextmanager
def stalled(server, stream):
    """A client that asks for some hundred kB and reads none. It is given once the reply has begun."""
    body = FREE | {"n": 16, "logprobs": 20, "stream": stream}
    with closing(http.client.HTTPConnection("127.0.0.1")) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.sock.settimeout(60)
        connection.sock.connect(("127.0.0.1", urlsplit(server.url).port))
        connection.request("POST", "/v1/completions", json.dumps(body), HEADERS)
        connection.sock.recv(1, socket.MSG_PEEK)
        yield connection


def test_a_client_that_stops_reading_is_dropped_and_one_that_waits_is_not(server, expected):
    with stalled(server, stream=True) as connection:
        waiting = server.create(**HELD, stream=True)
        wait_for_sequences(server, 1)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            connection.getresponse().read()
    server.gate.unlink()
    assert "".join(chunk.choices[0].text for chunk in waiting) == expected.held
    server.gate.touch()


@pytest.mark.slow
def test_sigterm_does_not_wait_for_clients_that_stop_reading(tmp_path):
    with (
        gated(tmp_path, max_batch=2, stall_seconds=600) as server,
        stalled(server, stream=True),
        stalled(server, stream=False),
    ):
        wait_for_sequences(server, 16)  # The whole reply is in the server's buffer, and the stream is stuck.
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(20)


def test_a_prompt_that_the_cache_cannot_hold_gets_a_400(server, expected):
    with pytest.raises(openai.BadRequestError, match=r"has 200 tokens, but the cache's .* hold 128.*max_cache_bytes"):
        server.create(**FREE | {"prompt": [9] * 200, "stream": True})
    reply = server.create(**FREE | {"prompt": [9] * 120})
    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 129)
    assert server.create(**FREE).choices[0].text == expected.free


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_choices_share_one_compiled_schema(server):
    def resident_megabytes():
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1000

    def peak_while_answering(n):
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(server.client.chat.completions.create, **request, n=n)
            peak = 0
            while not wait([reply], timeout=0.01).done:
                peak = max(peak, resident_megabytes())
        assert [choice.message.content[0] for choice in reply.result().choices] == ["{"] * n
        return peak

    properties = {f"field_{index}": {"enum": [f"yes {index}", f"no {index}"]} for index in range(4600)}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    assert len(json.dumps(schema)) > 280_000
    wanted = {"type": "json_schema", "json_schema": {"name": "large", "schema": schema}}
    request = {"model": "any", "messages": serving.say("Hi"), "max_tokens": 2, "response_format": wanted}
    alone = peak_while_answering(1)
    assert peak_while_answering(128) - alone < 150  # One for each choice would take gigabytes.


class Panic(BaseException):
    """As a library in Rust raises it."""


@pytest.mark.parametrize("fault", [RuntimeError, Panic])
def test_a_fault_of_the_engine_fails_everyone_who_waits_and_no_later_request(model, expected, monkeypatch, fault):
    engine = AsyncEngine(model.engine)

    def broken_step():
        raise fault("a secret")

    async def answer(streamed):
        requests = prepare(model, FREE["prompt"], max_new_tokens=40, logit_bias={2: -100}).requests
        async for _ in engine.generate(Submission(requests, streamed), hung_up=asyncio.Future()):
            pass
        return requests[0].generation.text

    async def clients():
        with monkeypatch.context() as patch:
            patch.setattr(model.engine, "step", broken_step)
            both = asyncio.gather(answer(True), answer(False), return_exceptions=True)
            await asyncio.sleep(0)  # Both are waiting before the engine starts, so it fails just once.
            with engine.running():
                errors = await asyncio.wait_for(both, 20)
                patch.undo()
                return errors, await asyncio.wait_for(answer(False), 60)

    errors, text = asyncio.run(clients())
    assert [(error.status, "secret" in error.message) for error in errors] == [(500, False)] * 2
    assert text == expected.free


def test_mistakes_at_the_start(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(
            ValueError, match=rf"^cannot listen on 127.0.0.1 port {port}: Address already in use; [^\n]*$"
        ):
            serve(model, port=port)
        for options, cause in [
            ({"api_key": ""}, "key is empty"),
            ({"api_key": []}, "key is empty"),
            ({"api_key": ["a", " b"]}, "spaces around"),
            ({"host": ""}, "host"),
            ({"port": -1}, "port is -1"),
            ({"cors_origins": ["http://localhost:3000/"]}, "would match no page"),
            ({"draft": "other"}, "draft is 'other'"),
        ]:
            with pytest.raises(ValueError, match=cause):
                serve(model, **{"port": port} | options)
