"""Keeps control tokens that a message spells out as ordinary text.

Before the template runs, each marker in its input is broken by a secret number. The markers that are still whole
afterwards are the template's own. Those get secret names, and the prompt goes to a copy of the tokenizer that knows
its control tokens only by these names. So the text is tokenised in one piece, prefix spaces and all.
"""

import json
import re
import secrets
from functools import cached_property

import tokenizers

# Some checkpoints leave the `special` flag off their turn markers.
_LOOKS_LIKE_MARKER = re.compile(r"<[|｜].+[|｜]>")


class Markers:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._secret = str(10**30 + secrets.randbelow(10**30))  # Digits pass through JSON and case filters.
        self._aliases = {
            token.content: f"<{self._secret}:{index}>"
            for index, token in backend.get_added_tokens_decoder().items()
            if token.special or _LOOKS_LIKE_MARKER.fullmatch(token.content)
        }
        longest_first = sorted(self._aliases, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def escape(self, text: str) -> str:
        return self._pattern.sub(lambda marker: marker[0][0] + self._secret + self.escape(marker[0][1:]), text)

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
            token["content"] = aliases.get(token["content"], token["content"])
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
