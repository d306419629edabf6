"""The bodies of OpenAI's requests, and the engine's requests that they stand for."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from jaxllm.engine.defaults import RANDOM, how_to_drop
from jaxllm.engine.model import Model
from jaxllm.engine.prompts import split_prompts, tokenizer_of
from jaxllm.engine.request import MAX_TOP_LOGPROBS, Request
from jaxllm.engine.settings import prepare
from jaxllm.sampling.bans import BAN_SETTINGS
from jaxllm.sampling.settings import BIAS_BUCKET
from jaxllm.serve.errors import ApiError
from jaxllm.serve.tools import forced_call
from jaxllm.text.grammar import Grammar

Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
TokenId = Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")]

SAME_NAME = {"temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"}  # As settings.
SAME_NAME |= set(BAN_SETTINGS)
# These say how a request is billed, stored or sped up, and never what its answer is.
IGNORED = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
IGNORED |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
# Not supported, but these values ask for nothing.
NEUTRAL = {"best_of": 1, "suffix": "", "modalities": ["text"], "verbosity": "medium", "reasoning_effort": "none"}
NEUTRAL |= {"functions": [], "function_call": "none"}


class Part(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class StreamOptions(Part):
    include_usage: bool | None = None


class JsonSchema(Part):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def setting(self) -> dict[str, Any] | None:
        if self.type != "json_schema" and not (self.json_schema or self.model_extra):
            return {"type": "object"} if self.type == "json_object" else None
        if self.type != "json_schema" or not self.json_schema or self.json_schema.definition is None:
            form = '{"type": "json_schema", "json_schema": {"name": ..., "schema": {...}}}'
            raise ApiError(400, f"response_format is malformed; give a schema as {form}", "response_format")
        return self.json_schema.definition


class Message(Part):
    role: Literal["developer", "system", "user", "assistant", "tool"]


class Body(Part):
    """What both endpoints take. Null is the same as absent."""

    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=128)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    stop: str | list[str] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    # More biases would change a shape, and everyone would wait for the compiler.
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = Field(None, max_length=BIAS_BUCKET)
    response_format: ResponseFormat | None = None
    top_k: int | None = None  # From here on they are not OpenAI's, but other servers take them.
    min_p: float | None = None
    repetition_penalty: float | None = None
    bad_words_ids: list[list[int]] | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    no_repeat_ngram_size: int | None = None

    @classmethod
    def parse(cls, text: bytearray) -> Self:
        try:
            body = cls.model_validate_json(text)
        except ValidationError as error:
            # Of the complaints of a union's members, the deepest comes from the one that was meant.
            problem = max(error.errors(include_input=False), key=lambda problem: len(problem["loc"]))
            path = [str(step) for step in problem["loc"] if step not in ("str", "int") and "[" not in str(step)]
            message = f"{'.'.join(path) or 'the body'}: {problem['msg']}"
            raise ApiError(400, message, path[0] if path else None) from None
        for name, value in (body.model_extra or {}).items():
            if name not in IGNORED and value not in (None, NEUTRAL.get(name)):
                raise ApiError(400, f"{name} is not supported; leave it out", name, "unsupported_parameter")
        return body

    @property
    def copies(self) -> int:
        return self.n or 1

    @property
    def prompts(self) -> list[Any]:
        raise NotImplementedError

    @property
    def scores_prompt(self) -> bool:
        return False

    def requests(self, model: Model) -> list[Request]:
        """One for each choice. It tokenises, runs the template and builds grammars, so keep it off the event loop."""
        try:
            return self._requests(model)
        except ValueError as error:
            code = "context_length_exceeded" if "the context holds" in str(error) else None
            raise ApiError(400, str(error), code=code) from None

    def _requests(self, model: Model) -> list[Request]:
        # Unlike num_return_sequences, repeated prompts may be greedy. Their seeds are the same either way.
        prompts = [prompt for prompt in self.prompts for _ in range(self.copies)]
        job = prepare(model, prompts, self.scores_prompt, **self._settings(model))
        if any(request.search for request in job.requests):
            raise ValueError(f"the checkpoint sets num_beams, and the server runs no beams; {how_to_drop('num_beams')}")
        return job.requests

    def _settings(self, model: Model) -> dict[str, Any]:
        one_token_words = sum(len(word) == 1 for word in self.bad_words_ids or ())
        if len(self.logit_bias or ()) + len(self.suppress_tokens or ()) + one_token_words > BIAS_BUCKET:
            fields = "logit_bias, suppress_tokens and the one-token words of bad_words_ids"
            raise ApiError(400, f"{fields} may hold at most {BIAS_BUCKET} ids together; give fewer")
        settings = self.model_dump(include=SAME_NAME) | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "top_p": self.top_p if self.top_p != 0 else 1e-9,
            "seed": self.seed and self.seed % 2**64,
            "stop": self.stop or None,
            "logit_bias": {int(token): bias for token, bias in (self.logit_bias or {}).items()},
            "schema": self.response_format and self.response_format.setting(),
        }
        if self.copies > 1 and all(settings[name] is None and name not in model.defaults for name in RANDOM):
            settings["temperature"] = 1.0  # Whoever asks for several choices wants them to differ.
        return settings


class CompletionBody(Body):
    prompt: str | list[str] | list[int] | list[list[int]]
    logprobs: Top | None = None
    echo: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        return split_prompts(self.prompt)[0] or [self.prompt]  # An empty list is refused as an empty prompt.

    @property
    def scores_prompt(self) -> bool:
        return bool(self.echo) and self.logprobs is not None

    def _settings(self, model: Model) -> dict[str, Any]:
        if self.scores_prompt and self.logprobs not in (0, 1):
            raise ApiError(400, "with echo, logprobs can only be 0 or 1; ask for fewer", "logprobs")
        if self.scores_prompt and model.config.prefix_lm:
            raise ApiError(400, "the tokens of this model's prompt see each other, and so have no logprobs", "echo")
        return super()._settings(model) | {
            "max_new_tokens": 16 if self.max_tokens is None else self.max_tokens,
            "logprobs": self.logprobs is not None,
            "top_logprobs": self.logprobs,
        }


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Top | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def prompts(self) -> list[Any]:
        # Templates know the developer by the older name.
        roles = ["system" if message.role == "developer" else message.role for message in self.messages]
        return [[{"role": role, **(m.model_extra or {})} for role, m in zip(roles, self.messages, strict=True)]]

    def _requests(self, model: Model) -> list[Request]:
        schema = forced_call(self.tools or [], self.tool_choice)
        if schema and self.stop:
            raise ApiError(400, "stop could cut the call that tool_choice asks for; leave one of them out", "stop")
        requests = super()._requests(model)
        if schema:
            grammar = Grammar(tokenizer_of(model), schema, model.config.vocab, sorted(requests[0].eos_ids))
            for request in requests:
                request.grammar = grammar.fresh()
        return requests

    def _settings(self, model: Model) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs; set that to true", "top_logprobs")
        budget = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if budget is None and model.defaults.keys().isdisjoint({"max_new_tokens", "max_length"}):
            budget = model.max_context
        settings = super()._settings(model)
        if self.tool_choice not in (None, "none", "auto"):  # The checkpoint's stop strings could cut the call.
            settings["stop"] = []
        arguments = self.model_dump(include={"continue_final_message", "add_generation_prompt"}, exclude_none=True)
        return settings | {
            "max_new_tokens": budget,
            "logprobs": self.logprobs,
            "top_logprobs": self.top_logprobs,
            "tools": None if self.tool_choice == "none" else self.tools,
            "chat_template_kwargs": (self.chat_template_kwargs or {}) | arguments,
        }
