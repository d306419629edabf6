"""What a protocol has to provide: a body that gives a `Query`, and a reply that gives JSON."""

import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from jaxllm.engine.model import Model
from jaxllm.engine.prompts import tokenizer_of
from jaxllm.engine.request import Request
from jaxllm.engine.results import Piece
from jaxllm.serve.errors import ApiError, bad_request
from jaxllm.serve.query import Query, Usage, prepare_requests

Json = dict[str, Any]
_OBJECT = TypeAdapter(Json)


class Part(BaseModel):
    """An object inside a body."""

    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class Body(Part):
    """Null is the same as absent. A field that is not declared is refused, unless one of these tables has it."""

    ALIASES: ClassVar[dict[str, str]] = {}  # Other servers' names for declared fields.
    IGNORED: ClassVar[set[str]] = {"model"}  # They never change the answer.
    NEUTRAL: ClassVar[dict[str, Any]] = {}  # They are not supported, but these values ask for nothing.
    CURES: ClassVar[dict[str, str]] = {}  # What to do instead, for a field that cannot just be left out.

    @classmethod
    def parse(cls, text: bytes | bytearray) -> Self:
        fields = cls._with_own_names(json_object(text, "the body"))
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            raise _refusal(error) from None
        for name, value in (body.model_extra or {}).items():
            if name not in cls.IGNORED and value != cls.NEUTRAL.get(name):
                cure = cls.CURES.get(name, "leave it out")
                raise ApiError(400, f"{name} is not supported; {cure}", name, "unsupported_parameter")
        return body

    @classmethod
    def _with_own_names(cls, fields: Json) -> Json:
        renamed: Json = {}
        for given_name, value in fields.items():
            name = cls.ALIASES.get(given_name, given_name)
            if value is not None and renamed.setdefault(name, value) is not value and renamed[name] != value:
                raise ApiError(400, f"{name} is given under two names, with different values; keep one", given_name)
        return renamed


class LookupBody(Body):
    """One that the tokenizer answers alone."""

    @abstractmethod
    def answer(self, model: Model) -> Json:
        """A mistake in the request is a ValueError."""


class GenerationBody(Body):
    @property
    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def reply(self, model: Model, requests: list[Request]) -> "Reply": ...

    def requests(self, model: Model, draft: Any = None, api_key: str | None = None) -> list[Request]:
        try:
            return prepare_requests(self.query, model, draft, api_key)
        except ValueError as mistake:
            raise bad_request(mistake) from None


class Reply(ABC):
    """Either `whole` is called once the requests have ended, or the other methods are called as they run."""

    end_of_stream = ""

    def __init__(self, model: Model, requests: list[Request], choices: int = 1) -> None:
        self.requests = requests
        self.model_name = model.name
        self.tokenizer = tokenizer_of(model)
        self.created = int(time.time())
        self._choices = choices

    @property
    def usage(self) -> Usage:
        return Usage.of(self.requests, self._choices)

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def first_events(self) -> list[Json]: ...

    @abstractmethod
    def events(self, request: Request, pieces: list[Piece]) -> list[Json]: ...

    @abstractmethod
    def last_events(self) -> list[Json]: ...

    @abstractmethod
    def error_events(self, error: ApiError) -> list[Json]:
        """In place of the last events."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def json_object(text: str | bytes | bytearray, name: str) -> Json:
    try:
        return _OBJECT.validate_json(text)
    except ValidationError as error:
        raise ApiError(400, f"{name}: {error.errors(include_input=False)[0]['msg']}") from None


def _refusal(error: ValidationError) -> ApiError:
    # Of the complaints of a union's members, the deepest comes from the one that was meant.
    problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
    path = [str(step) for step in problem["loc"] if step not in ("str", "int") and "[" not in str(step)]
    return ApiError(400, f"{'.'.join(path) or 'the body'}: {problem['msg']}", path[0] if path else None)
