"""Keeps control tokens that a message spells out as ordinary text.

Before the template runs, each marker in its input is broken by a secret number. The markers that are still whole
afterwards are the template's own. Those get secret names, and the prompt goes to a copy of the tokenizer that knows
its control tokens only by these names. So the text is tokenised in one piece, prefix spaces and all.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable
from functools import cached_property

import tokenizers

# Some checkpoints leave the `special` flag off their turn markers and end tokens.
_LOOKS_LIKE_MARKER = re.compile(r"<[|｜].+[|｜]>|</s>|<(start|end)_of_turn>")


def secret_number() -> str:
    """A text that no message holds. Digits pass through a template's JSON and case filters."""
    return str(10**30 + secrets.randbelow(10**30))


class Markers:
    """Special tokens and end tokens stay text in any message.

    The other added tokens that a template spells, such as `<think>`, stay text only in a tool's result. A user may
    mean them, and templates look for them in earlier replies.
    """

    def __init__(self, backend: tokenizers.Tokenizer, control_ids: Collection[int], templates: Iterable[str]) -> None:
        self._backend = backend
        self._secret = secret_number()
        added, source = backend.get_added_tokens_decoder(), "\n".join(map(str, templates))
        # Runs of spaces and single characters are added tokens in some vocabularies, but they are plain text.
        names = {index: token.content for index, token in added.items() if len(token.content.strip()) > 1}
        controls = {
            index: name
            for index, name in names.items()
            if added[index].special or index in control_ids or _LOOKS_LIKE_MARKER.fullmatch(name)
        }
        markers = controls | {index: name for index, name in names.items() if name in source}
        self._aliases = {name: f"<{self._secret}:{index}>" for index, name in markers.items()}
        self._controls, self._pattern = _any_of(controls.values()), _any_of(markers.values())

    def escape(self, text: str, from_tool: bool = False) -> str:
        pattern = self._pattern if from_tool else self._controls
        return pattern.sub(lambda marker: marker[0][0] + self._secret + self.escape(marker[0][1:], from_tool), text)

    def count(self, text: str) -> int:
        """How many whole markers the text holds."""
        return len(self._pattern.findall(text))

    def unescape(self, text: str) -> str:
        return text.replace(self._secret, "")

    def has_escapes(self, prompt: str) -> bool:
        return self._secret in prompt

    def encode(self, prompt: str) -> list[int]:
        """The ids of a prompt in which only the markers that were not escaped are control tokens."""
        parts = (self._pattern.sub(lambda marker: self._aliases[marker[0]], p) for p in prompt.split(self._secret))
        return self._renamed.encode_batch_fast(["".join(parts)], add_special_tokens=False)[0].ids

    @cached_property
    def _renamed(self) -> tokenizers.Tokenizer:
        definition = json.loads(self._backend.to_str())
        aliases, model = self._aliases, definition["model"]
        for token in definition["added_tokens"]:
            if token["content"] in aliases:  # An alias has to match wherever it stands, or its secret would be text.
                token |= {"content": aliases[token["content"]], "normalized": False, "single_word": False}
        # The vocabulary often holds the markers too, and must not reach them from plain text.
        if isinstance(model["vocab"], dict):
            model["vocab"] = {aliases.get(name, name): index for name, index in model["vocab"].items()}
        else:
            model["vocab"] = [[aliases.get(name, name), score] for name, score in model["vocab"]]
        if "merges" in model:
            model["merges"] = [pair for pair in model["merges"] if aliases.keys().isdisjoint([*pair, "".join(pair)])]
        if model.get("unk_token") in aliases:
            model["unk_token"] = aliases[model["unk_token"]]
        return tokenizers.Tokenizer.from_str(json.dumps(definition))


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
