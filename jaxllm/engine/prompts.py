"""Reads the forms that a prompt comes in: text, messages, token ids, or a list of any of those."""

import reprlib
from collections.abc import Mapping
from typing import Any

from jaxllm.decoding.steps import check_ids
from jaxllm.engine.model import Model
from jaxllm.text.messages import checked_messages
from jaxllm.text.tokenizer import Tokenizer

CHARACTERS_A_TOKEN, ALWAYS_TOKENIZED = 64, 2**20  # Text has about four.


def split_prompts(prompt: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether it was a single one. An empty list is no prompts."""
    prompt = _plain(prompt)
    if isinstance(prompt, list) and (not prompt or isinstance(prompt[0], str | list | None)):
        return prompt, False
    return [prompt], True


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def encode(model: Model, prompt: Any, tools: Any = None, template_variables: Any = None) -> list[int]:
    if (tools or template_variables) and not is_chat(prompt):
        raise ValueError("tools and chat_template_kwargs go to the chat template, so the prompt must be messages")
    return fitted(model, token_ids(model, prompt, tools=tools, **template_variables or {}))


def token_ids(model: Model, prompt: Any, starts: bool = True, /, **template_arguments: Any) -> list[int]:
    if prompt in ("", []):
        raise ValueError("the prompt is empty; give some text, messages or token ids")
    if isinstance(prompt, str):
        check_characters(model, len(prompt))
        return tokenizer_of(model).encode(prompt, add_special_tokens=starts)
    if is_chat(prompt):
        check_characters(model, sum(len(message["content"]) for message in checked_messages(prompt)))
        return tokenizer_of(model).apply_chat_template(prompt, **template_arguments)
    if isinstance(prompt, list) and all(type(x) is int for x in prompt):
        return prompt
    raise ValueError(f"a prompt must be text, a list of messages or a list of token ids; got {reprlib.repr(prompt)}")


def check_characters(model: Model, count: int) -> None:
    """Tokenizing takes far more memory than the text, so what cannot fit is refused before that."""
    if count > max(CHARACTERS_A_TOKEN * model.max_context, ALWAYS_TOKENIZED):
        raise ValueError(
            f"the prompt has {count:,} characters, but the context holds {model.max_context} tokens; shorten it"
        )


def fitted(model: Model, tokens: list[int]) -> list[int]:
    if not tokens:
        raise ValueError("the prompt is empty once tokenized; give some text")
    if len(tokens) > model.max_context:
        raise ValueError(f"the prompt has {len(tokens)} tokens, but the context holds {model.max_context}; shorten it")
    check_ids(tokens, model.config.vocab)
    return tokens


def tokenizer_of(model: Model) -> Tokenizer:
    if model.tokenizer is None:
        raise ValueError("this model has no tokenizer; give it token ids, or put tokenizer.json in its folder")
    return model.tokenizer


def _plain(value: Any, depth: int = 2) -> Any:
    """Arrays and other sequences as lists, and array scalars as numbers."""
    if isinstance(value, list | tuple | range):
        return [item if type(item) is int or not depth else _plain(item, depth - 1) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
