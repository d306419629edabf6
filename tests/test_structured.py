"""`schema=` and `tools=`, through the whole engine."""

import json

import jsonschema
import pytest
import serving
from serving import TOOLS, say

import jaxllm


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    {},
    {"type": "object"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"enum": ["a red fox", "Zürich 🦊", "<|end|>", 1.5, None]},
    record(name={"type": "string", "minLength": 2, "maxLength": 6}, ok={"type": "boolean"}),
    record(code={"type": "string", "pattern": "^[a-f]{2}-[0-9]+$"}, day={"type": "string", "format": "date"}),
    {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}, "minItems": 1, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": "x"}, {"type": "integer", "multipleOf": 7}], "items": False},
    {"type": "object", "properties": {"a": record(b={"type": ["string", "null"]})}, "additionalProperties": False},
    {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}, "$ref": "#/$defs/node"},
]


@pytest.fixture(scope="module")
def model():
    return serving.load(max_batch=4, max_context=256)


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_reply_that_stops_validates(model, schema):
    # Untrained weights would seldom close a string unless they were nudged.
    closing = {
        token: 4.0 for token in range(model.tokenizer.size) if model.tokenizer.piece(token) in (b'"', b"]", b"}")
    }
    options = {"schema": schema, "temperature": 1.0, "seed": 0, "logit_bias": closing, "max_new_tokens": 200}
    results = jaxllm.generate(model, [say("JSON")] * 32, **options)
    texts = [result.text for result in results if result.finish_reason == "stop"]
    assert len(texts) >= 24
    assert len(set(texts)) > 1
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_a_cut_reply_says_length(model):
    assert jaxllm.generate(model, "JSON", schema=SCHEMAS[4], max_new_tokens=3).finish_reason == "length"


def test_constrained_and_free_rows_share_a_batch(model):
    options = {"temperature": 1.0, "seed": 1, "max_new_tokens": 120}
    rows = [{"logit_bias": {2: -100}}, {"schema": SCHEMAS[4]}, {"schema": SCHEMAS[3]}]
    alone = [jaxllm.generate(model, "JSON", **options, **row) for row in rows]
    streams = [jaxllm.stream(model, "JSON", **options, **row) for row in rows]
    firsts = [next(stream) for stream in streams]
    assert len(model.engine.schedulers[0].running) == 3
    for first, stream, expected in zip(firsts, streams, alone, strict=True):
        pieces = [first, *stream]
        assert pieces[-1].generation == expected
        assert "".join(piece.text for piece in pieces) == expected.text
    jsonschema.validate(json.loads(alone[1].text), SCHEMAS[4])


def test_a_bad_schema_is_an_error_before_anything_runs(model):
    with pytest.raises(ValueError, match="invalid or not supported"):
        jaxllm.stream(model, "JSON", schema={"type": "text"})


def test_a_template_that_ignores_tools_is_an_error():
    model = serving.load(template="{% for message in messages %}{{ message.content }}{% endfor %}")
    with pytest.raises(ValueError, match="ignores tools"):
        jaxllm.generate(model, say("Hi"), tools=TOOLS)
