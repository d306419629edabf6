"""OpenAI's `/v1/responses`. Nothing is stored, so each request carries the whole conversation."""

import itertools
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from jaxllm.engine.model import Model
from jaxllm.engine.request import Request
from jaxllm.serve.errors import ApiError
from jaxllm.serve.protocols.base import Json, Part, new_id
from jaxllm.serve.protocols.blocks import Block, BlocksReply
from jaxllm.serve.protocols.constraints import ANY_OBJECT
from jaxllm.serve.protocols.conversation import Conversation, texts_of
from jaxllm.serve.protocols.fields import Count, Effort, SamplingBody, TemplateFields, Verbosity
from jaxllm.serve.protocols.tools import Function, Mode, function_tool, named_choice, tool_settings
from jaxllm.serve.query import Query

STATELESS = "this server stores no responses, so send the whole conversation in input, and set store to false"


class Text(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class Refusal(Part):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = str | list[Annotated[Text | Refusal, Field(discriminator="type")]]


class MessageItem(Part):
    type: Literal["message"]
    role: Literal["developer", "system", "user", "assistant"]
    content: Content


class ReasoningItem(Part):
    type: Literal["reasoning"]
    content: list[Text] | None = None
    summary: list[Text] | None = None


class CallItem(Part):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Part):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReferenceItem(Part):
    type: Literal["item_reference"]


def _with_type(item: Any) -> Any:
    if isinstance(item, dict) and item.get("type") is None:
        return item | {"type": "item_reference" if item.keys() - {"type"} == {"id"} else "message"}
    return item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem | ReferenceItem,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]


class FunctionTool(Function):
    type: Literal["function"]


Tool = Annotated[FunctionTool, Field(discriminator="type")]  # So that any other kind is refused by its name.


class AllowedTools(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Tool]


class TextFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    definition: Json | None = Field(None, alias="schema")

    def setting(self) -> Json | None:
        if (self.type == "json_schema") != (self.definition is not None):
            form = '{"type": "json_schema", "name": ..., "schema": {...}}'
            raise ApiError(400, f"text.format is malformed; give a schema as {form}", "text")
        return ANY_OBJECT if self.type == "json_object" else self.definition


class TextOptions(Part):
    format: TextFormat | None = None
    verbosity: Verbosity | None = None


class ReasoningOptions(Part):
    effort: Effort | None = None


class ResponsesBody(SamplingBody, TemplateFields):
    # The server has no tools of its own for max_tool_calls to count, and it refuses a prompt that would be truncated.
    IGNORED: ClassVar = SamplingBody.IGNORED | {"client_metadata", "max_tool_calls", "stream_options", "truncation"}
    NEUTRAL: ClassVar = SamplingBody.NEUTRAL | {"background": False, "top_logprobs": 0, "context_management": []}
    CURES: ClassVar = dict.fromkeys(("previous_response_id", "conversation", "prompt"), STATELESS)

    input: str | list[Item]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Tool] = Field([])
    tool_choice: Mode | Annotated[FunctionTool | AllowedTools, Field(discriminator="type")] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[str] = Field([])
    metadata: dict[str, str] = Field({})

    @cached_property
    def query(self) -> Query:
        if "message.output_text.logprobs" in self.include:
            raise ApiError(400, "logprobs are not supported here; ask /v1/chat/completions for them", "include")
        settings = {
            "max_new_tokens": self.max_output_tokens,
            **tool_settings(list(map(function_tool, self.tools)), self._tool_choice(), self.parallel_tool_calls),
            **self.template_settings(self.reasoning.effort, self.text.verbosity),
        }
        schema = self.text.format.setting() if self.text.format else None
        return self.make_query([self._messages()], settings, schema)

    def reply(self, model: Model, requests: list[Request]) -> "ResponsesReply":
        return ResponsesReply(model, requests, self)

    def _messages(self) -> list[Json]:
        conversation = Conversation()
        if self.instructions:
            conversation.add_text("system", [self.instructions])
        items = (
            [MessageItem(type="message", role="user", content=self.input)]
            if isinstance(self.input, str)
            else self.input
        )
        for item in items:
            match item:
                case MessageItem():
                    conversation.add_text("system" if item.role == "developer" else item.role, texts_of(item.content))
                case ReasoningItem():
                    conversation.add_reasoning("\n".join(texts_of(item.content or item.summary or [])))
                case CallItem():
                    conversation.add_call(item.call_id, item.name, item.arguments)
                case ResultItem():
                    conversation.add_result(item.call_id, texts_of(item.output))
                case ReferenceItem():
                    raise ApiError(400, f"an item_reference is not supported; {STATELESS}", "input")
        return conversation.messages

    def _tool_choice(self) -> Mode | Json:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            allowed = {"mode": choice.mode, "tools": [named_choice(tool.name) for tool in choice.tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        return named_choice(choice.name) if isinstance(choice, FunctionTool) else choice


ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "tool_choice"}
ECHOED |= {"tools", "top_p", "reasoning", "text"}
ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesReply(BlocksReply):
    def __init__(self, model: Model, requests: list[Request], body: ResponsesBody) -> None:
        super().__init__(model, requests)
        self._id = new_id("")
        self._echo = body.model_dump(mode="json", include=ECHOED, by_alias=True)
        self._sequence_numbers = itertools.count()

    def first_events(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(f"response.{name}", response=response) for name in ("created", "in_progress")]

    def opening_events(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            return [self._event("response.output_item.added", output_index=block.index, item=item)]
        return [
            self._event("response.output_item.added", output_index=block.index, item=item | {"content": []}),
            self._block_event("response.content_part.added", block, part=_part(block)),
        ]

    def delta_event(self, block: Block, text: str) -> Json:
        return self._growth_event("delta", block, delta=text)

    def closing_events(self, block: Block) -> list[Json]:
        if block.kind == "call":
            events = [self._growth_event("done", block, name=block.name, arguments=block.text)]
        else:
            events = [
                self._growth_event("done", block, text=block.text),
                self._block_event("response.content_part.done", block, part=_part(block)),
            ]
        return [*events, self._event("response.output_item.done", output_index=block.index, item=self._item(block))]

    def last_events(self) -> list[Json]:
        response = self.summary()
        return [self._event(f"response.{response['status']}", response=response)]

    def error_events(self, error: ApiError) -> list[Json]:
        failure = {"code": "server_error" if error.status == 500 else "invalid_prompt", "message": error.message}
        return [
            self._event("error", **failure, param=error.param, **error.openai_body),
            self._event("response.failed", response=self._response("failed") | {"error": failure}),
        ]

    def summary(self) -> Json:
        usage = self.usage
        is_cut = self.request.generation.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.generated,
            },
        }

    def _response(self, status: str) -> Json:
        return self._echo | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "store": False,
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def _item(self, block: Block, status: str = "completed") -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else status}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._id}{block.index}"

    def _growth_event(self, stage: str, block: Block, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._block_event(f"response.{EVENT_NAMES[block.kind]}.{stage}", block, **fields)

    def _block_event(self, kind: str, block: Block, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
