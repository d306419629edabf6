import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxllm.formats.tokenizer_files import load_tokenizer
from jaxllm.text.grammar import Vocabulary
from jaxllm.text.reply import Reply, ReplySettings
from jaxllm.text.stops import Stops, stops_for
from jaxllm.text.stream import TextStream
from jaxllm.text.terminal import printable

FOLDER = Path(__file__).parent / "fixtures" / "text"
BYTES, PIECES = (load_tokenizer(FOLDER / name) for name in ("byte_level", "sentencepiece"))
both = pytest.mark.parametrize("tokenizer", [BYTES, PIECES])


def pieces(stream, tokens):
    return [*map(stream.push, tokens), stream.flush()]


def stopped(text, stops):
    """The pieces of a reply, and the stop string that ended it."""
    reply = Reply(Vocabulary(BYTES, BYTES.size, []), ReplySettings(stops))
    return [parsed.text for parsed in (*map(reply.push, BYTES.encode(text)), reply.finish())], reply.stop_string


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
    shown, stop = stopped("ok END! more", stops_for(["END"]))
    assert ("".join(shown), stop) == ("ok ", "END")


def test_held_text_arrives_at_the_end():
    (*shown, held), stop = stopped("one cat", stops_for(["cats"]))
    assert ("".join(shown), held, stop) == ("one ", "cat", None)


@given(text=st.text("cat ", max_size=30), stop=st.lists(st.text("cat ", min_size=1, max_size=5), max_size=5))
def test_text_ends_before_the_first_stop_to_be_completed(text, stop):
    found = [(text.find(string) + len(string), text.find(string)) for string in stop if string in text]
    shown, ended_by = stopped(text, stops_for(stop))
    end, start = min(found, default=(len(text), len(text)))
    assert ("".join(shown), ended_by) == (text[:start], text[start:end] or None)


def test_many_stops_share_one_matcher():
    stop = [f"<{number}>" for number in range(1000)]
    assert stops_for(stop) is stops_for(list(stop))
    assert "".join(stopped("a <1000> <999> b", stops_for(stop))[0]) == "a <1000> "


@pytest.mark.parametrize("count", [1, 1000])
def test_a_character_costs_the_same_however_many_stops_there_are(count):
    class Counting(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    stops, text = Stops(tuple(f"{'a' * (number % 99)}{number}!" for number in range(count))), ("a" * 98 + "98?") * 40
    stops._children = Counting(stops._children)
    assert "".join(stopped(text, stops)[0]) == text
    assert len(text) <= stops._children.reads <= 3 * len(text)


@pytest.mark.parametrize("stop", [[""], ["a", None], [5], ["a" * 200_001]])
def test_bad_stops(stop):
    with pytest.raises(ValueError, match="stop"):
        stops_for(stop)


def test_special_tokens_show_only_when_kept_and_can_stop():
    tokens = BYTES.encode("a<tool_call>b<|start|>c")
    assert "".join(pieces(TextStream(BYTES, []), tokens)) == "abc"
    assert "".join(pieces(TextStream(BYTES, [], keep=ids(BYTES, "<tool_call>")), tokens)) == "a<tool_call>bc"
    assert "".join(stopped("a<tool_call>b<|start|>c", stops_for(["<|start|>"]))[0]) == "ab"


def test_printable():
    assert printable("\x1b[2Ja\r\n\té 👩\u200d🔬\x9b\x07") == "[2Ja\n\té 👩\u200d🔬"
    cleaned = printable("".join(map(chr, range(0x300))))
    assert [character for character in cleaned if unicodedata.category(character) == "Cc"] == ["\t", "\n"]
