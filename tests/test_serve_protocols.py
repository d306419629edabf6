"""Reasoning and tools in every protocol, on a checkpoint that is rigged to recite known replies.

OpenAI's shapes are checked by its client's types. Anthropic's are written out here, and its client checks them in
`test_serve_clients.py`.
"""

import json
import logging
from pathlib import Path
from typing import Literal, NamedTuple

import pydantic
import pytest
import rigged
import serving
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from prometheus_client.parser import text_string_to_metric_families
from serving import TOOLS, events, say

import jaxllm
from jaxllm.engine.request import Request
from jaxllm.serve import query

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
FUNCTIONS = [tool["function"] | {"strict": True} for tool in TOOLS]
SCHEMA = FUNCTIONS[0]["parameters"]
WEATHER = ("weather", {"city": "Zürich"})
RESPONSE_EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return rigged.write(tmp_path_factory.mktemp("rigged"))


@pytest.fixture(scope="module")
def model(folder):
    return jaxllm.load(folder, max_batch=1)


@pytest.fixture(scope="module")
def client(model):
    with serving.inside(model) as client:
        yield client


def client_with(folder, template):
    return serving.inside(jaxllm.load(folder, max_batch=1, chat_template=rigged.TEMPLATES[template]))


@pytest.fixture
def prompts(monkeypatch, model):
    """Gains the text of each prompt that the server runs."""
    texts, prepare = [], query.prepare

    def watched(*arguments, **settings):
        job = prepare(*arguments, **settings)
        texts.extend(model.tokenizer.decode(request.prompt, skip_special_tokens=False) for request in job.requests)
        return job

    monkeypatch.setattr(query, "prepare", watched)
    return texts


def post(client, path, body, **options):
    response = client.post(path, json=body, **options)
    assert response.status_code == 200, response.text
    return response


class Said(NamedTuple):
    """A reply, in no protocol's words."""

    reasoning: str
    text: str
    calls: list
    is_cut: bool = False


class Chat:
    path, budget, stop = CHAT, "max_tokens", "stop"

    def body(self, text, tools=False, schema=None):
        body = {"messages": say(text)}
        if tools:
            body["tools"] = [{"type": "function", "function": function} for function in FUNCTIONS]
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
        return body

    def whole(self, reply):
        (choice,) = ChatCompletion.model_validate(reply, strict=True).choices
        message = choice.message
        calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
        assert choice.finish_reason in ("length", "tool_calls" if calls else "stop")
        reasoning = getattr(message, "reasoning_content", "")
        return Said(reasoning, message.content or "", calls, choice.finish_reason == "length")

    def joined(self, chunks):
        """The whole reply that a client would build from a stream."""
        message, calls = {"role": "assistant", "content": "", "reasoning_content": ""}, []
        for chunk in chunks:
            (choice,) = ChatCompletionChunk.model_validate(chunk, strict=True).choices
            for name in "content", "reasoning_content":
                message[name] += getattr(choice.delta, name, None) or ""
            for part in choice.delta.tool_calls or ():
                if part.id:
                    assert part.index == len(calls)
                    calls.append(part.to_dict())
                else:
                    calls[part.index]["function"]["arguments"] += part.function.arguments
        choice = {"index": 0, "message": message | {"tool_calls": calls}, "finish_reason": choice.finish_reason}
        return chunk | {"object": "chat.completion", "choices": [choice]}

    def after(self, body, reply, result):
        message = reply["choices"][0]["message"]
        results = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call in message["tool_calls"]]
        return body | {"messages": [*body["messages"], message, *results]}


class Responses:
    path, budget, stop = RESPONSES, "max_output_tokens", None

    def body(self, text, tools=False, schema=None):
        body = {"input": say(text)}
        if tools:
            body["tools"] = [{"type": "function", **function} for function in FUNCTIONS]
        if schema:
            body["text"] = {"format": {"type": "json_schema", "name": "city", "schema": schema}}
        return body

    def whole(self, reply):
        response = Response.model_validate(reply, strict=True)
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        calls = [(item.name, json.loads(item.arguments)) for item in response.output if item.type == "function_call"]
        assert response.status == ("incomplete" if response.incomplete_details else "completed")
        return Said(reasoning, response.output_text, calls, response.status == "incomplete")

    def joined(self, stream):
        assert [event["sequence_number"] for event in stream] == list(range(len(stream)))
        assert stream[0]["type"] == "response.created"
        items = []
        for event in stream:
            RESPONSE_EVENT.validate_python(event, strict=True)
            if event["type"] == "response.output_item.added":
                items.append(event["item"])
            elif event["type"] == "response.content_part.added":
                items[-1]["content"].append(event["part"])
            elif event["type"] == "response.function_call_arguments.delta":
                items[-1]["arguments"] += event["delta"]
            elif event["type"].endswith(".delta"):
                items[-1]["content"][event["content_index"]]["text"] += event["delta"]
            elif event["type"] == "response.output_item.done":
                items[-1]["status"] = event["item"]["status"]
                assert items[-1] == event["item"]
            if "item_id" in event:
                assert (event["item_id"], event["output_index"]) == (items[-1]["id"], len(items) - 1)
        assert event["type"] == f"response.{event['response']['status']}"
        assert event["response"]["output"] == items
        return event["response"]

    def after(self, body, reply, result):
        ids = [item["call_id"] for item in reply["output"] if item["type"] == "function_call"]
        results = [{"type": "function_call_output", "call_id": call_id, "output": result} for call_id in ids]
        return body | {"input": [*body["input"], *reply["output"], *results]}


class Messages:
    path, budget, stop = MESSAGES, "max_tokens", "stop_sequences"

    def body(self, text, tools=False, schema=None):
        body = {"messages": say(text), "max_tokens": 200}
        if tools:
            body["tools"] = [
                {"name": function["name"], "input_schema": function.get("parameters"), "strict": True}
                for function in FUNCTIONS
            ]
        if schema:
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return body

    def whole(self, reply):
        assert (reply["type"], reply["role"]) == ("message", "assistant")
        reasoning, text = ("".join(block.get(kind, "") for block in reply["content"]) for kind in ("thinking", "text"))
        calls = [(block["name"], block["input"]) for block in reply["content"] if block["type"] == "tool_use"]
        ended = "stop_sequence" if reply["stop_sequence"] else "end_turn"
        assert reply["stop_reason"] in ("max_tokens", "tool_use" if calls else ended)
        return Said(reasoning, text, calls, reply["stop_reason"] == "max_tokens")

    def joined(self, stream):
        start, *inner, ending, stop = stream
        assert (start["type"], ending["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
        blocks, block = [], None
        for event in inner:
            assert event["index"] == len(blocks)
            if event["type"] == "content_block_start":
                block = event["content_block"]
            elif event["type"] == "content_block_delta":
                (name,) = event["delta"].keys() - {"type"}
                block[name] = block.get(name, "") + event["delta"][name]
            else:
                if block["type"] == "tool_use":
                    block["input"] = json.loads(block.pop("partial_json"))
                blocks.append(block)
                block = None
        return start["message"] | ending["delta"] | {"content": blocks, "usage": ending["usage"]}

    def after(self, body, reply, result):
        ids = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": call_id, "content": result} for call_id in ids]
        turn = [{"role": "assistant", "content": reply["content"]}, *say(results)]
        return body | {"messages": [*body["messages"], *turn]}


@pytest.fixture(params=[Chat, Responses, Messages])
def protocol(request):
    return request.param()


def ask(client, protocol, body):
    """What is said, which must be the same whole and streamed."""
    said = protocol.whole(post(client, protocol.path, body).json())
    assert protocol.whole(protocol.joined(events(post(client, protocol.path, body | {"stream": True})))) == said
    return said


def test_reasoning_is_apart_from_the_answer(client, protocol):
    assert ask(client, protocol, protocol.body("sum")) == Said("Two and two. STOP there.", "It is 4. STOP Done.", [])


def test_a_rehearsed_call_is_no_call(client, protocol):
    said = ask(client, protocol, protocol.body("rehearse", tools=True))
    assert said == Said(f"I could write {''.join(rigged.CALL)} but I will not.", "No need.", [])


@pytest.mark.parametrize("protocol", [Chat(), Messages()])
def test_a_stop_string_applies_to_the_answer(client, protocol):
    body = protocol.body("sum") | {protocol.stop: ["never", " STOP"]}
    assert ask(client, protocol, body) == Said("Two and two. STOP there.", "It is 4.", [])
    if protocol.path == MESSAGES:
        assert post(client, MESSAGES, body).json()["stop_sequence"] == " STOP"


def test_a_schema_follows_a_block_that_the_template_opened(folder, protocol):
    with client_with(folder, "opened") as client:
        said = ask(client, protocol, protocol.body("opened", schema=SCHEMA))
    assert said == Said("A city is wanted.", '{"city": "Oslo"}', [])


def test_two_calls_and_their_results(client, protocol, prompts):
    body = protocol.body("both", tools=True)
    assert ask(client, protocol, body) == Said("I need the weather.", "On it.", [WEATHER, ("now", {})])
    second = protocol.after(body, post(client, protocol.path, body).json(), "drizzle")
    assert ask(client, protocol, second) == Said("That is wet.", "Take a coat.", [])
    calls = "".join(rigged.CALL) + '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    results = "<|im_start|>tool\n<tool_response>drizzle</tool_response><|im_end|>\n" * 2
    turns = (
        f"both<|im_end|>\n<|im_start|>assistant\n<think>I need the weather.</think>On it.{calls}<|im_end|>\n{results}"
    )
    assert prompts[-1].endswith(f"{turns}<|im_start|>assistant\n")


@pytest.mark.parametrize("template", ["coder", "mistral"])
def test_other_formats_of_call_and_our_own_ids(folder, protocol, template):
    body = protocol.body(template, tools=True)
    with client_with(folder, template) as client:
        assert ask(client, protocol, body) == Said("", "", [WEATHER])
        second = protocol.after(body, post(client, protocol.path, body).json(), "sleet")
        assert ask(client, protocol, second) == Said("", "Take boots.", [])


def test_tools_are_refused_where_the_format_of_a_call_is_not_known(folder, protocol):
    with client_with(folder, "unknown") as client:
        assert client.post(protocol.path, json=protocol.body("sleet", tools=True)).status_code == 400
        assert ask(client, protocol, protocol.body("sleet")).text == "Take boots."


def test_a_strict_tool_holds_a_model_that_would_break_its_schema(client, protocol):
    ((name, arguments),) = ask(client, protocol, protocol.body("disobey", tools=True)).calls
    assert (name, arguments) in [WEATHER, ("weather", {"city": "Oslo"})]


def test_tools_together_with_a_schema(client, protocol):
    assert ask(client, protocol, protocol.body("umbrella", tools=True, schema=SCHEMA)).calls == [WEATHER]
    assert ask(client, protocol, protocol.body("place", tools=True, schema=SCHEMA)).text == '{"city": "Oslo"}'


def test_half_a_call_is_left_out_of_a_whole_reply(client, protocol):
    body = protocol.body("umbrella", tools=True) | {
        protocol.budget: len([*rigged.THINKS_OF_CALLING, *rigged.OPEN_CALL])
    }
    said = protocol.whole(post(client, protocol.path, body).json())
    assert (said.reasoning, said.calls, said.is_cut) == ("I need the weather.", [], True)
    # It was streamed as it came, before it could be known to be whole.
    stream = post(client, protocol.path, body | {"stream": True})
    assert '"name":"weather"' in stream.text
    if protocol.path == RESPONSES:
        assert protocol.joined(events(stream))["output"][1]["status"] == "incomplete"


NOW = {"type": "function", "function": {"name": "now"}}
FLAT_NOW = {"type": "function", "name": "now"}


@pytest.mark.parametrize(
    ("protocol", "cue", "fields", "names"),
    [
        (Chat(), "both", {"parallel_tool_calls": False}, ["weather"]),
        (Chat(), "both", {"tool_choice": "none"}, []),
        (Chat(), "umbrella", {"tool_choice": NOW}, ["now"]),
        (
            Chat(),
            "umbrella",
            {"tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NOW]}}},
            ["now"],
        ),
        (Responses(), "both", {"parallel_tool_calls": False}, ["weather"]),
        (Responses(), "sum", {"tool_choice": FLAT_NOW}, ["now"]),
        (
            Responses(),
            "sum",
            {"tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [FLAT_NOW]}},
            ["now"],
        ),
        (Messages(), "both", {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, ["weather"]),
        (Messages(), "sum", {"tool_choice": {"type": "any"}, "tools": [{"name": "now"}]}, ["now"]),
        (Messages(), "sum", {"tool_choice": {"type": "tool", "name": "now"}}, ["now"]),
        (Messages(), "both", {"tool_choice": {"type": "none"}}, []),
    ],
)
def test_tool_choice(client, protocol, cue, fields, names):
    assert [name for name, _ in ask(client, protocol, protocol.body(cue, tools=True) | fields).calls] == names


@pytest.mark.parametrize(
    ("protocol", "fields", "effort"),
    [
        (Chat(), {"reasoning_effort": "none"}, "none"),
        (Chat(), {"reasoning_effort": "low"}, "low"),
        (Responses(), {"reasoning": {"effort": "high", "summary": "auto"}}, "high"),
        (Messages(), {"thinking": {"type": "disabled"}}, "none"),
        (Messages(), {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "high"),
        (Messages(), {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}}, "low"),
    ],
)
def test_the_template_gets_the_effort(client, prompts, protocol, fields, effort):
    post(client, protocol.path, protocol.body("sleet") | fields)
    assert prompts[0].startswith(f"Effort: {effort}.")


def test_the_template_gets_the_verbosity(client, prompts):
    post(client, CHAT, Chat().body("sleet") | {"verbosity": "low"})
    post(client, RESPONSES, Responses().body("sleet") | {"text": {"verbosity": "high"}})
    assert [prompt.partition("<")[0] for prompt in prompts] == ["low", "high"]


def test_a_budget_for_reasoning(client):
    def ask_with(protocol, fields):
        return ask(client, protocol, protocol.body("sum") | fields)

    said = ask_with(Messages(), {"thinking": {"type": "enabled", "budget_tokens": 2}})
    assert said == ask_with(Chat(), {"max_reasoning_tokens": 2}) == ask_with(Responses(), {"thinking_token_budget": 2})
    assert said == Said("Two and two. STOP", "It is 4. STOP Done.", [])


def test_usage_in_each_protocol(model):
    prompt = len(model.tokenizer.apply_chat_template(say("sum")))
    expected = jaxllm.generate(model, say("sum"))
    generated, reasoning = len(rigged.SCRIPTS["sum"]) + 1, expected.reasoning_tokens
    assert 3 <= reasoning <= 5
    with serving.inside(model) as client:
        chat, responses, messages = (
            post(client, one.path, one.body("sum")).json()["usage"] for one in (Chat(), Responses(), Messages())
        )
    assert chat == {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": prompt - 1},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
    assert responses == {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": prompt - 1, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + generated,
    }
    assert messages == {
        "input_tokens": 1,
        "cache_read_input_tokens": prompt - 1,
        "cache_creation_input_tokens": 0,
        "output_tokens": generated,
        "output_tokens_details": {"thinking_tokens": reasoning},
    }


class Odd(pydantic.BaseModel):
    numbers: set[int]
    file: Path
    counts: dict[Literal["a", "b"], int]


def test_valid_requests_are_answered(client, prompts):
    tools = [{"type": "function", "function": {"name": "odd", "parameters": Odd.model_json_schema(), "strict": True}}]
    refusals = [{"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}, *say("Please")]
    refusals += [{"role": "assistant", "content": None, "refusal": "Never."}]
    body = {"messages": [*say("Hi"), *refusals, *say("sleet")], "tools": tools}
    assert ask(client, Chat(), body).text == "Take boots."
    assert "assistant\nNo.<|im_end|>" in prompts[0]
    assert "assistant\nNever.<|im_end|>" in prompts[0]
    post(client, CHAT, Chat().body("sleet", schema=Odd.model_json_schema()) | {"max_tokens": 2})


def test_instructions_and_developer_messages_make_one_system_message(client, prompts):
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Be kind."}]}
    post(client, RESPONSES, {"instructions": "Be brief.", "input": [developer, *say("sleet")], "store": True})
    system = [
        {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in ("Be brief.", "Be kind.")
    ]
    post(client, f"{MESSAGES}?beta=true", {"system": system, "messages": say("sleet")})
    expected = (
        "<|im_start|>system\nBe brief.\nBe kind.<|im_end|>\n<|im_start|>user\nsleet<|im_end|>\n<|im_start|>assistant\n"
    )
    assert prompts == [expected] * 2


def test_a_last_message_of_the_assistant_is_continued_in_anthropics_protocol(client, prompts):
    post(client, MESSAGES, {"messages": [*say("Count"), {"role": "assistant", "content": "One, two,"}]})
    assert prompts[0].endswith("assistant\nOne, two,")


def test_a_raw_completion_is_not_parsed(client):
    (choice,) = post(client, "/v1/completions", {"prompt": "umbrella\n"}).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("".join(rigged.SCRIPTS["umbrella"]), "stop")


def test_logprobs_spell_out_the_text(client):
    (choice,) = post(client, CHAT, {"messages": say("fox"), "logprobs": True}).json()["choices"]
    assert b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]).decode() == "A red fox 🦊"
    (choice,) = post(client, "/v1/completions", {"prompt": "fox\n", "logprobs": 0}).json()["choices"]
    assert choice["logprobs"]["tokens"][-2:] == [r"bytes:\x8a", "<|im_end|>"]
    assert choice["logprobs"]["text_offset"] == [4, 9, 14, 15, 15, 15, 15]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("protocol", "fields", "cause"),
    [
        (
            Responses(),
            {"previous_response_id": "resp_1"},
            "previous_response_id is not supported; this server stores no",
        ),
        (Responses(), {"input": [{"type": "item_reference", "id": "msg_1"}]}, "set store to false"),
        (Responses(), {"input": say([{"type": "input_image", "image_url": "x"}])}, "input_image"),
        (Responses(), {"tools": [{"type": "web_search"}]}, "web_search"),
        (Responses(), {"background": True}, "background"),
        (Responses(), {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        (Responses(), {"input": []}, "empty"),
        (Messages(), {"messages": say([IMAGE])}, "image"),
        (Messages(), {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0.type"),
        (Messages(), {"tool_choice": {"type": "tool", "name": "absent"}}, "not in tools"),
        (Messages(), {"messages": say("x" * 2000)}, "the context holds 1024"),
        (Messages(), {"container": "c"}, "container"),
    ],
)
def test_mistakes(client, protocol, fields, cause):
    response = client.post(protocol.path, json=protocol.body("sum") | fields | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (400, "invalid_request_error")
    assert cause in error["message"]
    if protocol.path == MESSAGES:
        assert response.json() == {"type": "error", "error": {"type": error["type"], "message": error["message"]}}


def test_a_fault_in_the_middle_of_a_reply(client, protocol, monkeypatch, caplog):
    accept, error = Request.accept, KeyError("xyzzy")

    def failing(request, *arguments):
        if len(request.tokens) > len(request.prompt) + 2:
            raise error
        accept(request, *arguments)

    monkeypatch.setattr(Request, "accept", failing)
    caplog.set_level(logging.INFO, "jaxllm.serve")
    whole = client.post(protocol.path, json=protocol.body("sum"))
    stream = events(post(client, protocol.path, protocol.body("sum") | {"stream": True}))
    assert whole.status_code == 500
    assert whole.json()["error"]["type"] == ("api_error" if protocol.path == MESSAGES else "server_error")
    if protocol.path == RESPONSES:
        assert RESPONSE_EVENT.validate_python(stream.pop(), strict=True).response.status == "failed"
    assert stream[-1]["error"] == whole.json()["error"]
    assert caplog.text.count(f"POST {protocol.path} 500") == caplog.text.count("KeyError while") == 2
    assert "xyzzy" not in caplog.text + whole.text


def test_tokens_are_counted_as_they_would_be_run(client):
    for protocol, path, field in (
        (Messages(), f"{MESSAGES}/count_tokens", "input_tokens"),
        (Chat(), "/tokenize", "count"),
    ):
        body = protocol.body("sleet", tools=True)
        body |= {"thinking": {"type": "disabled"}} if protocol.path == MESSAGES else {"reasoning_effort": "low"}
        usage = post(client, protocol.path, body | {"cache_salt": path}).json()["usage"]
        assert post(client, path, body).json()[field] == usage.get("input_tokens", usage.get("prompt_tokens"))
        assert post(client, path, protocol.body("x" * 2000)).json()[field] > 2000


def test_tokenize_and_detokenize():
    from tokenizers import Tokenizer

    reference, text = Tokenizer.from_file(str(serving.FOLDER / "tokenizer.json")), "A 🦊<|end|>"
    bare = reference.encode(text, add_special_tokens=False).ids
    with serving.inside(serving.load(max_context=256)) as client:
        answer = post(client, "/tokenize", {"prompt": text, "model": "any"}).json()
        assert answer == {"tokens": [1, *bare], "count": len(bare) + 1, "max_model_len": 256}
        assert post(client, "/tokenize", {"content": text}).json()["tokens"] == bare
        assert post(client, "/tokenize", {"content": "", "add_special": True}).json()["tokens"] == [1]
        pieces = post(client, "/tokenize", {"content": text, "with_pieces": True}).json()["tokens"]
        assert pieces[-2:] == [{"id": bare[-2], "piece": [0x8A]}, {"id": 2, "piece": "<|end|>"}]
        assert post(client, "/detokenize", {"tokens": bare}).json() == {"prompt": text, "content": text}
        for path, body in ("/tokenize", {}), ("/detokenize", {"tokens": [301]}), ("/detokenize", {"tokens": [-1]}):
            assert client.post(path, json=body).status_code == 400


def test_keys_share_no_prefixes_in_memory_or_on_disk(folder, tmp_path, caplog):
    def cached(client, key, **fields):
        reply = post(client, CHAT, {"messages": say("x" * 200)} | fields, headers={"Authorization": f"Bearer {key}"})
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    caplog.set_level(logging.INFO, "jaxllm.serve")
    first = jaxllm.load(folder, max_batch=1, prompt_cache=tmp_path)
    with serving.inside(first, ["alpha key", "beta"]) as client:
        assert [cached(client, key) > 0 for key in ("alpha key", "beta", "alpha key", "beta")] == [0, 0, 1, 1]
        assert cached(client, "beta", cache_salt="mine") == 0
        post(client, MESSAGES, {"messages": say("Hi")}, headers={"x-api-key": "beta"})
        refused = client.post(MESSAGES, json={}, headers={"x-api-key": "alpha"})
        assert (refused.status_code, refused.json()["error"]["type"]) == (401, "authentication_error")
        assert [client.get(path).status_code for path in ("/health", "/metrics")] == [200, 401]
    assert " key=2 " in caplog.text
    assert "beta" not in caplog.text
    serving.wait_for(lambda: len(list(tmp_path.glob("*.kv"))) == 9)
    with serving.inside(jaxllm.load(folder, max_batch=1, prompt_cache=tmp_path), "gamma\nbeta") as client:
        assert (cached(client, "gamma"), cached(client, "beta")) == (0, 192)


def test_cors_is_off_unless_an_origin_is_given(client, model):
    def preflight(client, origin):
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        return client.options(CHAT, headers={"Origin": origin} | asked)

    page, allowed = "http://localhost:3000", "Access-Control-Allow-Origin"
    assert allowed not in preflight(client, page).headers
    with serving.inside(model, "key", [page]) as open_client:
        assert (preflight(open_client, page).status_code, preflight(open_client, page).headers[allowed]) == (200, page)
        assert allowed not in preflight(open_client, "http://page.example").headers
        refused = open_client.post(CHAT, json={}, headers={"Origin": page})
        assert (refused.status_code, refused.headers[allowed]) == (401, page)


def test_metrics_and_the_log(folder, caplog):
    caplog.set_level(logging.INFO, "jaxllm.serve")
    model = jaxllm.load(folder, max_batch=1)
    prompt, generated = len(model.tokenizer.apply_chat_template(say("sum"))), len(rigged.SCRIPTS["sum"]) + 1
    with serving.inside(model) as client:
        ask(client, Chat(), Chat().body("sum"))
        client.get("/xyzzy?xyzzy")
        client.get("/v1/models/xyzzy")
        families = text_string_to_metric_families(client.get("/metrics").text)
    found = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    page_bytes = 64 * 2 * 32 * 4  # Tokens, keys and values, head size, float32.
    expected = {
        ("jaxllm_requests_total", CHAT, "200"): 2,
        ("jaxllm_requests_total", "-", "404"): 1,
        ("jaxllm_prompt_tokens_total",): 2 * prompt,
        ("jaxllm_cached_prompt_tokens_total",): prompt - 1,
        ("jaxllm_generated_tokens_total",): 2 * generated,
        ("jaxllm_time_to_first_token_seconds_count",): 2,
        ("jaxllm_tokens_per_second_count",): 2,
        ("jaxllm_sequences", "running"): 0,
    }
    assert {key: found[key] for key in expected} == expected
    # The engine may not have let go of the last page yet.
    assert found["jaxllm_cache_pages", "active"] + found["jaxllm_cache_pages", "idle"] <= 2
    assert found["jaxllm_cache_bytes", "idle"] == found["jaxllm_cache_pages", "idle"] * page_bytes > 0
    lines = [record.getMessage() for record in caplog.records if record.name == "jaxllm.serve"]
    assert [line.partition(" seconds=")[0] for line in lines] == [
        *[f"POST {CHAT} 200"] * 2,
        "GET - 404",
        "GET /v1/models/NAME 404",
    ]
    assert f" prompt={prompt} cached={prompt - 1} generated={generated} ttft=" in lines[1]
