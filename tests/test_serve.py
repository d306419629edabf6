"""The protocol, against a real process on the default back end.

The replies must be what `generate` gives on XLA, in the shapes of `openai.types`.
"""

import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from urllib.parse import urlsplit

import jax
import jsonschema
import numpy as np
import openai
import pytest
import serving
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from serving import TOOLS, say

import jaxllm

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of /v1/completions.

JSON = {"Content-Type": "application/json"}
ENDLESS = {"2": -100}
SECRET = "xyzzy"


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("serve") / "log"


@pytest.fixture(scope="module")
def client(log):
    with (
        serving.server(log, backend="auto", max_batch=2, max_context=256) as (_, url),
        openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def model():
    return serving.load(max_batch=1, max_context=256)


def chat(client, text="Hello", **fields):
    fields = {"model": "any", "messages": say(text), "max_tokens": 12} | fields
    reply = client.chat.completions.create(**fields)
    if fields.get("stream"):
        return [ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) for chunk in reply]
    return ChatCompletion.model_validate(reply.to_dict(), strict=True)


def complete(client, prompt="Hello", **fields):
    reply = client.completions.create(model="any", prompt=prompt, **fields)
    return list(reply) if fields.get("stream") else Completion.model_validate(reply.to_dict(), strict=True)


def choices(chunks, index=0):
    return [choice for chunk in chunks for choice in chunk.choices if choice.index == index]


def send(client, body=None, headers=JSON, path="/v1/chat/completions", method="POST"):
    connection = http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=60)
    connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
    with connection.getresponse() as response:
        result = response.status, response.read().decode()
    connection.close()
    return result


def test_models_and_health(client):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len, card.context_length) == (str(serving.FOLDER), 256, 256)
    assert client.models.retrieve(card.id) == card
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    assert send(client, path="/health", method="GET") == (200, '{"status":"ok","sequences":0}')
    assert chat(client, model=str(serving.FOLDER.parent / "qwen2")).model == card.id


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({}, {}),
        ({"temperature": 1.5, "top_p": 0.9, "seed": 3}, None),
        ({"temperature": 1, "seed": -1}, {"temperature": 1, "seed": 2**64 - 1}),
        ({"temperature": 1, "top_p": 0}, {}),
        ({"logit_bias": {"70": 9}, "frequency_penalty": 2}, {"logit_bias": {70: 9}, "frequency_penalty": 2}),
        ({"presence_penalty": -2}, None),
        ({"max_completion_tokens": 3}, {"max_new_tokens": 3}),
        ({"max_tokens": 0}, {"max_new_tokens": 0}),
        ({"logit_bias": {"2": 100}}, {"logit_bias": {2: 100}}),
        ({"extra_body": {"top_k": 3, "seed": 1, "audio": None}}, {"top_k": 3, "seed": 1}),
        ({"extra_body": {"chat_template_kwargs": {"mood": "glad"}}}, {"chat_template_kwargs": {"mood": "glad"}}),
        ({"logit_bias": {"2": 100}, "extra_body": {"min_tokens": 4}}, {"logit_bias": {2: 100}, "min_new_tokens": 4}),
        (
            {"logit_bias": {"2": 100}, "extra_body": {"ignore_eos": True}},
            {"logit_bias": {2: 100}, "eos_token_id": []},
        ),
        (
            {"logit_bias": {"70": 100}, "extra_body": {"stop_token_ids": [70]}},
            {"logit_bias": {70: 100}, "eos_token_id": [2, 70]},
        ),
        ({"extra_body": {"repeat_penalty": 0.5, "n_predict": 9}}, {"repetition_penalty": 0.5, "max_new_tokens": 9}),
        ({"extra_body": {"cache_prompt": True, "mirostat": 0, "mirostat_tau": 5, "skip_special_tokens": True}}, {}),
        ({"user": "a", "store": True, "stop": [], "tools": TOOLS, "tool_choice": "none"}, {}),
    ],
)
def test_chat_is_generate(client, model, fields, settings):
    expected = jaxllm.generate(
        model, say("Hello"), **{"max_new_tokens": 12} | (fields if settings is None else settings)
    )
    reply = chat(client, **fields)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    counts = len(expected.prompt_tokens), len(expected.tokens)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )

    chunks = chat(client, stream=True, stream_options={"include_usage": True}, **fields)
    parts = choices(chunks)
    assert "".join(part.delta.content or "" for part in parts) == expected.text
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [expected.finish_reason]
    assert parts[0].delta.role == "assistant"
    assert len({chunk.id for chunk in chunks}) == 1
    assert not any(chunk.usage for chunk in chunks[:-1])
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], sum(counts))


def test_events_end_with_done_and_carry_no_usage_unless_asked(client):
    status, text = send(client, {"messages": say("Hi"), "stream": True, "max_tokens": 2})
    assert status == 200
    assert text.endswith("}\n\ndata: [DONE]\n\n")
    assert "usage" not in text


def test_roles_parts_and_cached_tokens(client, model):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    messages = [{"role": "developer", "content": parts}, *say("Hi")]
    expected = jaxllm.generate(model, [{"role": "system", "content": "Be \nbrief."}, *say("Hi")], max_new_tokens=12)
    first, again = (chat(client, messages=messages) for _ in range(2))
    assert first.choices[0].message.content == again.choices[0].message.content == expected.text
    assert first.usage.prompt_tokens_details.cached_tokens < 3
    assert again.usage.prompt_tokens_details.cached_tokens == len(expected.prompt_tokens) - 1


def test_default_budgets(client):
    assert chat(client, max_tokens=None, logit_bias=ENDLESS).usage.total_tokens == 256
    assert complete(client, logit_bias=ENDLESS).usage.completion_tokens == 16


def test_several_choices(client, model):
    expected = jaxllm.generate(model, say("Hello"), max_new_tokens=12, temperature=1, seed=5, num_return_sequences=3)
    reply, chunks = chat(client, n=3, seed=5), chat(client, n=3, seed=5, stream=True)
    assert [(choice.index, choice.message.content) for choice in reply.choices] == list(
        enumerate(g.text for g in expected)
    )
    assert ["".join(c.delta.content or "" for c in choices(chunks, i)) for i in range(3)] == [g.text for g in expected]
    assert reply.usage.prompt_tokens == len(expected[0].prompt_tokens)
    assert reply.usage.completion_tokens == sum(len(one.tokens) for one in expected)


def test_prompts_as_text_or_ids(client, model):
    texts = ["One", "Two"]
    ids = [model.tokenizer.encode(text) for text in texts]
    one, two = (result.text for result in jaxllm.generate(model, texts, max_new_tokens=16))
    for prompt in texts, ids:
        assert [choice.text for choice in complete(client, prompt, n=2, temperature=0).choices] == [one, one, two, two]
        assert complete(client, prompt[0], echo=True).choices[0].text == "One" + one
        assert (
            "".join(part.text for part in choices(complete(client, prompt, echo=True, stream=True), 1)) == "Two" + two
        )


def test_logprobs(client, model):
    expected = jaxllm.generate(model, say("Hello"), max_new_tokens=12, top_logprobs=2, logit_bias={2: -100})
    fields = {"logprobs": True, "top_logprobs": 2, "logit_bias": ENDLESS}
    streamed = [part.logprobs for part in choices(chat(client, stream=True, **fields)) if part.logprobs]
    for entries in chat(client, **fields).choices[0].logprobs.content, [e for part in streamed for e in part.content]:
        assert [bytes(entry.bytes) for entry in entries] == [model.tokenizer.piece(token) for token in expected.tokens]
        assert [entry.logprob for entry in entries] == pytest.approx(expected.logprobs, abs=1e-4)
        best = [one.logprob for entry in entries for one in entry.top_logprobs]
        assert best == pytest.approx([value for row in expected.top_logprobs for _, value in row], abs=1e-4)

    columns = (
        complete(client, expected.prompt_tokens, max_tokens=12, logprobs=2, logit_bias=ENDLESS).choices[0].logprobs
    )
    assert columns.token_logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert all(len(top) in (2, 3) for top in columns.top_logprobs)


@jax.jit
def logprob_table(params, tokens):
    return jax.nn.log_softmax(jaxllm.forward(params, tokens))


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_with_logprobs_scores_the_prompt(client, model, max_tokens):
    prompts, fields = ["A red fox<|end|> ran", "é"], {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    # The client's types leave out the nulls that the first token has.
    whole = json.loads(send(client, {"prompt": prompts} | fields, path="/v1/completions")[1])["choices"]
    for prompt, choice in zip(prompts, whole, strict=True):
        result, columns = jaxllm.generate(model, prompt, max_new_tokens=max_tokens), choice["logprobs"]
        tokens = result.prompt_tokens + result.tokens
        table = logprob_table(model.params, np.pad([tokens], [(0, 0), (0, 32 - len(tokens))]))
        table = np.asarray(table)[0, : len(tokens) - 1]
        expected = [None, *table[range(len(table)), tokens[1:]].tolist()]
        assert (choice["text"], choice["finish_reason"]) == (prompt + result.text, "length")
        assert columns["token_logprobs"] == pytest.approx(expected, abs=1e-4)
        best = [top and max(top.values()) for top in columns["top_logprobs"]]
        assert best == pytest.approx([None, *table.max(axis=-1).tolist()], abs=1e-4)
        exact = [a == b for a, b in zip(best[1:], columns["token_logprobs"][1:], strict=True)]  # The harness's test.
        assert exact == (table.argmax(axis=-1) == tokens[1:]).tolist()
        parts = choices(complete(client, tokens, stream=True, **fields | {"max_tokens": 0}))
        assert [x for part in parts for x in part.logprobs.token_logprobs] == pytest.approx(expected, abs=1e-4)
        (part,) = parts
        pairs = zip(part.logprobs.token_logprobs[1:], part.logprobs.top_logprobs[1:], strict=True)
        assert [value == max(top.values()) for value, top in pairs] == exact
    count, columns = len(model.tokenizer.encode(prompts[0])), whole[0]["logprobs"]
    ends = [*columns["text_offset"][1:count], None]
    assert [prompts[0][start:end] for start, end in pairwise(ends)] == columns["tokens"][1:count]


def test_response_format(client, model):
    schema = TOOLS[0]["function"]["parameters"]
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema, "strict": True}}
    (choice,) = chat(client, response_format=wanted, max_tokens=200, temperature=1, seed=0).choices
    jsonschema.validate(json.loads(choice.message.content), schema)
    closing = {str(token): 100 for token in model.tokenizer.encode("}", False)}
    (choice,) = chat(client, response_format={"type": "json_object"}, logit_bias=closing).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({}, "stop")


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"regex": "[0-9]{3}"}, "[0-9]{3}"),
        ({"grammar": 'root ::= "a" [x-z]'}, "a[x-z]"),
        ({"guided_grammar": 'start: "b" /[x-z]/'}, "b[x-z]"),
        ({"structured_outputs": {"choice": ['say "é"', "a|b"]}}, r'say "é"|a\|b'),
        ({"json_schema": '{"enum": [17]}'}, "17"),
    ],
)
def test_other_servers_constraints(client, fields, pattern):
    (choice,) = complete(client, extra_body=fields).choices
    assert re.fullmatch(pattern, choice.text)


def test_forced_calls_and_their_results(client):
    referring = {"$defs": {"c": {"enum": [1, 2]}}, "properties": {"x": {"$ref": "#/$defs/c"}}, "required": ["x"]}
    referring |= {"additionalProperties": False}
    tools = [*TOOLS, {"type": "function", "function": {"name": "pick", "parameters": referring, "strict": True}}]
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {"const": {}}) for tool in tools}
    for choice, names in ("required", set(schemas)), ({"type": "function", "function": {"name": "pick"}}, {"pick"}):
        for one in chat(client, tools=tools, tool_choice=choice, max_tokens=200, n=4, seed=0).choices:
            (call,) = one.message.tool_calls
            assert call.function.name in names
            jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])
    history = [*say("Hi"), one.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    assert chat(client, messages=history, tools=TOOLS).usage.completion_tokens > 0


BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": SECRET}}}
FILE_SCHEMA = BAD_SCHEMA | {"json_schema": {"schema": {"$ref": (serving.FOLDER / "config.json").as_uri()}}}
MISTAKES = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": SECRET, "content": "x"}]}, "messages.0.role"),
    ({"messages": [{"role": "user"}]}, "no content"),
    ({"messages": say([{"type": "image_url", "image_url": {"url": SECRET}}])}, "not text"),
    ({"messages": say(SECRET * 200)}, "the context holds 256"),
    ({"messages": say("\ud800")}, "Invalid JSON"),
    ({"temperature": "hot"}, "temperature"),
    ({"temperature": float("nan")}, "temperature"),
    ({"max_tokens": -1}, "max_tokens"),
    ({"n": 129}, "n:"),
    ({"stop": [""]}, "stop"),
    ({"logit_bias": {"9999": 1}}, "9999"),
    ({"logit_bias": {"a": 1}}, "logit_bias"),
    ({"top_logprobs": 2}, "needs logprobs"),
    ({"modalities": ["audio"]}, "modalities is not supported"),
    ({"draft": str(serving.FOLDER)}, "draft is not supported"),
    ({"chat_template_kwargs": {"tokenize": False}}, "tokenize"),
    ({"response_format": BAD_SCHEMA}, "schema is invalid"),
    ({"response_format": FILE_SCHEMA}, "schema is invalid"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"tools": [{"type": "custom", "custom": {"name": "x"}}]}, "only functions"),
    ({"tool_choice": "required"}, "not in tools"),
    ({"mirostat": 2}, "mirostat is not supported"),
    ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "two names"),
    ({"stop_token_ids": list(range(3, 19))}, "at most 16"),
    ({"regex": "a", "response_format": {"type": "json_object"}}, "only one"),
    ({"grammar": "root ::= ("}, "GBNF"),
    ({"structured_outputs": {"structural_tag": "x"}}, "structural_tag"),
    ({"prompt": ""}, "empty"),
    ({"prompt": []}, "empty"),
    ({"prompt": [5, -1]}, "-1"),
    ({"prompt": [5, 10**30]}, str(10**30)),
    ({"prompt": [5, "a"]}, "prompt"),
    ({"prompt": ["a"] * 257}, "257 choices"),
    ({"prompt": "a", "suffix": "b"}, "suffix"),
    ({"prompt": "a", "best_of": 2}, "best_of"),
    ({"prompt": "a", "echo": True, "logprobs": 2}, "with echo"),
]


def refusal(answer):
    status, text = answer
    error = json.loads(text)["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return status, error["message"]


def test_mistakes_harm_nobody_and_are_not_logged(client, model, log):
    def good(seed):
        return complete(client, SECRET, max_tokens=40, temperature=1, seed=seed).choices[0].text

    with ThreadPoolExecutor(4) as pool:
        texts = pool.map(good, range(8))
        for fields, cause in MISTAKES:
            if "prompt" in fields:
                status, message = refusal(send(client, fields, path="/v1/completions"))
            else:
                status, message = refusal(send(client, {"messages": say(SECRET), "stream": True} | fields))
            assert (status, cause in message) == (400, True), message
        for body in "", "[]", f'{{"messages": "{SECRET}', b"\xff", "[" * 100_000:
            assert refusal(send(client, body))[0] == 400
        assert refusal(send(client, path=f"/v1/{SECRET}", method="GET"))[0] == 404
        assert refusal(send(client, method="GET"))[0] == 405
    expected = jaxllm.generate(model, [SECRET] * 8, max_new_tokens=40, temperature=1, seed=list(range(8)))
    assert list(texts) == [one.text for one in expected]
    serving.wait_for(lambda: " GET /v1/chat/completions 405 " in log.read_text())
    assert SECRET not in log.read_text()


def test_body_limit(client):
    def padded(size):
        return json.dumps({"messages": say("Hi"), "max_tokens": 1}).ljust(size).encode()

    assert send(client, padded(4 << 20))[0] == 200
    assert refusal(send(client, padded((4 << 20) + 1)))[0] == 413
    assert refusal(send(client, iter([padded(4 << 20), b" "])))[0] == 413  # In chunks, with no stated length.


def test_web_pages_are_refused(client):
    body = {"messages": say("Hi"), "max_tokens": 1}
    for headers in {}, {"Content-Type": "text/plain"}, {"Content-Type": "text/plain; application/json"}:
        assert refusal(send(client, body, headers))[0] == 415
    assert refusal(send(client, method="OPTIONS"))[0] == 405
    for host in "page.example:8000", "localhost.page.example", "127.0.0.1.page.example", "":
        assert refusal(send(client, body, JSON | {"Host": host}))[0] == 403
    for host in "localhost", "LOCALHOST:80", "[::1]:8000":
        assert send(client, body, {"Content-Type": "application/json; charset=utf-8", "Host": host})[0] == 200
