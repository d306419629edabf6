"""A batch's results. The file is all the state there is: each line says which run wrote it, and for which row."""

import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import secrets
import sys
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from jaxllm.cli.batch_identity import Identity
from jaxllm.cli.console import as_record, write_json
from jaxllm.engine.results import Generation

VERSION = 3
# What version 3 added to results and to settings. In an earlier file, columns with these names are the user's own.
NEW_NAMES = ("reasoning", "reasoning_tokens", "stop_string", "regex", "grammar")
SEED_BITS = 53  # Readers that hold every number as a double keep these exact.
_OPENING = b'{"line": '  # How every result starts.


@dataclass(frozen=True)
class Run:
    """What the results of one file have in common."""

    input: str  # Digests.
    options: str
    seed: int
    version: int = VERSION
    model: str | None = None  # A digest, from version 2 on.

    def row_seed(self, row: int) -> int:
        return int.from_bytes(hashlib.sha256(f"{self.seed} {row}".encode()).digest()[:8]) % 2**SEED_BITS

    @property
    def unused_names(self) -> tuple[str, ...]:
        return NEW_NAMES if self.version < 3 else ()

    def record(self, generation: Generation) -> dict[str, Any]:
        """Before version 3, reasoning was part of the text."""
        record = {name: value for name, value in as_record(generation).items() if name not in self.unused_names}
        if self.unused_names and generation.reasoning:
            record["text"] = f"<think>\n{generation.reasoning}\n</think>\n\n{generation.text}"
        return record


class BatchOutput:
    def __init__(self, file: BinaryIO, input: str, identity: Identity, seed: int | None, last_line: int) -> None:
        self._file, self._identity, self._seeded = file, identity, seed is not None
        seed = secrets.randbits(SEED_BITS) if seed is None else seed
        self.run = Run(input, identity.options, seed, model=identity.model)
        self.has_line = bytearray(last_line + 1)
        self.rows = self.bad_rows = 0

    def write(self, line: int, result: dict[str, Any]) -> None:
        run = {name: value for name, value in vars(self.run).items() if value is not None}
        write_json({"line": line, **result, "run": run}, self._file)
        self._count(line, result)

    def take_up(self, path: Path) -> None:
        """Reads what an earlier run wrote. A last line that it did not finish is dropped, once all else is in order."""
        self._file.seek(0)
        whole = 0
        for number, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and _OPENING.startswith(text[: len(_OPENING)]):
                break
            try:
                result = json.loads(text)
                line, stored = result["line"], result["run"]
                if stored["version"] > VERSION:
                    raise _MismatchError("comes from a newer jaxllm; upgrade")
                self._adopt(Run(**stored))
                if line < 1 or self.has_line[line] or not text.endswith(b"\n"):
                    raise IndexError(line)
            except _MismatchError as error:
                raise ValueError(f"{path} {error}, or choose another --output") from None
            except (ValueError, LookupError, TypeError, RecursionError):
                raise ValueError(
                    f"line {number} of {path} is not as jaxllm wrote it; choose another --output"
                ) from None
            self._count(line, result)
            whole += len(text)
        self._file.seek(whole)
        self._file.truncate()

    def _adopt(self, stored: Run) -> None:
        if stored.version == 1 and not self.rows:  # A file is completed in the version that it was begun in.
            self.run = dataclasses.replace(self.run, options=self._identity.options_v1, version=1, model=None)
        elif stored.version == 2 and not self.rows:
            self.run = dataclasses.replace(self.run, version=2)
        if stored.input != self.run.input:
            raise _MismatchError("holds the results of a different input; resume with that one")
        if stored.model != self.run.model:
            raise _MismatchError("was made by a model with other weights, config or template; resume with that one")
        if stored.options != self.run.options:
            raise _MismatchError("was made with another model or other settings; resume with the same flags")
        if stored.seed != self.run.seed and self._seeded:
            raise _MismatchError(f"was made with --seed {stored.seed}; resume with that")
        self.run, self._seeded = dataclasses.replace(self.run, seed=stored.seed), True

    def _count(self, line: int, result: dict[str, Any]) -> None:
        self.has_line[line] = True
        self.rows += 1
        self.bad_rows += "error" in result


class _MismatchError(Exception):
    pass


@contextlib.contextmanager
def open_output(path: Path | None, resume: bool) -> Generator[BinaryIO, None, None]:
    if path is None:
        yield sys.stdout.buffer
        return
    is_new = not os.path.lexists(path)
    if not is_new and not path.is_file():
        raise ValueError(f"{path} is not a plain file; name one, or leave --output out to print the results")
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another run is writing {path}; wait for it, or choose another --output") from None
        except OSError:  # Some network file systems have no locks.
            pass
        if file.seek(0, os.SEEK_END) and not resume:
            raise ValueError(f"{path} already exists; add --resume to complete it, or choose another --output")
        try:
            yield file
        except BaseException:
            if is_new and not file.tell():
                path.unlink()
            raise
        os.fsync(file.fileno())
