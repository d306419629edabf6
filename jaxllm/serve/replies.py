"""The engine's pieces in the shapes of OpenAI's replies. A whole reply is built like a chunk that has all of them."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from jaxllm.engine.model import Model
from jaxllm.engine.prompts import tokenizer_of
from jaxllm.engine.request import Request
from jaxllm.engine.results import Best, Piece
from jaxllm.serve.bodies import Body, ChatBody, CompletionBody

Json = dict[str, Any]
COLUMNS = "tokens", "token_logprobs", "top_logprobs", "text_offset"
IMPOSSIBLE = -9999.0  # OpenAI's log-probability for minus infinity, which JSON lacks.


class Reply:
    def __init__(self, model: Model, body: Body, prefix: str, kind: str) -> None:
        self.requests = body.requests(model)
        self.streamed = bool(body.stream)
        self.streams_usage = bool(body.stream and body.stream_options and body.stream_options.include_usage)
        self._tokenizer, self._copies = tokenizer_of(model), body.copies
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind}
        self._head |= {"created": int(time.time()), "model": model.name}

    def opening(self) -> list[Json]:
        """The choices that a stream starts with."""
        return []

    def choice(self, request: Request, pieces: list[Piece]) -> Json | None:
        """None if the pieces have nothing to show yet."""
        raise NotImplementedError

    def chunk(self, choice: Json) -> Json:
        return {**self._head, "choices": [choice], **({"usage": None} if self.streams_usage else {})}

    def with_usage(self, choices: list[Json]) -> Json:
        firsts = self.requests[:: self._copies]  # A prompt counts once, however many choices it has.
        prompt = sum(len(request.prompt) for request in firsts)
        completion = sum(len(request.generation.tokens) for request in self.requests)
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens for request in firsts)},
        }
        return {**self._head, "choices": choices, "usage": usage}


class ChatReply(Reply):
    def __init__(self, model: Model, body: ChatBody) -> None:
        super().__init__(model, body, "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion")
        self._one_call = body.parallel_tool_calls is False
        self._calls = dict.fromkeys(self.requests, 0)

    def opening(self) -> list[Json]:
        delta = {"role": "assistant", "content": ""}
        return [{"index": r.index, "delta": delta, "logprobs": None, "finish_reason": None} for r in self.requests]

    def choice(self, request: Request, pieces: list[Piece]) -> Json | None:
        text, reason = _text(pieces), pieces[-1].finish_reason
        calls = list(self._tool_calls(request, pieces)) if request.calls else []
        logprobs = None
        if request.wants_logprobs:
            content = [
                self._logprob(token, logprob) | {"top_logprobs": [self._logprob(*one) for one in best]}
                for token, logprob, best in _scored(pieces)
                if token not in request.eos_ids
            ]
            logprobs = {"content": content, "refusal": None}
        if not (text or reason or calls or logprobs):
            return None
        message: Json = {"tool_calls": calls} if calls else {}
        if self.streamed:
            part = {"delta": message | {"content": text} if text else message}
        else:
            part = {"message": {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}}
            part["message"] |= message
        return {"index": request.index, **part, "logprobs": logprobs, "finish_reason": reason}

    def _tool_calls(self, request: Request, pieces: list[Piece]) -> Iterator[Json]:
        for call in (call for piece in pieces for call in piece.tool_calls):
            if self._one_call and self._calls[request]:
                return
            function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            place = {"index": self._calls[request]} if self.streamed else {}
            self._calls[request] += 1
            yield {**place, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}

    def _logprob(self, token: int, logprob: float) -> Json:
        piece = self._tokenizer.piece(token)
        return {"token": _spelled(piece), "logprob": max(logprob, IMPOSSIBLE), "bytes": list(piece)}


class CompletionReply(Reply):
    def __init__(self, model: Model, body: CompletionBody) -> None:
        super().__init__(model, body, "cmpl", "text_completion")
        texts = [prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt) for prompt in body.prompts]
        self._prompts = {request: texts[request.index // body.copies] for request in self.requests}
        self._to_echo = set(self.requests if body.echo else ())
        self._offsets = {request: len(text) for request, text in self._prompts.items()}

    def choice(self, request: Request, pieces: list[Piece]) -> Json | None:
        echoes, reason, logprobs = request in self._to_echo, pieces[-1].finish_reason, None
        self._to_echo.discard(request)
        text = self._prompts[request] * echoes + _text(pieces)
        if request.wants_logprobs:
            rows = [*(self._prompt_rows(request) if echoes else ()), *self._new_rows(request, pieces)]
            logprobs = {name: [row[column] for row in rows] for column, name in enumerate(COLUMNS)}
        if not (text or reason or logprobs):
            return None
        return {"index": request.index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _prompt_rows(self, request: Request) -> Iterator[tuple]:
        text, at, offset = self._prompts[request].encode(), 0, 0
        for token, score in zip(request.prompt, [None, *(request.scores or ())], strict=False):
            piece = self._tokenizer.piece(token)
            best = [score[2:]] if score and request.top_logprobs else []
            yield self._row(token, score[0], best, offset) if score else (_spelled(piece), None, None, 0)
            # The text may lack a BOS, and the space that SentencePiece puts before a word.
            shown = next(part for part in (piece, piece.removeprefix(b" "), b"") if text.startswith(part, at))
            at, offset = at + len(shown), offset + _characters(shown)

    def _new_rows(self, request: Request, pieces: list[Piece]) -> Iterator[tuple]:
        for token, logprob, best in _scored(pieces):
            yield self._row(token, logprob, best, self._offsets[request])
            if token not in self._tokenizer.special_ids:
                self._offsets[request] += _characters(self._tokenizer.piece(token))

    def _row(self, token: int, logprob: float, best: Best, offset: int) -> tuple:
        top: dict[str, float] = {}
        for other, value in [*best, (token, logprob)]:  # Of two ids with one spelling, the likelier stays.
            top.setdefault(_spelled(self._tokenizer.piece(other)), max(value, IMPOSSIBLE))
        return _spelled(self._tokenizer.piece(token)), max(logprob, IMPOSSIBLE), top, offset


def _characters(piece: bytes) -> int:
    """How many start in these bytes."""
    return sum(byte >> 6 != 0b10 for byte in piece)


def _text(pieces: list[Piece]) -> str:
    return "".join([piece.text or "" for piece in pieces])


def _scored(pieces: list[Piece]) -> Iterator[tuple[int, float, Best]]:
    for piece in pieces:
        yield from zip(piece.tokens, piece.logprobs or (), piece.top_logprobs or [[]] * len(piece.tokens), strict=True)


def _spelled(piece: bytes) -> str:
    """A token that is only part of a character is written out in bytes, as OpenAI does."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
