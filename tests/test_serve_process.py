"""Keys, queues, hang-ups and signals. A gate holds chosen requests in their slots, so nothing depends on timing."""

import http.client
import json
import signal
import socket
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from urllib.parse import urlsplit

import openai
import pytest
import serving

import jaxllm
from jaxllm.engine.settings import prepare
from jaxllm.serve import serve

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

HELD = {"model": "any", "prompt": [7, 8, 9], "max_tokens": 40, "logit_bias": {"2": -100}}
FREE = HELD | {"prompt": [9, 8, 7]}


@pytest.fixture(scope="module")
def model():
    return serving.load(max_batch=1, max_context=256)


@pytest.fixture(scope="module")
def expected(model):
    held, free = jaxllm.generate(model, [HELD["prompt"], FREE["prompt"]], max_new_tokens=40, logit_bias={2: -100})
    return SimpleNamespace(held=held.text, free=free.text)


@contextmanager
def gated(folder, max_batch=1):
    gate, log = folder / "gate", folder / "log"
    gate.touch()
    with (
        serving.server(log, api_key="key", gate=str(gate), max_batch=max_batch, max_context=256) as (process, url),
        openai.OpenAI(base_url=url, api_key="key", max_retries=0, timeout=60) as client,
    ):
        yield SimpleNamespace(process=process, url=url, client=client, create=client.completions.create, gate=gate)
    assert process.returncode == 0
    assert len(log.read_text().splitlines()) == 1, log.read_text()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with gated(tmp_path_factory.mktemp("serve")) as server:
        yield server


def wait_for_sequences(server, count):
    def reached():
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url[:-3]}/health") as answer:
            return json.load(answer)["sequences"] == count

    serving.wait_for(reached)


def post(server, body):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc, timeout=60)
    headers = {"Content-Type": "application/json", "Authorization": "Bearer key"}
    connection.request("POST", "/v1/completions", json.dumps(body), headers)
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


def test_full_queue(server, expected):
    connections = [post(server, HELD | {"n": n}) for n in (1, 128, 128)]
    wait_for_sequences(server, 257)
    with pytest.raises(openai.RateLimitError) as caught:
        server.create(**FREE)
    assert caught.value.response.headers["Retry-After"] == "1"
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
    model.scheduler.submit([short])
    model.scheduler.run_until(lambda: bool(short.pieces))
    before = len(short.pieces)
    model.scheduler.submit([long])
    model.scheduler.run_until(lambda: len(short.pieces) > before)
    assert sorted(map(len, model.scheduler.slots.held))[-1] == model.scheduler.slots.chunk < 999


def test_mistakes_at_the_start(model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(
            ValueError, match=rf"^cannot listen on 127.0.0.1 port {port}: Address already in use; [^\n]*$"
        ):
            serve(model, port=port)
        for options, cause in ({"api_key": ""}, "key is empty"), ({"host": ""}, "host"), ({"port": -1}, "port is -1"):
            with pytest.raises(ValueError, match=cause):
                serve(model, **{"port": port} | options)
