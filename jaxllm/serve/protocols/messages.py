"""Anthropic's `/v1/messages`."""

import json
from functools import cached_property
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from jaxllm.engine.model import Model
from jaxllm.engine.request import Request
from jaxllm.serve.errors import ApiError
from jaxllm.serve.protocols.base import Json, Part, new_id
from jaxllm.serve.protocols.blocks import Block, BlocksReply
from jaxllm.serve.protocols.conversation import Conversation, texts_of
from jaxllm.serve.protocols.fields import Count, Effort, SamplingBody, TemplateFields
from jaxllm.serve.protocols.tools import Function, Mode, function_tool, named_choice, tool_settings
from jaxllm.serve.query import Query

SIGNATURE = "unsigned"  # Some clients send a thinking block back only if it has one.


class TextBlock(Part):
    type: Literal["text"]
    text: str


Texts = str | list[Annotated[TextBlock, Field(discriminator="type")]]  # So that an image is refused by its name.


class ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Part):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Part):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Texts | None = None
    is_error: bool | None = None

    def texts(self) -> list[str]:
        texts = texts_of(self.content or [])
        return ["Error:", *texts] if self.is_error else texts  # Templates have no such flag.


ContentBlock = Annotated[TextBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Message(Part):
    role: Literal["system", "user", "assistant"]
    content: str | list[ContentBlock]

    def add_to(self, conversation: Conversation) -> None:
        blocks = [TextBlock(type="text", text=self.content)] if isinstance(self.content, str) else self.content
        for block in blocks:
            match block:
                case TextBlock():
                    conversation.add_text(self.role, [block.text])
                case ThinkingBlock():
                    conversation.add_reasoning(block.thinking)
                case ToolUseBlock():
                    conversation.add_call(block.id, block.name, block.input)
                case ToolResultBlock():
                    conversation.add_result(block.tool_use_id, block.texts())


class Tool(Function):
    type: Literal["custom"] | None = None
    parameters: Json | None = Field(None, alias="input_schema")


class ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None

    def setting(self) -> Mode | Json:
        if self.type == "tool":
            return named_choice(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Part):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class OutputFormat(Part):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Part):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(SamplingBody, TemplateFields):
    # context_management allows old blocks to be dropped. Here none are, and a prompt that is too long is refused.
    IGNORED: ClassVar = SamplingBody.IGNORED | {"cache_control", "context_management", "inference_geo", "speed"}

    messages: list[Message] = Field(min_length=1)
    system: Texts = ""
    max_tokens: Count | None = None
    stop_sequences: list[str] | None = None
    tools: list[Tool] = Field([])
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    @cached_property
    def query(self) -> Query:
        conversation = Conversation()
        if self.system:
            conversation.add_text("system", texts_of(self.system))
        for message in self.messages:
            message.add_to(conversation)
        tools = [function_tool(tool) for tool in self.tools]
        settings = {
            "max_new_tokens": self.max_tokens,
            "stop": self.stop_sequences or None,
            "continue_final_message": self.messages[-1].role == "assistant" or None,
            **tool_settings(tools, self.tool_choice.setting(), not self.tool_choice.disable_parallel_tool_use),
            **self.template_settings(self._effort()),
        }
        if self.thinking and self.thinking.budget_tokens is not None:
            settings["max_reasoning_tokens"] = self.thinking.budget_tokens
        schema = self.output_config.format.definition if self.output_config.format else None
        return self.make_query([conversation.messages], settings, schema)

    def reply(self, model: Model, requests: list[Request]) -> "MessagesReply":
        return MessagesReply(model, requests, self.max_tokens)

    def _effort(self) -> Effort | None:
        if self.thinking is None:
            return self.output_config.effort
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or "high"  # Anthropic's default. It also switches reasoning on.


class MessagesReply(BlocksReply):
    def __init__(self, model: Model, requests: list[Request], max_tokens: int | None) -> None:
        super().__init__(model, requests)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model_name}
        self._max_tokens = max_tokens

    def first_events(self) -> list[Json]:
        message = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._counts()}
        return [{"type": "message_start", "message": message}]

    def opening_events(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block)}]

    def delta_event(self, block: Block, text: str) -> Json:
        if block.kind == "call":
            return _delta(block, type="input_json_delta", partial_json=text)
        if block.kind == "reasoning":
            return _delta(block, type="thinking_delta", thinking=text)
        return _delta(block, type="text_delta", text=text)

    def closing_events(self, block: Block) -> list[Json]:
        events = [_delta(block, type="signature_delta", signature=SIGNATURE)] if block.kind == "reasoning" else []
        return [*events, {"type": "content_block_stop", "index": block.index}]

    def last_events(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._counts()}, {"type": "message_stop"}]

    def error_events(self, error: ApiError) -> list[Json]:
        return [error.anthropic_body]

    def summary(self) -> Json:
        content = [_content(block) for block in self.blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._counts()}

    def _ending(self) -> Json:
        generation = self.request.generation
        if generation.finish_reason == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if generation.finish_reason == "length":
            filled_context = len(generation.tokens) < (self._max_tokens or 0)
            reason = "model_context_window_exceeded" if filled_context else "max_tokens"
        else:
            reason = "end_turn" if generation.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": generation.stop_string}

    def _counts(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt - usage.cached,  # Here the three kinds of input add up to the prompt.
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.generated,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


def _content(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": json.loads(block.text or "{}")}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.text else ""}
    return {"type": "text", "text": block.text}


def _delta(block: Block, **delta: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
