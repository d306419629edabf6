"""Reads the forms that a prompt comes in: text, messages, token ids, or a list of any of those."""

import reprlib
from collections.abc import Mapping
from typing import Any

from jaxllm.decoding.steps import check_ids
from jaxllm.engine.model import Model
from jaxllm.engine.sequence import shared_length
from jaxllm.text.messages import checked_messages, text_of
from jaxllm.text.reply_formats import ReplyFormat
from jaxllm.text.tokenizer import Tokenizer

CHARACTERS_A_TOKEN, ALWAYS_TOKENIZED = 64, 2**20  # Text has about four.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class PromptTooLong(ValueError):
    """For the context, or for the memory that the cache may take."""


def split_prompts(prompt: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether it was a single one. An empty list is no prompts."""
    prompt = _plain(prompt)
    if isinstance(prompt, list) and (not prompt or isinstance(prompt[0], str | list | None)):
        return prompt, False
    return [prompt], True


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], Mapping)


def template_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a call's settings give to `apply_chat_template`."""
    arguments = settings.get("chat_template_kwargs")
    arguments = {} if arguments is None else arguments
    if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
        raise ValueError("chat_template_kwargs must be a dict of the template's variables")
    if taken := {"self", "messages", "tools", "tokenize"} & arguments.keys():
        raise ValueError(f"chat_template_kwargs cannot set {taken.pop()!r}, which is not a variable of its own")
    own = {name: settings[name] for name in ("tools", "continue_final_message") if settings.get(name)}
    if settings.get("tool_choice") == "none":  # A model that saw the tools would call them all the same.
        own.pop("tools", None)
    if (effort := settings.get("reasoning_effort")) is not None:
        if effort not in EFFORTS:
            raise ValueError(f"reasoning_effort is {effort!r:.80}, but must be one of {', '.join(EFFORTS)}")
        # Each template reads one of these, if any.
        switches = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
        arguments = {"reasoning_effort": effort, **switches, **arguments}
    return {**arguments, **own}


def reply_format(model: Model, settings: Mapping[str, Any]) -> ReplyFormat:
    arguments = template_arguments(settings)
    return tokenizer_of(model).reply_format(arguments.get("chat_template"), arguments.get("tools"))


def opens_turn(prompt: Any, settings: Mapping[str, Any]) -> bool:
    """Whether the reply is a new message, and not the rest of a text."""
    return is_chat(prompt) and not template_arguments(settings).get("continue_final_message")


def encode(model: Model, prompt: Any, settings: Mapping[str, Any]) -> list[int]:
    arguments = template_arguments(settings)
    if arguments and not is_chat(prompt):
        names = "tools, reasoning_effort, continue_final_message and chat_template_kwargs"
        raise ValueError(f"{names} go to the chat template, so the prompt must be messages")
    return fitted(model, token_ids(model, prompt, **arguments))


def messages_end(model: Model, prompt: Any, tokens: list[int], settings: Mapping[str, Any]) -> int | None:
    """Where a recurrent state is worth keeping for a chat's next turn, whose template may rewrite this reply."""
    if model.engine.memory.state_group is None or not opens_turn(prompt, settings):
        return None
    messages = token_ids(model, prompt, **template_arguments(settings) | {"add_generation_prompt": False})
    return min(shared_length(messages, tokens), len(tokens) - 1)


def scored_ids(model: Model, context: Any, text: Any) -> tuple[list[int], int]:
    """All the tokens of a context and a text, and where those of the text start."""
    if context in (None, "", []) or text in ("", []):
        return token_ids(model, text), 0
    if isinstance(context, str) and isinstance(text, str):
        check_characters(model, len(context) + len(text))
        return tokenizer_of(model).encode_continuation(context, text)
    before = fitted(model, token_ids(model, context))
    if not isinstance(text, str):
        return before + token_ids(model, text), len(before)
    check_characters(model, len(text))
    return before + tokenizer_of(model).encode_after(before[-1], text), len(before)


def token_ids(model: Model, prompt: Any, /, **arguments: Any) -> list[int]:
    if prompt in ("", []):
        raise ValueError("the prompt is empty; give some text, messages or token ids")
    if isinstance(prompt, str):
        check_characters(model, len(prompt))
        return tokenizer_of(model).encode(prompt)
    if is_chat(prompt):
        check_characters(model, sum(len(text_of(message["content"])) for message in checked_messages(prompt)))
        return tokenizer_of(model).apply_chat_template(prompt, **arguments)
    if isinstance(prompt, list) and all(type(x) is int for x in prompt):
        return prompt
    raise ValueError(f"a prompt must be text, a list of messages or a list of token ids; got {reprlib.repr(prompt)}")


def check_characters(model: Model, count: int) -> None:
    """Tokenizing takes far more memory than the text, so what cannot fit is refused before that."""
    if count > max(CHARACTERS_A_TOKEN * model.max_context, ALWAYS_TOKENIZED):
        raise PromptTooLong(
            f"the prompt has {count:,} characters, but the context holds {model.max_context} tokens; shorten it"
        )


def fitted(model: Model, tokens: list[int]) -> list[int]:
    if not tokens:
        raise ValueError("the prompt is empty once tokenized; give some text")
    if len(tokens) > model.max_context:
        raise PromptTooLong(
            f"the prompt has {len(tokens)} tokens, but the context holds {model.max_context}; shorten it"
        )
    if len(tokens) > model.engine.max_computed:
        raise PromptTooLong(
            f"the prompt has {len(tokens):,} tokens, but the cache's {model.engine.memory.budget:,} bytes hold "
            f'{model.engine.max_computed:,}; shorten it, or load the model with more max_cache_bytes or kv_cache="int8"'
        )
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
