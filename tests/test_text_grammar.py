import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from jaxllm.formats.tokenizer_files import load_tokenizer
from jaxllm.text.grammar import Answer, Grammar, Vocabulary
from jaxllm.text.stream import TextStream

FOLDER = Path(__file__).parent / "fixtures" / "text"
BYTES, PIECES = (load_tokenizer(FOLDER / name) for name in ("byte_level", "sentencepiece"))
VOCAB = 421  # Spare rows, and a last word that is not full.


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    {},
    {"type": "object"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"enum": ["a red fox", "Zürich 🦊", "<|end|></s>", 1.5, None]},
    record(name={"type": "string", "minLength": 2, "maxLength": 6}, ok={"type": "boolean"}),
    record(code={"type": "string", "pattern": "^[a-f]{2}-[0-9]+$"}, day={"type": "string", "format": "date"}),
    {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}, "minItems": 1, "maxItems": 3},
    {"$defs": {"node": record(next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}, "$ref": "#/$defs/node"},
]


def compiled(tokenizer, schema, vocab, eos_ids):
    return Grammar(Vocabulary(tokenizer, vocab, eos_ids), "start: @answer", Answer.of({"schema": schema}))


def allowed(grammar, vocab=VOCAB):
    row = np.full(-(-vocab // 32), 0xFFFFFFFF, np.uint32)
    grammar.fill(row)
    return np.flatnonzero(row[:, None] >> np.arange(32, dtype=np.uint32) & 1)


def walk(tokenizer, schema, eos_ids, choose):
    grammar, stream, text = compiled(tokenizer, schema, VOCAB, eos_ids), TextStream(tokenizer, []), ""
    for _ in range(2000):
        token = int(choose(allowed(grammar)))
        grammar.advance(token)
        if token in eos_ids:
            return text + stream.flush()
        assert token < tokenizer.size
        assert token not in tokenizer.special_ids
        text += stream.push(token)
    pytest.fail(f"the JSON never ended: {text[:200]!r}")


@pytest.mark.parametrize("tokenizer", [BYTES, PIECES])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_walks_validate(tokenizer, schema):
    random = np.random.default_rng(0)
    closes = np.array([any(byte in b'"]}' for byte in tokenizer.piece(token)) for token in range(VOCAB)])

    def choose(tokens):
        return tokens[np.argmax(random.gumbel(size=len(tokens)) + 3 * closes[tokens])]

    validator = jsonschema.Draft202012Validator(schema)
    for _ in range(15):
        validator.validate(json.loads(walk(tokenizer, schema, [tokenizer.eos_id], choose)))


def test_a_model_that_loves_whitespace_still_finishes():
    def choose(tokens):
        return max(tokens, key=lambda token: (BYTES.piece(token).isspace(), b"\n" in BYTES.piece(token)))

    text = walk(BYTES, record(a={"const": 1}) | {"x-guidance": {"whitespace_pattern": " +"}}, [1], choose)
    assert json.loads(text) == {"a": 1}
    assert len(text) < 100


def test_every_end_token_and_nothing_else_follows_complete_json():
    ends = [BYTES.eos_id, *BYTES.encode("x"), VOCAB - 1]
    grammar = compiled(BYTES, {"type": "object"}, VOCAB, ends)
    for token in BYTES.encode('{"a": "red"}'):
        assert not set(ends) & set(allowed(grammar))
        grammar.advance(token)
    assert list(allowed(grammar)) == ends
    grammar.advance(ends[0])
    assert list(allowed(grammar)) == ends


def test_a_head_smaller_than_the_tokenizer():
    grammar = compiled(BYTES, {"type": "string"}, 70, [1])
    grammar.advance(*BYTES.encode('"'))
    assert allowed(grammar, 70).max() == 69


def test_a_barred_token_is_an_error():
    with pytest.raises(ValueError, match="does not allow"):
        compiled(BYTES, {"type": "object"}, VOCAB, [1]).advance(*BYTES.encode("a"))


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "schema",
    [
        "object",
        {"type": "thing"},
        {"type": "string", "pattern": "("},
        {"type": "integer", "minimum": 2, "maximum": 1},
        {"$ref": "#/$defs/missing"},
        {"not": {"type": "array"}, "x-guidance": {"lenient": True}},
        {"$ref": "#"},
        {"oneOf": [{"type": "integer"}, {"type": "number"}]},
        {"const": {1, 2}},
        nested(127),
    ],
)
def test_bad_schemas_fail_at_once(schema):
    with pytest.raises(ValueError, match="schema") as caught:
        compiled(BYTES, schema, VOCAB, [1])
    assert "\n" not in str(caught.value)
