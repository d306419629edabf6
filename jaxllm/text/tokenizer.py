"""A checkpoint's tokenizer, as `tokenizer.json` and `tokenizer_config.json` describe it."""

import re
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Literal, overload

import tokenizers

from jaxllm.text.history import fitted_history
from jaxllm.text.markers import Markers
from jaxllm.text.messages import TOOL_ROLES, Messages, Tools, checked_messages, plain
from jaxllm.text.reply_formats import ReplyFormat, family_format
from jaxllm.text.response_template import described_format
from jaxllm.text.template import check_variables, render, sandbox
from jaxllm.text.terminal import printable
from jaxllm.text.tokenizer_config import build_backend, named_templates, named_tokens

BLOCK, MARGIN = 2**18, 2**12  # Characters. With text on both sides, words across a block's ends split as usual.

_WORD_END = re.compile(r"\S(?=\s)")
_INERT = "\U0010fffd"  # A private character, which merges with nothing.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies spell a visible byte as itself, and the others as the characters from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _VISIBLE)
}


class Tokenizer:
    """Text to ids and back. It never changes once built, so threads can share it."""

    def __init__(self, definition: str, settings: dict[str, Any]) -> None:
        """`definition` is the text of tokenizer.json, and `settings` the content of tokenizer_config.json."""
        self.definition = definition
        self.settings = settings
        try:
            self._named = named_tokens(settings)
            self._templates = named_templates(settings.get("chat_template"))
            self._end_ids = list(settings.get("end_token_ids", ()))  # The model's, from its configs.
            self.backend = build_backend(definition, settings)
        except Exception as error:  # The library raises a bare Exception.
            cause = f"tokenizer.json or its settings are cut or malformed ({str(error)!r:.200})"
            raise ValueError(f"{cause}. Get a fresh copy.") from error
        added = self.backend.get_added_tokens_decoder()
        self.size: int = max(self.backend.get_vocab_size(with_added_tokens=False), max(added, default=-1) + 1)
        self._added = {index: token.content for index, token in added.items()}
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.bos_id, self.eos_id = (
            self.backend.token_to_id(self._named[name]) if name in self._named else None
            for name in ("bos_token", "eos_token")
        )
        self.has_chat_template = bool(self._templates)
        self._pieces: dict[int, bytes] = {}
        self._formats: dict[str, ReplyFormat] = {}
        self._marker_ids: dict[ReplyFormat, frozenset[int]] = {}
        if self.has_chat_template:
            sandbox.start()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        # Unlike `encode`, the batch call lets other threads run beside a long text.
        (encoding,) = self.backend.encode_batch_fast([_checked_text(text)], add_special_tokens=add_special_tokens)
        return encoding.ids[self._spare_bos(encoding) :]

    def encode_long(self, text: str) -> Sequence[int]:
        """`encode`, in four bytes a token. The library takes hundreds, so it sees one block at a time."""
        if len(text) <= BLOCK:
            return self.encode(text)
        ids = array("i")
        for start, end in _blocks(text):
            left = max(start - MARGIN, 0)
            encoding = self.backend.encode(_checked_text(text[left : end + MARGIN]))
            starts = list(accumulate((left + at for at, _ in encoding.offsets), max))  # An added EOS claims to be at 0.
            first = bisect_left(starts, start) if start else self._spare_bos(encoding)
            last = bisect_left(starts, end) if end < len(text) else None
            ids.extend(encoding.ids[first:last])
        return ids

    def encode_continuation(self, context: str, text: str) -> tuple[list[int], int]:
        """The ids of `context + text`, and the index of the first token that holds any of `text`."""
        encoding = self.backend.encode(_checked_text(context) + _checked_text(text))
        spare = self._spare_bos(encoding)
        ids, spans = encoding.ids[spare:], encoding.offsets[spare:]
        return ids, next((index for index, (_, end) in enumerate(spans) if end > len(context)), len(ids))

    def encode_after(self, previous: int, text: str) -> list[int]:
        """The ids of `text` where it follows the token `previous`, and so is not the start of a text."""
        if previous in self._added:  # What follows an added token may lose its spaces, or gain one.
            ids = self.encode(self._added[previous] + _checked_text(text), add_special_tokens=False)
            if ids[:1] == [previous]:
                return ids[1:]
        anchor_ids = self.encode(_INERT, add_special_tokens=False)
        if anchor_ids and self.piece(anchor_ids[0]).startswith(b" "):  # The anchor takes the prefix space.
            return self.encode(_INERT + _checked_text(text), add_special_tokens=False)[len(anchor_ids) :]
        return self.encode(text, add_special_tokens=False)

    def _spare_bos(self, encoding: tokenizers.Encoding) -> int:
        """1 if a BOS was put before a text that starts with its own, otherwise 0."""
        return int(encoding.ids[:2] == [self.bos_id, self.bos_id] and encoding.special_tokens_mask[0])

    def decode(self, ids: Any, skip_special_tokens: bool = True) -> str:
        """Ids from `size` up, which a model's spare rows stand for, have no text."""
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        ids = [ids] if isinstance(ids, int) else list(ids)
        if (lowest := min(ids, default=0)) < 0:
            raise ValueError(f"token id {lowest} is negative; ids run from 0 to {self.size - 1}")
        return self.backend.decode([int(token) for token in ids if token < self.size], skip_special_tokens)

    def piece(self, token: int) -> bytes:
        """The UTF-8 bytes that a token adds in the middle of a text. They may be only part of a character."""
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self._spell(token)
        return piece

    def _spell(self, token: int) -> bytes:
        name = self.backend.id_to_token(token) if 0 <= token < self.size else None
        if name is None:
            return b""
        decoder = self.backend.decoder
        # Decoders drop the space that starts a text, so something must come first.
        text = decoder.decode(["a", name])[1:] if decoder else f" {name}"
        if "\ufffd" in text and "\ufffd" not in name:
            byte = _BYTE_TOKEN.fullmatch(name)
            return bytes.fromhex(byte[1]) if byte else bytes(BYTE_OF[character] for character in name)
        return text.encode()

    @overload
    def apply_chat_template(
        self, messages: Messages, *, tokenize: Literal[True] = True, tools: Tools | None = None, **kwargs: Any
    ) -> list[int]: ...
    @overload
    def apply_chat_template(
        self, messages: Messages, *, tokenize: Literal[False], tools: Tools | None = None, **kwargs: Any
    ) -> str: ...
    def apply_chat_template(
        self,
        messages: Messages,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | str = False,
        chat_template: str | None = None,
        tools: Tools | None = None,
        **kwargs: Any,
    ) -> list[int] | str:
        """The prompt for a conversation. `kwargs` are variables for the template.

        It ends with the start of the assistant's turn, or, with `continue_final_message`, inside the last message.
        `chat_template` picks one of the checkpoint's templates by name.

        Control tokens that the arguments spell out stay ordinary text in the ids. A string cannot tell them from
        the template's own, so do not encode the result of `tokenize=False` yourself.
        """
        check_variables(kwargs)
        if continue_final_message and add_generation_prompt:
            raise ValueError("continue_final_message opens no new turn, and add_generation_prompt does; set only one")
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        template, markers = self._template(chat_template, tools), self._markers
        escapes = tokenize and not self.backend.encode_special_tokens

        def escaped(value: Any, from_tool: bool = False) -> Any:
            return plain(value, partial(markers.escape, from_tool=from_tool) if escapes else str)

        variables = self._named | {"documents": None} | escaped(kwargs)
        if isinstance(effort := variables.get("reasoning_effort"), str):
            variables["reasoning_effort"] = dict(family_format(str(template)).efforts).get(effort, effort)
        variables["add_generation_prompt"] = bool(add_generation_prompt)
        variables["tools"] = escaped(tools or None)
        history = [escaped(message, message["role"] in TOOL_ROLES) for message in checked_messages(messages)]
        variables["messages"] = fitted_history(history, str(template))
        try:
            prompt = _checked_text(render(template, variables, continue_final_message, markers))
        except ValueError as error:  # A template's message is the checkpoint's text, and may quote the input.
            raise ValueError(" ".join(printable(markers.unescape(str(error)))[:500].split())) from None
        if not tokenize:
            return prompt
        if markers.has_escapes(prompt):
            return markers.encode(prompt)
        return self.encode(prompt, add_special_tokens=False)

    @property
    def reasons(self) -> bool:
        """Whether the model may reason before it answers a message."""
        return any(self.reply_format(name).reasoning for name in self._templates)

    def reply_format(self, chat_template: str | None = None, tools: Tools | None = None) -> ReplyFormat:
        """How the model writes reasoning and calls, after a prompt that `apply_chat_template` made with these."""
        template = self._template(chat_template, tools)
        if template not in self._formats:
            family, described = family_format(str(template)), self.settings.get("response_template")
            self._formats[template] = described_format(described, family) if described else family
        return self._formats[template]

    def marker_ids(self, format: ReplyFormat) -> frozenset[int]:
        """The special tokens that the format's markers are spelled with."""
        if format not in self._marker_ids:
            self._marker_ids[format] = frozenset(self.special_ids_of(format.spelled_among(self._added.values())))
        return self._marker_ids[format]

    def special_ids_of(self, texts: Collection[str]) -> list[int]:
        """The ids of those of the texts that are special tokens."""
        return [index for index in self.special_ids if self._added[index] in texts] if texts else []

    def with_chat_template(self, template: str) -> "Tokenizer":
        """A copy with this template in place of all of its own."""
        return Tokenizer(self.definition, self.settings | {"chat_template": template})

    def _template(self, name: str | None, tools: Tools | None) -> str:
        if not self._templates:
            raise ValueError("this model has no chat template; give it plain text, or load it with chat_template=")
        if name is None:
            name = "tool_use" if tools and "tool_use" in self._templates else "default"
        if name not in list(self._templates):
            names = f"chat_template can only name one of the model's: {', '.join(map(repr, self._templates)):.200}"
            raise ValueError(f"{names}; to use another, load the model with chat_template=")
        return self._templates[name]

    @cached_property
    def _markers(self) -> Markers:
        named = [index for index, name in self._added.items() if name in self._named.values()]
        return Markers(self.backend, [*named, *self._end_ids], self._templates.values())


def _blocks(text: str) -> Iterator[tuple[int, int]]:
    """Each ends where a word does. Cut inside, a long word or run of spaces could split differently on each side."""
    start = 0
    while start < len(text):
        word_end = _WORD_END.search(text, start + BLOCK)
        end = word_end.end() if word_end else len(text)
        yield start, end
        start = end


def _checked_text(text: str) -> str:
    if not isinstance(text, str):
        raise ValueError(f"text must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the text holds a lone surrogate, {text[error.start]!a}; pass valid Unicode") from None
    return text
