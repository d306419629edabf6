"""What OpenAI's chat and completions share: a reply is a list of choices, and a chunk has the same shape."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from jaxllm.engine.model import Model
from jaxllm.engine.request import MAX_TOP_LOGPROBS, Request
from jaxllm.engine.results import Best, Piece
from jaxllm.serve.errors import ApiError
from jaxllm.serve.protocols.base import Json, Part, Reply, new_id
from jaxllm.serve.protocols.constraints import ANY_OBJECT
from jaxllm.serve.protocols.fields import Count, SamplingBody

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
IMPOSSIBLE = -9999.0  # OpenAI's log-probability for minus infinity, which JSON lacks.


class StreamOptions(Part):
    include_usage: bool | None = None


class JsonSchema(Part):
    definition: Json | None = Field(None, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def setting(self) -> Json | None:
        if self.type != "json_schema" and not (self.json_schema or self.model_extra):
            return ANY_OBJECT if self.type == "json_object" else None
        if self.type != "json_schema" or not self.json_schema or self.json_schema.definition is None:
            form = '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
            raise ApiError(400, f"response_format is malformed; give a schema as {form}", "response_format")
        return self.json_schema.definition


class ChoicesBody(SamplingBody):
    max_tokens: Count | None = None
    n_predict: Annotated[int, Field(ge=-1)] | None = None  # llama.cpp's name, for which -1 is no limit.
    n: Annotated[int, Field(ge=1, le=128)] = 1
    stream_options: StreamOptions = StreamOptions()
    stop: str | list[str] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    def budget(self, default: int | None) -> int | None:
        if self.n_predict is not None:
            return None if self.n_predict == -1 else self.n_predict
        return default if self.max_tokens is None else self.max_tokens


class ChoicesReply(Reply):
    end_of_stream = "data: [DONE]\n\n"

    def __init__(self, model: Model, requests: list[Request], body: ChoicesBody, id_prefix: str, kind: str) -> None:
        super().__init__(model, requests, body.n)
        self._head = {"id": new_id(id_prefix), "object": kind, "created": self.created, "model": self.model_name}
        self._streams_usage = bool(body.stream_options.include_usage)

    @abstractmethod
    def choice(self, request: Request, pieces: list[Piece]) -> Json | None:
        """None if the pieces have nothing to show yet."""

    def whole(self) -> Json:
        return self._with_usage([self.choice(request, request.pieces) for request in self.requests])

    def first_events(self) -> list[Json]:
        return []

    def events(self, request: Request, pieces: list[Piece]) -> list[Json]:
        choice = self.choice(request, pieces)
        return [self.chunk(choice)] if choice else []

    def last_events(self) -> list[Json]:
        return [self._with_usage([])] if self._streams_usage else []

    def error_events(self, error: ApiError) -> list[Json]:
        return [error.openai_body]

    def chunk(self, choice: Json) -> Json:
        chunk = self._head | {"choices": [choice]}
        return chunk | {"usage": None} if self._streams_usage else chunk

    def _with_usage(self, choices: list[Json | None]) -> Json:
        usage = self.usage
        counts = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }
        return self._head | {"choices": choices, "usage": counts}


class ScoredToken(NamedTuple):
    token: int
    logprob: float
    best: Best


def scored_tokens(pieces: list[Piece]) -> Iterator[ScoredToken]:
    for piece in pieces:
        best = piece.top_logprobs or [[]] * len(piece.tokens)
        yield from map(ScoredToken, piece.tokens, piece.logprobs or (), best)


def joined_text(pieces: list[Piece]) -> str:
    return "".join([piece.text or "" for piece in pieces])


def spelled(piece: bytes) -> str:
    """A token that is only part of a character is written out in bytes, as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
