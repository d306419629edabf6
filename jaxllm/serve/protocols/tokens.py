"""`/tokenize` and `/detokenize`, as both vLLM's and llama.cpp's clients send them, and Anthropic's token count."""

from typing import ClassVar

from pydantic import Field

from jaxllm.engine.model import Model
from jaxllm.engine.prompts import check_characters, template_arguments, token_ids, tokenizer_of
from jaxllm.sampling.limits import id_limits
from jaxllm.serve.protocols.base import Json, LookupBody
from jaxllm.serve.protocols.chat import Message
from jaxllm.serve.protocols.choices import spelled
from jaxllm.serve.protocols.fields import Effort, TemplateFields
from jaxllm.serve.protocols.messages import MessagesBody
from jaxllm.serve.protocols.tools import tool_settings
from jaxllm.serve.query import context_length


class TokenizeBody(LookupBody, TemplateFields):
    ALIASES: ClassVar = {"add_special": "add_special_tokens"}
    NEUTRAL: ClassVar = {"parse_special": True}

    prompt: str | None = None  # vLLM's name. It adds special tokens by default.
    content: str | None = None  # llama.cpp's name. It does not.
    messages: list[Message] | None = Field(None, min_length=1)
    add_special_tokens: bool | None = None
    tools: list[Json] = Field([])
    reasoning_effort: Effort | None = None
    return_token_strs: bool = False
    with_pieces: bool = False

    def answer(self, model: Model) -> Json:
        tokens = self._tokens(model)
        answer: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": context_length(model)}
        pieces = map(tokenizer_of(model).piece, tokens)
        if self.with_pieces:
            answer["tokens"] = [_with_piece(token, piece) for token, piece in zip(tokens, pieces, strict=True)]
        elif self.return_token_strs:
            answer["token_strs"] = [spelled(piece) for piece in pieces]
        return answer

    def _tokens(self, model: Model) -> list[int]:
        if sum(source is not None for source in (self.prompt, self.content, self.messages)) != 1:
            raise ValueError("give exactly one of prompt, content and messages")
        settings = tool_settings(self.tools, None, None) | self.template_settings(self.reasoning_effort)
        if self.messages:
            if self.add_special_tokens:
                raise ValueError("the chat template writes the special tokens; leave add_special_tokens out")
            return _conversation_ids(model, [message.for_template() for message in self.messages], settings)
        if any(settings.values()):
            raise ValueError("tools and the template's arguments need messages; leave them out")
        text = self.prompt or self.content or ""
        check_characters(model, len(text))
        adds_special = self.prompt is not None if self.add_special_tokens is None else self.add_special_tokens
        return tokenizer_of(model).encode(text, adds_special)


class DetokenizeBody(LookupBody):
    tokens: list[int]

    def answer(self, model: Model) -> Json:
        for token in (min(self.tokens), max(self.tokens)) if self.tokens else ():
            id_limits(model.config.vocab).check("an id in tokens", token)
        text = tokenizer_of(model).decode(self.tokens, skip_special_tokens=False)
        return {"prompt": text, "content": text}  # vLLM's name and llama.cpp's.


class CountTokensBody(MessagesBody, LookupBody):
    def answer(self, model: Model) -> Json:
        (messages,) = self.query.prompts
        return {"input_tokens": len(_conversation_ids(model, messages, self.query.settings))}


def _conversation_ids(model: Model, messages: list[Json], settings: Json) -> list[int]:
    """The prompt that `generate` would run, even if it is longer than the context."""
    return token_ids(model, messages, **template_arguments(settings))


def _with_piece(token: int, piece: bytes) -> Json:
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
