"""Decides, as a reply goes from part to part, which tokens may come next.

Reasoning and plain text are free, so the engine may sample many of their tokens at a time. It only has to stop at one
that could start a marker.
"""

import dataclasses
from collections import deque
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jaxllm.text.arguments import dumps
from jaxllm.text.call_grammar import SPACE, Lark, bare_calls_rule, calls_rule, regex, text
from jaxllm.text.grammar import Answer, Grammar, GrammarError, TokenMask, Vocabulary, token_mask
from jaxllm.text.patterns import pattern
from jaxllm.text.reply_formats import CallSyntax, ReplyFormat
from jaxllm.text.reply_parser import Listener
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tools import Tool, ToolCall, ToolChoice

_marker_tokens: WeakKeyDictionary[Tokenizer, dict[tuple[ReplyFormat, int], TokenMask]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Rules:
    """What the replies of one call must keep to. Each grammar is compiled once for all of them."""

    at_start: Grammar | None = None  # For a reply that is constrained throughout. It lets reasoning open.
    after_reasoning: Grammar | None = None  # For the same reply, once reasoning has closed.
    calls: Grammar | None = None  # For a free reply, once a call has opened.
    whole_calls: Grammar | None = None  # For calls that can only be checked afterwards, as their name and JSON.
    guides_calls: bool = False
    answer: Answer | None = None
    max_reasoning_tokens: int | None = None
    closing_tokens: tuple[int, ...] = ()  # They end the reasoning.


def compile_rules(
    vocabulary: Vocabulary,
    format: ReplyFormat,
    choice: ToolChoice,
    answer: Answer | None,
    max_reasoning_tokens: int | None,
    can_mask: bool,
) -> Rules:
    """Without `can_mask`, calls to tools that are not strict are left free."""
    is_strict = any(tool.is_strict for tool in choice.tools)
    is_forced = answer is not None or choice.is_required
    can_mask = can_mask and bool(vocabulary.eos_ids)
    has_syntax = all(isinstance(syntax, CallSyntax) for syntax in format.calls)
    if choice.tools and is_forced and not has_syntax:
        raise ValueError('this model\'s calls cannot be forced, or follow a schema; use tool_choice="auto" alone')
    guides_calls = bool(choice.tools) and has_syntax and (can_mask or is_strict or is_forced)
    compiler = _Compiler(vocabulary, format, choice)
    rules = Rules(guides_calls=guides_calls, answer=answer)
    if is_forced:
        after = compiler.forced(answer, format.after_reasoning, may_reason=False) if format.reasoning else None
        rules = dataclasses.replace(rules, at_start=compiler.forced(answer, "", may_reason=True), after_reasoning=after)
    elif guides_calls:
        rules = dataclasses.replace(rules, calls=compiler.calls())
    elif is_strict:
        plain = ReplyFormat(calls=(CallSyntax("", after_name=" "),))
        rules = dataclasses.replace(rules, whole_calls=_Compiler(vocabulary, plain, choice).calls())

    if max_reasoning_tokens is not None and format.reasoning:
        if format.reasoning.close_text is None:
            raise ValueError(
                "this model's response_template does not spell what ends its reasoning; set no limit on it"
            )
        closing = tuple(vocabulary.tokenizer.encode(format.reasoning.close_text, add_special_tokens=False))
        rules = dataclasses.replace(rules, max_reasoning_tokens=max_reasoning_tokens, closing_tokens=closing)
    return rules


class _Compiler:
    def __init__(self, vocabulary: Vocabulary, format: ReplyFormat, choice: ToolChoice) -> None:
        self._vocabulary, self._format, self._choice = vocabulary, format, choice

    def calls(self) -> Grammar:
        return self.forced(None, "", may_reason=False)

    def forced(self, answer: Answer | None, lead: str, may_reason: bool) -> Grammar:
        try:
            return self._compile(self._choice.tools, answer, lead, may_reason)
        except GrammarError:
            if not self._choice.tools:
                raise
        self._choice = dataclasses.replace(self._choice, tools=tuple(map(self._enforceable, self._choice.tools)))
        return self._compile(self._choice.tools, answer, lead, may_reason)

    def _enforceable(self, tool: Tool) -> Tool:
        """A tool that is not strict takes any arguments if its schema is beyond llguidance."""
        try:
            self._compile((tool,), None, "", may_reason=False)
        except GrammarError as error:
            if tool.is_strict:
                raise GrammarError(f"in tools, {tool.name!r:.80} is strict, and {error}") from error
            return dataclasses.replace(tool, parameters={"type": "object"})
        return tool

    def _compile(self, tools: tuple[Tool, ...], answer: Answer | None, lead: str, may_reason: bool) -> Grammar:
        lark, format, options = Lark(), self._format, []
        if tools:
            syntaxes: Any = format.calls
            try:
                if answer and not all(syntax.open for syntax in syntaxes):
                    options.append(bare_calls_rule(lark, tools))
                    syntaxes = [syntax for syntax in syntaxes if syntax.open]
                options.append(calls_rule(lark, syntaxes, tools, format.one_call, lead and text(lead)))
            except RecursionError:
                raise GrammarError("the JSON schema nests too deeply") from None
        if answer and not self._choice.is_required:
            if format.before_answer is None:
                raise ValueError("this model's response_template does not spell what starts an answer to constrain")
            before = lead + format.before_answer
            spaces = lark.terminal(regex(r"[ \n]{1,2}")) + "?" if answer.is_json and format.reasoning else ""
            options.append(f"{lark.terminal(before and text(before))} {spaces} @answer")
        else:
            answer = None
        if may_reason and format.reasoning and format.reasoning.open_text:
            rest_of_token = regex(r"\n{0,2}")
            options.append(lark.terminal(regex(SPACE), text(format.reasoning.open_text), rest_of_token))
        source = "\n".join([f"start: {' | '.join(options)}", *lark.lines])
        return Grammar(self._vocabulary, source, answer, self._vocabulary.tokenizer.marker_ids(format))


def marker_tokens(vocabulary: Vocabulary, format: ReplyFormat) -> TokenMask:
    """The tokens that hold a marker, or end with what may be the start of one."""
    tokenizer = vocabulary.tokenizer
    known = _marker_tokens.setdefault(tokenizer, {})
    if (format, vocabulary.size) not in known:
        sources = [syntax.open for syntax in format.calls if not syntax.at_start]
        sources += [format.reasoning.open, format.reasoning.close] if format.reasoning else []
        sources += [format.skipped] if format.skipped else []
        markers = pattern("|".join(f"(?:{source})" for source in sources))

        def starts_marker(token: int) -> bool:
            piece = " " + tokenizer.piece(token).decode(errors="ignore")  # A token is seldom the start of the reply.
            found = markers.find(piece, 1)
            return found is not None and found.start < len(piece)

        ids = list(filter(starts_marker, range(min(tokenizer.size, vocabulary.size))))
        known[format, vocabulary.size] = token_mask(ids, vocabulary.size)
    return known[format, vocabulary.size]


class Guide(Listener):
    """One reply's place in its `Rules`."""

    def __init__(self, rules: Rules) -> None:
        self.streams_calls = rules.guides_calls
        self.owns_answer = rules.answer is not None
        self.keeps_spaces = rules.answer is not None and not rules.answer.is_json
        self.rules = rules
        self.grammar = rules.at_start and rules.at_start.fresh()
        self.forced_tokens: deque[int] = deque()

    def reasoning_opened(self) -> None:
        self.grammar = None

    def reasoning_closed(self, rest: str) -> bool:
        self.forced_tokens.clear()
        if self.rules.after_reasoning is None:
            return True
        self.grammar = self.rules.after_reasoning.fresh()
        return self.grammar.try_text(rest)

    def call_opened(self, text: str) -> bool:
        if self.grammar or self.rules.calls is None:
            return True
        grammar = self.rules.calls.fresh()
        self.grammar = grammar if grammar.try_text(text) else None
        return self.grammar is not None

    def allows(self, call: ToolCall) -> bool:
        grammar = self.rules.whole_calls
        return grammar is None or grammar.fresh().try_text(f"{call.name} {dumps(call.arguments)}")

    @property
    def has_mask(self) -> bool:
        return bool(self.grammar or self.forced_tokens)

    def fill(self, mask_row: TokenMask) -> None:
        if self.forced_tokens:
            mask_row[:] = 0
            mask_row[self.forced_tokens[0] // 32] = np.uint32(1 << self.forced_tokens[0] % 32)
        elif self.grammar:
            self.grammar.fill(mask_row)

    def advance(self, token: int) -> None:
        if self.forced_tokens:
            self.forced_tokens.popleft()
        elif self.grammar:
            self.grammar.advance(token)
