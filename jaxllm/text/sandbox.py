"""The process that runs chat templates: a pickled job in, a line of JSON out, until its input ends.

Jinja's sandbox keeps a template from Python's internals, but leaves it many ways to fill memory or spin inside one
call. Only the system can cap those, and it caps a whole process. This file is a script, and imports nothing of jaxllm.
"""

import json
import pickle
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

MAX_BYTES = 512 << 20
# What comes out is tokenized by the caller, outside these caps, so it must stay in proportion to what went in.
MAX_ADDED, MAX_GROWTH = 1_000_000, 16


def main() -> None:
    with suppress(ValueError):  # The process already has a lower cap.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_BYTES, MAX_BYTES))
    with suppress(EOFError):
        while True:
            template, variables, seconds = pickle.load(sys.stdin.buffer)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # Its signal ends the process.
            print(json.dumps(_answer(template, variables)), flush=True)


def _answer(template: str, variables: dict[str, Any]) -> tuple[bool, str]:
    """Whether the template ran, and its prompt or what went wrong."""
    limit = MAX_ADDED + MAX_GROWTH * len(repr(variables))
    try:
        ran, text = True, _compile(template).render(variables)
    except MemoryError:
        return False, f"it needs more than {MAX_BYTES >> 20} MiB of memory"
    except Exception as error:  # A template can raise whatever a Python expression can.
        ran, text = False, str(error) or type(error).__name__
    return (ran, text) if len(text) <= limit else (False, f"it wrote more than {limit:,} characters")


class _Namespace(Namespace):
    """Python itself looks up attributes such as `__html__`, past the sandbox, so a template must not set them."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"the attribute {name!r} is unsafe")
        super().__setitem__(name, value)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=4)
def _compile(template: str) -> jinja2.Template:
    extensions = [_GenerationTag, loopcontrols]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _tojson
    functions = {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        "namespace": lambda *args, **kwargs: _Namespace(*args, **kwargs),  # Functions, to keep classes out of reach.
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
    }
    return sandbox.from_string(template, globals=functions)


if __name__ == "__main__":
    main()
