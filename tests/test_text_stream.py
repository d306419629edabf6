import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.formats.tokenizer_files import load_tokenizer
from jaxllm.text.stops import Stops, stops_for
from jaxllm.text.stream import TextStream
from jaxllm.text.terminal import printable

FOLDER = Path(__file__).parent / "fixtures" / "text"
BYTES, PIECES = (load_tokenizer(FOLDER / name) for name in ("byte_level", "sentencepiece"))
both = pytest.mark.parametrize("tokenizer", [BYTES, PIECES])


def pieces(stream, tokens):
    return [*map(stream.push, tokens), stream.flush()]


def ids(tokenizer, *names):
    return [tokenizer.backend.token_to_id(name) for name in names]


@both
def test_a_split_character_arrives_whole_in_interleaved_streams(tokenizer):
    fox, cat = (tokenizer.encode(emoji)[-4:] for emoji in "🦊🐈")
    first, second = (TextStream(tokenizer, tokenizer.encode("a")) for _ in range(2))
    shown = [(first.push(a), second.push(b)) for a, b in zip(fox, cat, strict=True)]
    assert shown == [("", "")] * 3 + [("🦊", "🐈")]


@both
def test_a_prompt_may_end_inside_a_character(tokenizer):
    tokens = tokenizer.encode("a🦊")
    assert TextStream(tokenizer, tokens[:-1]).push(tokens[-1]) == "🦊"


def test_spaces_are_kept_after_text_and_dropped_at_the_start_of_a_reply():
    reply = ids(PIECES, "▁red", "▁fox")
    assert pieces(TextStream(PIECES, PIECES.encode("a")), reply) == [" red", " fox", ""]
    for prompt in ([], PIECES.apply_chat_template([{"role": "user", "content": "a"}])):
        assert pieces(TextStream(PIECES, prompt), reply) == ["red", " fox", ""]


@both
@given(text=st.text(st.characters(codec="utf-8") | st.sampled_from(" \nared\ufffd")))
def test_streamed_text_equals_decoded_text(tokenizer, text):
    tokens = tokenizer.encode(text)
    assert "".join(pieces(TextStream(tokenizer, []), tokens)) == tokenizer.decode(tokens)


@given(tokens=st.lists(st.integers(0, BYTES.size + 3)))
def test_broken_bytes_and_spare_ids_stream_as_they_decode(tokens):
    assert "".join(pieces(TextStream(BYTES, []), tokens)) == BYTES.decode(tokens)


def test_a_stop_across_tokens():
    stream = TextStream(BYTES, [], stops_for(["END"]))
    assert "".join(pieces(stream, BYTES.encode("ok END! more"))) == "ok "
    assert stream.stopped


def test_held_text_arrives_at_the_end():
    stream = TextStream(BYTES, [], stops_for(["cats"]))
    *shown, held = pieces(stream, BYTES.encode("one cat"))
    assert ("".join(shown), held, stream.stopped) == ("one ", "cat", False)


@given(text=st.text("cat ", max_size=30), stop=st.lists(st.text("cat ", min_size=1, max_size=5), max_size=5))
def test_text_ends_before_the_first_stop_to_be_completed(text, stop):
    found = [(text.find(string) + len(string), text.find(string)) for string in stop if string in text]
    stream = TextStream(BYTES, [], stops_for(stop))
    assert "".join(pieces(stream, BYTES.encode(text))) == (text[: min(found)[1]] if found else text)
    assert stream.stopped == bool(found)


def test_many_stops_share_one_matcher():
    stop = [f"<{number}>" for number in range(1000)]
    assert stops_for(stop) is stops_for(list(stop))
    assert "".join(pieces(TextStream(BYTES, [], stops_for(stop)), BYTES.encode("a <1000> <999> b"))) == "a <1000> "


@pytest.mark.parametrize("count", [1, 1000])
def test_a_character_costs_the_same_however_many_stops_there_are(count):
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    stops, text = Stops(tuple(f"{'a' * (number % 99)}{number}!" for number in range(count))), ("a" * 98 + "98?") * 40
    stops._children = Counting(stops._children)
    assert "".join(pieces(TextStream(BYTES, [], stops), BYTES.encode(text))) == text
    assert len(text) <= stops._children.reads <= 3 * len(text)


@pytest.mark.parametrize("stop", [[""], ["a", None], [5], ["a" * 200_001]])
def test_bad_stops(stop):
    with pytest.raises(ValueError, match="stop"):
        stops_for(stop)


def test_special_tokens_show_only_when_kept_and_can_stop():
    tokens = BYTES.encode("a<tool_call>b<|start|>c")
    assert "".join(pieces(TextStream(BYTES, []), tokens)) == "abc"
    assert "".join(pieces(TextStream(BYTES, [], keep=["<tool_call>"]), tokens)) == "a<tool_call>bc"
    assert "".join(pieces(TextStream(BYTES, [], stops_for(["<|start|>"])), tokens)) == "ab"


def test_printable():
    assert printable("\x1b[2Ja\r\n\té 👩\u200d🔬\x9b\x07") == "[2Ja\n\té 👩\u200d🔬"
    cleaned = printable("".join(map(chr, range(0x300))))
    assert [character for character in cleaned if unicodedata.category(character) == "Cc"] == ["\t", "\n"]
