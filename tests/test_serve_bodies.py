"""Reading a request's body, with no server."""

import asyncio
import json
import random

import pytest
import serving
from starlette.requests import Request
from test_formats_fuzz import mutated

import jaxllm
from jaxllm.serve import guards
from jaxllm.serve.bodies import ChatBody, CompletionBody, MessagesBody, ResponsesBody
from jaxllm.serve.errors import ApiError

CALL = {"id": "1", "type": "function", "function": {"name": "now", "arguments": "{}"}}
PARTS = [{"type": "text", "text": "Hi"}]
CHAT = {
    "messages": [*serving.say(PARTS), {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": "9"}],
    "tools": serving.TOOLS,
    "tool_choice": {"type": "function", "function": {"name": "weather"}},
    "chat_template_kwargs": {"mood": "glad", "add_generation_prompt": True},
}
COMPLETION = {"prompt": [[5, 6]], "echo": True, "logprobs": 0, "n": 2, "seed": 1, "top_k": 3, "logit_bias": {"5": 1}}
COMPLETION |= {"response_format": {"type": "json_schema", "json_schema": {"schema": serving.CITY}}, "min_p": 0.1}
RESPONSES = {
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "So"}]},
        {"type": "function_call", "call_id": "1", "name": "now", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "9"},
    ],
    "tools": [{"type": "function", "name": "now", "parameters": serving.CITY}],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "now"}]},
    "structured_outputs": {"choice": ["a"]},
}
MESSAGES = {
    "messages": [
        *serving.say(PARTS),
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "now", "input": {}}]},
        *serving.say([{"type": "tool_result", "tool_use_id": "1", "content": PARTS}]),
    ],
    "tools": [{"name": "now", "input_schema": serving.CITY}],
    "tool_choice": {"type": "tool", "name": "now"},
    "stop_token_ids": [5],
}


@pytest.mark.parametrize(
    ("kind", "fields"),
    [(ChatBody, CHAT), (CompletionBody, COMPLETION), (ResponsesBody, RESPONSES), (MessagesBody, MESSAGES)],
)
def test_any_body_gives_requests_or_a_400(kind, fields):
    model, rng, statuses = serving.load(), random.Random(0), set()
    for _ in range(300):
        try:
            assert kind.parse(json.dumps(mutated(fields, rng)).encode()).requests(model)
            statuses.add(200)
        except ApiError as error:
            statuses.add(error.status)
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logit_bias": dict.fromkeys(range(513), 1)}, "at most 512"),
        ({"metadata": json.loads("[" * 201 + "]" * 201)}, "recursion limit"),
    ],
)
def test_limits(fields, cause):
    with pytest.raises(ApiError, match=cause):
        CompletionBody.parse(json.dumps({"prompt": "a"} | fields).encode())


def test_a_prefix_lm_cannot_score_the_prompt_that_it_continues():
    model = jaxllm.load(serving.FOLDER.parents[3] / "checkpoints" / "tiny-ulm", backend="xla")
    with pytest.raises(ApiError, match="see each other"):
        CompletionBody(prompt="12", echo=True, logprobs=0).requests(model)


def test_a_body_that_never_ends_gets_a_408(monkeypatch):
    monkeypatch.setattr(guards, "BODY_SECONDS", 0.01)
    request = Request({"type": "http", "headers": [(b"content-type", b"application/json")]}, asyncio.Event().wait)
    with pytest.raises(ApiError, match="408"):
        asyncio.run(guards.json_body(request))
