"""vLLM's and llama.cpp's ways to ask for a form of reply, as the settings `schema`, `regex` and `grammar`."""

import json

from pydantic import ConfigDict, Field

from jaxllm.serve.errors import ApiError
from jaxllm.serve.protocols.base import Json, Part, json_object

ANY_OBJECT = {"type": "object"}
MAX_GBNF_CHARACTERS = 100_000  # Its parser is Python, and holds the GIL that the engine needs.


class StructuredOutputs(Part):
    model_config = ConfigDict(extra="forbid")

    json_schema: Json | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: list[str] | None = Field(None, min_length=1)

    def settings(self) -> list[Json]:
        """One for each field that is given."""
        given: list[Json] = []
        if isinstance(self.json_schema, str):
            given.append({"schema": json_object(self.json_schema, "the schema")})
        elif self.json_schema is not None:
            given.append({"schema": self.json_schema})
        if self.json_object:
            given.append({"schema": ANY_OBJECT})
        if self.regex is not None:
            given.append({"regex": self.regex})
        if self.grammar:  # llama.cpp's clients send an empty one for none.
            given.append({"grammar": _as_lark(self.grammar)})
        if self.choice is not None:
            literals = (json.dumps(choice, ensure_ascii=False) for choice in self.choice)
            given.append({"grammar": f"start: {' | '.join(literals)}"})
        return given


def _as_lark(grammar: str) -> str:
    """Those two servers take GBNF."""
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(grammar):
        return grammar
    if len(grammar) > MAX_GBNF_CHARACTERS:
        raise ApiError(400, f"a GBNF grammar may have {MAX_GBNF_CHARACTERS:,} characters; write it in Lark", "grammar")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # The library raises a bare Exception.
        raise ApiError(400, f"the grammar is neither Lark nor valid GBNF: {error}", "grammar") from None
