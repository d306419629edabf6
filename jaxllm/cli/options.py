"""The flags that commands share. Each is declared once, as a field of a group."""

import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from jaxllm.cli import startup
from jaxllm.cli.console import note, parse_json, read_text
from jaxllm.config import FloatType

if TYPE_CHECKING:
    from jaxllm import Model

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SOURCES = "A hub name, a folder or a GGUF file."
JSON_SETTINGS = {"logit_bias", "schema", "chat_template_kwargs", "tools"}
JSON_SETTINGS |= {"bad_words_ids", "suppress_tokens", "begin_suppress_tokens"}
KvCache = Literal[FloatType, "int8"]
BackendName = Literal["auto", "xla", "numba", "pallas"]


def _option(panel: str, help: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **more)


_model, _setting, _result = (functools.partial(_option, panel) for panel in ("Model", "Settings", "Results"))
_type = functools.partial(_model, metavar="TYPE")
_json = functools.partial(_setting, metavar="JSON|FILE")

System = Annotated[str | None, typer.Option(help="A system message.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@dataclass(frozen=True)
class Weights:
    """The options of `load` that decide what the weights are."""

    revision: Annotated[str | None, _model("A branch, tag or commit on the hub.")] = None
    dtype: Annotated[FloatType | None, _type("float32, bfloat16 or float16; the checkpoint's by default.")] = None
    quantize: Annotated[Literal["int8", "int4"] | None, _type("Turn the matrices into int8 or int4.")] = None


@dataclass(frozen=True)
class Loading(Weights):
    model: Annotated[str, _model(SOURCES, "--model", "-m")] = DEFAULT_MODEL
    kv_cache: Annotated[KvCache | None, _type("A float type or int8; the model's by default.")] = None
    mesh: Annotated[str | None, _model("Devices to shard over, as in data=2,model=4, or auto for all.")] = None
    backend: Annotated[BackendName, _model("xla, numba or pallas.", metavar="NAME")] = "auto"
    max_batch: Annotated[int | None, _model("The most sequences to run at once.")] = None
    max_context: Annotated[int | None, _model("The most tokens in one sequence.")] = None
    chat_template: Annotated[str | None, _model("Replaces the model's chat template.", metavar="JINJA|FILE")] = None
    max_cache_bytes: Annotated[int | None, _model("The most memory for the cache; what is free by default.")] = None
    prompt_cache: Annotated[str | None, _model("Keep prompts' keys and values in this folder.", metavar="DIR")] = None
    max_prompt_cache_bytes: Annotated[int | None, _model("The most that folder may hold; 10 GB by default.")] = None
    generation_config: Annotated[
        str | None, _model("Keys that replace those of generation_config.json.", metavar="JSON|FILE")
    ] = None
    verbose: Annotated[bool, _model("Print the model and each op's back end.", "--verbose", "-v")] = False

    def load(self, max_idle_bytes: int | None = None) -> "Model":
        """`max_idle_bytes` is for a command that knows its prefixes will seldom be used again."""
        options: dict[str, Any] = vars(self) | {"mesh": self.mesh and parse_mesh(self.mesh)}
        del options["model"], options["verbose"]
        if self.generation_config is not None:
            options["generation_config"] = _read_json("generation_config", self.generation_config)
        model = startup.load(self.model, **options)
        if max_idle_bytes is not None:
            cache_options = dataclasses.replace(model.cache_options, max_idle_bytes=max_idle_bytes)
            model = dataclasses.replace(model, cache_options=cache_options)
        if self.verbose:
            note(f"{model}\n{model.backend}")
        return model


@dataclass(frozen=True)
class Settings:
    """A flag that is left out is None, so that the checkpoint's own default holds."""

    max_new_tokens: Annotated[int | None, _setting("512, unless the model reasons or has its own.")] = None
    min_new_tokens: Annotated[int | None, _setting("Allow no end token before so many.")] = None
    temperature: Annotated[float | None, _setting("0 is greedy.")] = None
    top_k: Annotated[int | None, _setting("Draw from the k likeliest tokens.")] = None
    top_p: Annotated[float | None, _setting("Draw from the likeliest tokens that add up to p.")] = None
    min_p: Annotated[float | None, _setting("Drop tokens under this share of the best one's probability.")] = None
    repetition_penalty: Annotated[float | None, _setting("Scales down seen tokens' logits; 1 is none.")] = None
    presence_penalty: Annotated[float | None, _setting("Taken off a token's logit once it has appeared.")] = None
    frequency_penalty: Annotated[float | None, _setting("Taken off for each time it has appeared.")] = None
    penalize_prompt: Annotated[bool | None, _setting("The last two count the prompt.", "--penalize-prompt")] = None
    logit_bias: Annotated[str | None, _json('Added to logits by token id, as in {"42": -100}.')] = None
    bad_words_ids: Annotated[str | None, _json("Runs of token ids to ban, as in [[42], [7, 8]].")] = None
    suppress_tokens: Annotated[str | None, _json("Token ids to ban, as in [42, 43].")] = None
    begin_suppress_tokens: Annotated[str | None, _json("Token ids to ban as the first new token.")] = None
    no_repeat_ngram_size: Annotated[int | None, _setting("No run of so many tokens may occur twice.")] = None
    seed: Annotated[int | None, _setting("The same seed gives the same tokens.")] = None
    stop: Annotated[list[str] | None, _setting("End the reply before this text. Can be repeated.")] = None
    eos_token_id: Annotated[list[int] | None, _setting("Replaces the model's end tokens. Can be repeated.")] = None
    num_beams: Annotated[int | None, _setting("Search with so many beams.")] = None
    length_penalty: Annotated[float | None, _setting("Higher favours longer beams.")] = None
    draft: Annotated[str | None, _setting("Speculate with a smaller model, or with ngram.")] = None
    schema: Annotated[str | None, _json("A JSON schema that the reply must meet.")] = None
    regex: Annotated[str | None, _setting("A regular expression that the reply must match.")] = None
    grammar: Annotated[str | None, _setting("A Lark grammar for the reply.", metavar="LARK|FILE")] = None
    reasoning_effort: Annotated[str | None, _setting("none, low, medium or high.", metavar="EFFORT")] = None
    max_reasoning_tokens: Annotated[int | None, _setting("End the reasoning after so many tokens.")] = None
    chat_template_kwargs: Annotated[str | None, _json("Variables for the chat template.")] = None

    def given(self) -> dict[str, Any]:
        """The flags that were given, as settings of `generate`."""
        settings = {name: value for name, value in vars(self).items() if value not in (None, [])}
        for name in settings.keys() & JSON_SETTINGS:
            settings[name] = _read_json(name, settings[name])
        if "grammar" in settings and not re.search(r"^start\s*:", settings["grammar"], re.MULTILINE):
            settings["grammar"] = read_text(Path(settings["grammar"]))
        if settings.get("tool_choice", "auto") not in ("auto", "none", "required"):
            settings["tool_choice"] = {"type": "function", "function": {"name": settings["tool_choice"]}}
        return from_json(settings)


@dataclass(frozen=True)
class AllSettings(Settings):
    """With the settings that a chat cannot take, such as those whose results plain text cannot hold."""

    logprobs: Annotated[bool | None, _result("Give each new token's log-probability.", "--logprobs")] = None
    top_logprobs: Annotated[int | None, _result("Give so many of the likeliest tokens at each step.")] = None
    num_return_sequences: Annotated[int | None, _result("Give so many samples, or best beams.")] = None
    tools: Annotated[str | None, _result("A list of tools that the model may call.", metavar="JSON|FILE")] = None
    tool_choice: Annotated[str | None, _result("auto, none, required, or the name of a tool to call.")] = None
    parallel_tool_calls: Annotated[bool | None, _result("Allow several calls in a reply, as by default.")] = None
    continue_final_message: Annotated[
        bool | None, _setting("Carry on the last message, and open no new turn.", "--continue-final-message")
    ] = None


def _read_json(name: str, value: str) -> Any:
    """The value of a flag that takes JSON, or the name of a file that holds it."""
    if value.lstrip().startswith(("{", "[")):
        return parse_json(value, f"--{name.replace('_', '-')}")
    return parse_json(read_text(Path(value)), value)


def from_json(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON can only spell the ids of `logit_bias` as strings."""
    if not isinstance(bias := settings.get("logit_bias"), dict):
        return settings
    return settings | {"logit_bias": {int(key) if key.isdecimal() else key: value for key, value in bias.items()}}


def with_draft_model(settings: dict[str, Any], loading: Loading) -> dict[str, Any]:
    if settings.get("draft", "ngram") == "ngram":
        return settings
    draft = dataclasses.replace(loading, model=settings["draft"], revision=None, chat_template=None)
    return settings | {"draft": draft.load()}


def parse_mesh(text: str) -> Any:
    if text == "auto":
        return text
    axes = [re.fullmatch(r"(data|model)=([1-9][0-9]*)", part.strip()) for part in text.split(",")]
    sizes = {axis[1]: int(axis[2]) for axis in axes if axis}
    if len(sizes) != len(axes):
        raise ValueError(f"--mesh is {text!r}, but must be auto, or sizes for data and model as in data=2,model=4")
    import jax

    if (count := math.prod(sizes.values())) > jax.device_count():
        cure = f"set JAX_NUM_CPU_DEVICES={count}" if jax.default_backend() == "cpu" else "make it smaller"
        raise ValueError(f"--mesh {text} needs {count} devices, but JAX has {jax.device_count()}; {cure}")
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), devices=jax.devices()[:count])


def spread_groups(command: Callable[..., Any]) -> Callable[..., Any]:
    """Shows Typer the fields of each parameter that is a dataclass, and hands the command the dataclass."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in own.items() if dataclasses.is_dataclass(one.annotation)
    }
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def spread(**values: Any) -> Any:
        gathered = {name: group(**{flag: values.pop(flag) for flag in flags[name]}) for name, group in groups.items()}
        return command(**values, **gathered)

    parameters = [flag for name, one in own.items() for flag in (flags[name].values() if name in flags else [one])]
    signature = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in parameters])
    spread.__name__, spread.__doc__, vars(spread)["__signature__"] = command.__name__, command.__doc__, signature
    return spread
