"""What the fields of a batch file's row mean: a prompt, settings, or the user's own data, which is copied through."""

import dataclasses
import difflib
import functools
import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jaxllm.cli.batch_openai import is_openai_line, read_openai_line
from jaxllm.cli.options import from_json
from jaxllm.engine.results import Generation
from jaxllm.engine.settings import NAMES

KNOWN = ("id", "prompt", "messages", "system", *NAMES)
RESULT_FIELDS = {"line", "error", "sequences", "run", *(field.name for field in dataclasses.fields(Generation))}
# Other engines' settings, and what does their job here.
SYNONYMS = {
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens", "max_length"], "max_new_tokens"),
    **dict.fromkeys(["num_predict", "n_predict"], "max_new_tokens"),
    **dict.fromkeys(["min_tokens", "min_length"], "min_new_tokens"),
    **dict.fromkeys(["stop_sequences", "stop_strings", "stop_words"], "stop"),
    **dict.fromkeys(["temp", "do_sample"], "temperature"),
    **dict.fromkeys(["system_prompt", "system_message"], "system"),
    **dict.fromkeys(["response_format", "json_schema", "guided_json"], "schema"),
    "repeat_penalty": "repetition_penalty",
    "stop_token_ids": "eos_token_id",
    "random_seed": "seed",
    "guided_regex": "regex",
    "guided_grammar": "grammar",
    "n": "num_return_sequences",
    "model": "the flag --model",
}


@dataclass(frozen=True)
class Question:
    """What one row asks for."""

    prompt: str | Sequence[Any]  # Text, token ids or messages.
    settings: dict[str, Any]
    system: str | None = None
    raw: bool = False  # Whether text is continued as it is, whatever the flags say.


def copied_fields(fields: dict[str, Any], unused_names: Collection[str] = ()) -> dict[str, Any]:
    """The row's id and the user's own fields, as its result has them. A name that results use gets a prefix."""
    is_openai = is_openai_line(fields)
    label = _whole(fields.get("id", fields.get("custom_id") if is_openai else None))
    if isinstance(label, list | dict) or (isinstance(label, float) and not math.isfinite(label)):
        raise ValueError("id must be a string or a number")
    copied = {} if label is None else {"id": label}
    for name, value in _outside_request(fields).items():
        if name in unused_names:
            copied[name] = value
        elif name not in KNOWN:
            while name in RESULT_FIELDS or name in copied:
                name = f"input_{name}"
            copied[name] = value
    return json.loads(json.dumps(copied), parse_constant=lambda _: None)  # Python writes NaN, which is not JSON.


def read_question(fields: dict[str, Any]) -> Question:
    """A table with gaps is written with nulls, which count as absent, and with whole numbers as floats."""
    given = {}
    for name, value in _outside_request(fields).items():
        if value is None or name == "id":
            continue
        if name in KNOWN:
            given[name] = value
        else:
            check_extra(name)
    raw = False
    if is_openai_line(fields):
        request = read_openai_line(fields)
        given, raw = given | request.fields, request.raw
    settings = from_json({name: _whole(value) for name, value in given.items()})
    system = settings.pop("system", None)
    match settings.pop("prompt", None), settings.pop("messages", None):
        case str(text), None if isinstance(system, str | None):
            return Question(text, settings, system, raw)
        case _ if system is not None:
            raise ValueError('"system" must be text, beside a "prompt" that is text')
        case ([int(), *_] as prompt, None) | (None, [dict(), *_] as prompt):
            return Question(prompt, settings)
    raise ValueError('a row needs either "prompt" (text or token ids) or "messages" (a list of objects)')


def check_extra(name: str) -> None:
    """Refuses a name that was probably meant as a setting. Copied through, it would silently do nothing."""
    if meant := _meant(plain_name(name)):
        raise ValueError(f"there is no setting {name!r:.80}; did you mean {meant}? If it is your own data, rename it")


def plain_name(name: str) -> str:
    """In lower case with underscores, however its words were joined."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.sub(r"[\s-]+", "_", words.strip())


@functools.lru_cache(maxsize=1024)
def _meant(name: str) -> str | None:
    if name in SYNONYMS:
        return SYNONYMS[name]
    if name in ("prompt", "messages"):
        return name
    settings = ("system", *NAMES)
    swapped = (name[:at] + name[at + 1] + name[at] + name[at + 2 :] for at in range(min(len(name), 40) - 1))
    close = [*difflib.get_close_matches(name, settings, cutoff=0.8), *(one for one in swapped if one in settings)]
    return close[0] if close else None


def _outside_request(fields: dict[str, Any]) -> dict[str, Any]:
    envelope = ("method", "url", "body") if is_openai_line(fields) else ()
    return {name: value for name, value in fields.items() if name not in envelope}


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
