"""What the commands read and print. Results go to stdout, and everything else to stderr."""

import contextlib
import io
import json
import os
import select
import stat
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from jaxllm.text.terminal import printable

if TYPE_CHECKING:
    from jaxllm import Generation

STDIN = Path("-")
QUIET_SECONDS = 2  # How long a pipe may be silent before the user is told of the wait.
# JSON leaves these bare, but terminals obey the first lot, and some readers end a line at the last two.
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def open_bytes(path: Path) -> BinaryIO:
    return sys.stdin.buffer if path == STDIN else path.open("rb")


def read_text(path: Path) -> str:
    try:
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig") as file:
            return file.read()
    except UnicodeDecodeError:
        raise ValueError(f"{'the input' if path == STDIN else path} is not UTF-8 text; save it as UTF-8") from None


def read_piped() -> str:
    """All that is piped or redirected to stdin. A terminal, another device or a closed stdin gives nothing."""
    if sys.stdin is None or sys.stdin.closed or not sys.stdin.readable():
        return ""
    with contextlib.suppress(io.UnsupportedOperation):  # A stream in memory has no descriptor.
        if stat.S_ISCHR(os.fstat(sys.stdin.fileno()).st_mode):
            return ""
        # An idle pipe looks just like a slow command's, whose text must not be dropped.
        ready, _, _ = select.select([sys.stdin], [], [], QUIET_SECONDS)
        if not ready:
            note("Waiting for the text on stdin. If there is none, add < /dev/null to the command.")
    return read_text(STDIN)


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"{name} is not valid JSON: {error.msg} (character {error.pos + 1})") from None
    except RecursionError:
        raise ValueError(f"{name} is nested too deeply; flatten it") from None


def show(text: str) -> None:
    """A file or a pipe gets the exact text, and a terminal none of its control characters."""
    print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def write_json(record: dict[str, Any], file: BinaryIO | None = None) -> None:
    target = file or sys.stdout.buffer
    line = json.dumps(record, ensure_ascii=False).translate(_ESCAPES)
    target.write(f"{line}\n".encode(errors="backslashreplace"))  # That spells a lone surrogate as JSON does.
    target.flush()


def as_record(generation: "Generation") -> dict[str, Any]:
    """The fields that were asked for. How much was cached and the calls' ids are left out: equal runs print alike."""
    calls = [{"name": call.name, "arguments": call.arguments} for call in generation.tool_calls]
    fields = vars(generation) | {"tool_calls": calls or None, "cached_tokens": None}
    fields["reasoning_tokens"] = generation.reasoning_tokens or None
    return {name: value for name, value in fields.items() if value is not None or name == "text"}


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def describe(error: BaseException) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


def complain(kind: str, problem: object) -> None:
    note(f"jaxllm: {kind}: {' '.join(line.strip() for line in str(problem).splitlines())}")


def progress(total: int, unit: str, done: int = 0) -> Any:
    """A bar that appears if the work takes a while. A log gets it twice a minute."""
    from tqdm import tqdm

    pause = 0.5 if sys.stderr.isatty() else 30
    return tqdm(total=total, initial=done, unit=unit, delay=pause, mininterval=pause, maxinterval=pause, leave=False)
