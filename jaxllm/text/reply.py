"""One reply, from its tokens to its reasoning, answer and calls. It also says what the next tokens are held to."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from jaxllm.text.grammar import TokenMask, Vocabulary
from jaxllm.text.guide import Guide, Rules, marker_tokens
from jaxllm.text.reply_formats import ReplyFormat
from jaxllm.text.reply_parser import Parsed, ReplyParser
from jaxllm.text.stops import Stops, StopStream
from jaxllm.text.stream import TextStream
from jaxllm.text.tools import ToolChoice


@dataclass(frozen=True)
class ReplySettings:
    """What the replies of one call share. The defaults are a raw completion's, which is not parsed."""

    stops: Stops = field(default_factory=lambda: Stops(()))
    format: ReplyFormat = field(default_factory=ReplyFormat)
    choice: ToolChoice = field(default_factory=ToolChoice)
    rules: Rules = field(default_factory=Rules)


class Reply:
    def __init__(
        self, vocabulary: Vocabulary, settings: ReplySettings, context: Sequence[int] = (), written: str = ""
    ) -> None:
        """`context` is the prompt, if the reply continues its text. `written` is the reply's part in the prompt."""
        tokenizer, rules = vocabulary.tokenizer, settings.rules
        self.reasoning_tokens = 0
        self._tokenizer, self._rules = tokenizer, rules
        self._shown_ids = {*tokenizer.marker_ids(settings.format), *tokenizer.special_ids_of(settings.stops.strings)}
        self._has_bare_calls = any(syntax.at_start for syntax in settings.format.calls)
        self._text = TextStream(tokenizer, context, self._shown_ids)
        self._stops = StopStream(settings.stops)
        self._guide = Guide(rules)
        self._parser = ReplyParser(settings.format, settings.choice, self._guide, written)
        is_closed = self._parser.has_reasoned or not self._parser.at_start
        self.may_reason = self._parser.in_reasoning or (settings.format.reasoning is not None and not is_closed)
        if self._parser.in_reasoning:
            self._guide.reasoning_opened()
        elif not self.may_reason:
            self._guide.reasoning_closed("")
        self._reasoning_budget = rules.max_reasoning_tokens if self.may_reason else None
        may_need_mask = rules.calls or (self.may_reason and (rules.after_reasoning or rules.closing_tokens))
        self._marker_tokens = marker_tokens(vocabulary, settings.format) if may_need_mask else None
        self._end_reasoning_if_spent()

    @property
    def stop_string(self) -> str | None:
        return self._stops.found

    @property
    def has_ended(self) -> bool:
        return self._parser.is_done or self._stops.found is not None

    def push(self, token: int) -> Parsed:
        """What is now safe to show."""
        is_thought = self._parser.in_reasoning and not self._guide.forced_tokens
        self._guide.advance(token)
        parsed = self._parser.push(self._text.push(token))
        self.reasoning_tokens += is_thought and self._parser.in_reasoning
        self._end_reasoning_if_spent()
        parsed.text = self._stops.push(parsed.text)
        return parsed

    def finish(self, end_token: int | None = None) -> Parsed:
        """Whatever was held back."""
        end_text = self._tokenizer.decode([end_token], False) if end_token in self._shown_ids else ""
        parsed = Parsed() if self._stops.found else self._parser.finish(self._text.flush(), end_text)
        parsed.text = self._stops.push(parsed.text) + self._stops.flush()
        return parsed

    @property
    def has_mask(self) -> bool:
        return self._guide.has_mask

    def fill(self, mask_row: TokenMask) -> None:
        """Clears the tokens that may not come next."""
        self._guide.fill(mask_row)

    @property
    def must_go_on(self) -> bool:
        """Whether an end token would come before the answer or the call that was asked for."""
        return self._parser.in_reasoning and self._rules.after_reasoning is not None

    @property
    def pause_tokens(self) -> TokenMask | None:
        """Those after which a mask may be needed."""
        return None if self.has_mask else self._marker_tokens

    @property
    def free_tokens(self) -> float:
        """How many tokens can be sampled before this has to see them, if none is among the `pause_tokens`."""
        if self.has_mask:
            return 1
        if self.pause_tokens is None:
            return math.inf
        if self._parser.is_undecided or (
            self._parser.at_start and self._has_bare_calls and not self._parser.in_reasoning
        ):
            return 1
        limit = self._reasoning_budget
        return limit - self.reasoning_tokens if limit is not None and self._parser.in_reasoning else math.inf

    def _end_reasoning_if_spent(self) -> None:
        limit = self._reasoning_budget
        if limit is not None and self._parser.in_reasoning and self.reasoning_tokens >= limit:
            self._guide.forced_tokens = self._guide.forced_tokens or deque(self._rules.closing_tokens)
