"""Turns the settings about a reply's reasoning, answer and calls into a `Reply` for each request."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxllm.engine.model import Model
from jaxllm.engine.prompts import is_chat, opens_turn, reply_format, template_arguments, tokenizer_of
from jaxllm.sampling.limits import Limits, listed
from jaxllm.text.grammar import Answer, Vocabulary
from jaxllm.text.guide import compile_rules
from jaxllm.text.messages import REASONING_FIELDS, checked_messages, text_of
from jaxllm.text.patterns import pattern
from jaxllm.text.reply import Reply, ReplySettings
from jaxllm.text.reply_formats import ReplyFormat
from jaxllm.text.tools import ToolChoice, choose_tools

REASONING_BUDGET = Limits(np.int32, 0, math.inf, "an integer from 0 up")
TAIL_TOKENS = 64  # A template writes no more than this of a new reply.


def tool_choice_of(settings: Mapping[str, Any]) -> ToolChoice:
    return choose_tools(
        settings.get("tools", []), settings.get("tool_choice", "auto"), settings.get("parallel_tool_calls", True)
    )


def end_tokens(model: Model, prompts: list[Any], settings: Mapping[str, Any]) -> list[int]:
    """A format may end a turn at more tokens than the model's configs list, or go on past one of them."""
    ids = listed(settings.get("eos_token_id", model.config.eos_ids))
    own = listed(model.defaults.get("eos_token_id", model.config.eos_ids))
    if not any(map(is_chat, prompts)) or not all(token in ids for token in own):  # The call has chosen others.
        return ids
    tokenizer, format = tokenizer_of(model), reply_format(model, settings)
    inner = tokenizer.special_ids_of(format.inner_tokens)
    more = [token for token in tokenizer.special_ids_of(format.end_tokens) if token < model.config.vocab]
    return [token for token in ids if token not in inner] + [token for token in more if token not in ids]


class Replies:
    """Makes the replies of one call. They share its grammars, which are compiled once."""

    def __init__(self, model: Model, prompts: list[Any], settings: Mapping[str, Any], eos_ids: Collection[int]) -> None:
        self._model, self._settings = model, settings
        self._vocabulary = Vocabulary(tokenizer_of(model), model.config.vocab, eos_ids)
        self._by_kind = {chat: self._reply_settings(chat) for chat in set(map(is_chat, prompts))}

    def new(self, prompt: Any, tokens: list[int]) -> Reply:
        shared = self._by_kind[is_chat(prompt)]
        context = [] if opens_turn(prompt, self._settings) else tokens
        written = self._written(prompt, tokens, shared.format) if is_chat(prompt) else ""
        return Reply(self._vocabulary, shared, context, written)

    def _reply_settings(self, chat: bool) -> ReplySettings:
        settings, choice = self._settings, tool_choice_of(self._settings)
        format = reply_format(self._model, settings) if chat else ReplyFormat()
        if choice.tools and not format.calls:
            cure = "give its tokenizer_config.json a response_template, or drop the tools"
            raise ValueError(f"the format of this model's tool calls is not known; {cure}")
        has_beams = settings["num_beams"] > 1
        if has_beams and (choice.is_required or any(tool.is_strict for tool in choice.tools)):
            raise ValueError("num_beams does not work with strict tools or a required call; leave one of them out")
        budget = settings.get("max_reasoning_tokens")
        if budget is not None:
            budget = REASONING_BUDGET.check("max_reasoning_tokens", budget)
            if not chat:
                raise ValueError("max_reasoning_tokens needs messages as the prompt, since plain text is not parsed")
        if settings.get("reasoning_effort") == "none" and not has_beams:  # Not every template can switch it off.
            budget = 0
        rules = compile_rules(self._vocabulary, format, choice, Answer.of(settings), budget, can_mask=not has_beams)
        if rules.at_start and format.before_answer and template_arguments(settings).get("continue_final_message"):
            raise ValueError("this model cannot continue a message under a schema or a required call; leave one out")
        return ReplySettings(settings["stop"], format, choice, rules)

    def _written(self, messages: Any, tokens: list[int], format: ReplyFormat) -> str:
        """The start of the reply, as far as the prompt holds it."""
        field = template_arguments(self._settings).get("continue_final_message")
        if not (field or format.reasoning or format.start_anchor):
            return ""
        tail = self._vocabulary.tokenizer.decode(tokens if field else tokens[-TAIL_TOKENS:], skip_special_tokens=False)
        if format.start_anchor:
            anchors = list(pattern(format.start_anchor).whole.finditer(tail))
            return tail[anchors[-1].end() :] if anchors else ""
        opening, closing = (format.reasoning.open_text, format.reasoning.close_text) if format.reasoning else ("", "")
        if field:
            text = text_of(checked_messages(messages)[-1][field if isinstance(field, str) else "content"])
            return f"{opening}{text}" if field in REASONING_FIELDS else text
        if tail.rstrip().endswith(str(closing)):
            return f"{opening}{closing}"
        return str(opening) if tail.rstrip().endswith(str(opening)) else ""
