"""The fields that every protocol takes: those of sampling, and those that vLLM's and llama.cpp's clients add."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jaxllm.sampling.bans import BAN_SETTINGS
from jaxllm.sampling.settings import BIAS_BUCKET, EOS_BUCKET
from jaxllm.serve.errors import ApiError
from jaxllm.serve.protocols.base import GenerationBody, Json, Part
from jaxllm.serve.protocols.constraints import StructuredOutputs
from jaxllm.serve.query import Query

Count = Annotated[int, Field(ge=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenId = Annotated[str, Field(pattern=r"^-?[0-9]{1,10}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

SAME_NAME = {"temperature", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", *BAN_SETTINGS}
SMALLEST_TOP_P = 1e-9

VLLM_NEUTRAL = {
    "best_of": 1,
    "include_reasoning": True,
    "include_stop_str_in_output": False,
    "length_penalty": 1,
    "priority": 0,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "use_beam_search": False,
}
LLAMA_CPP_NEUTRAL = {
    "dry_multiplier": 0,
    "dynatemp_range": 0,
    "mirostat": 0,
    "n_keep": 0,
    "n_probs": 0,
    "reasoning_format": "auto",
    "repeat_last_n": -1,
    "tfs_z": 1,
    "top_n_sigma": -1,
    "typical_p": 1,
    "xtc_probability": 0,
}
# Each of these only tunes a sampler that the table above holds switched off.
LLAMA_CPP_INERT = {"dry_allowed_length", "dry_base", "dry_penalty_last_n", "dry_sequence_breakers"}
LLAMA_CPP_INERT |= {"dynatemp_exponent", "mirostat_eta", "mirostat_tau", "xtc_threshold"}
# These say how a request is billed, stored, traced or sped up.
BOOKKEEPING = {"model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "request_id"}
BOOKKEEPING |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "id_slot"}
BOOKKEEPING |= {"timings_per_token", "return_progress"}


class SamplingBody(GenerationBody):
    ALIASES: ClassVar = {
        "repeat_penalty": "repetition_penalty",
        "min_new_tokens": "min_tokens",
        "guided_json": "json_schema",
        "guided_regex": "regex",
        "guided_grammar": "grammar",
        "thinking_token_budget": "max_reasoning_tokens",
        "thinking_budget_tokens": "max_reasoning_tokens",
    }
    IGNORED: ClassVar = BOOKKEEPING | LLAMA_CPP_INERT
    NEUTRAL: ClassVar = VLLM_NEUTRAL | LLAMA_CPP_NEUTRAL

    stream: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=BIAS_BUCKET)
    bad_words_ids: list[list[int]] | None = None
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    no_repeat_ngram_size: int | None = None
    min_tokens: Count | None = None
    ignore_eos: bool = False
    stop_token_ids: list[int] = Field([], max_length=EOS_BUCKET)
    cache_salt: str | None = None

    json_schema: Json | str | None = None
    regex: str | None = None
    grammar: str | None = None
    guided_choice: list[str] | None = Field(None, min_length=1)
    structured_outputs: StructuredOutputs | None = None

    def make_query(
        self, prompts: list[Any], settings: Json, schema: Json | None, choices: int = 1, scores_prompt: bool = False
    ) -> Query:
        """`settings` and `schema` come from the protocol's own fields."""
        return Query(
            prompts=prompts,
            settings=self._sampling_settings() | self._constraint(schema) | settings,
            choices=choices,
            stream=self.stream,
            scores_prompt=scores_prompt,
            ignore_eos=self.ignore_eos,
            stop_token_ids=self.stop_token_ids,
            cache_salt=self.cache_salt,
        )

    def _sampling_settings(self) -> Json:
        # More biases would change a shape, and everyone would wait for the compiler.
        one_token_words = sum(len(word) == 1 for word in self.bad_words_ids or ())
        if len(self.logit_bias) + len(self.suppress_tokens or ()) + one_token_words > BIAS_BUCKET:
            fields = "logit_bias, suppress_tokens and the one-token words of bad_words_ids"
            raise ApiError(400, f"{fields} may hold at most {BIAS_BUCKET} ids together; give fewer")
        return self.model_dump(include=SAME_NAME) | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "top_p": SMALLEST_TOP_P if self.top_p == 0 else self.top_p,
            "seed": None if self.seed is None else self.seed % 2**64,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "min_new_tokens": self.min_tokens,
        }

    def _constraint(self, schema: Json | None) -> Json:
        flat = StructuredOutputs(
            json=self.json_schema, regex=self.regex, grammar=self.grammar, choice=self.guided_choice
        )
        given = flat.settings()
        if self.structured_outputs:
            given += self.structured_outputs.settings()
        if schema is not None:
            given.append({"schema": schema})
        if len(given) > 1:
            raise ApiError(400, "a reply can follow only one schema, regex, grammar or list of choices; keep one")
        return given[0] if given else {}


class TemplateFields(Part):
    """For the bodies that hold a conversation."""

    chat_template_kwargs: Json = Field({})
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    max_reasoning_tokens: Count | None = None

    def template_settings(self, effort: Effort | None, verbosity: Verbosity | None = None) -> Json:
        arguments = self.model_dump(include={"continue_final_message", "add_generation_prompt"}, exclude_none=True)
        if verbosity:  # The Agents SDK sends one by default.
            arguments["verbosity"] = verbosity
        return {
            "chat_template_kwargs": self.chat_template_kwargs | arguments,
            "reasoning_effort": effort,
            "max_reasoning_tokens": self.max_reasoning_tokens,
        }
