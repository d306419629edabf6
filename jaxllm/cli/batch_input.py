"""Reads a batch file: one JSON object a line, with a prompt and perhaps an id and settings."""

import hashlib
import io
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.cli.console import open_bytes, parse_json
from jaxllm.cli.options import from_json

MAX_LINE = 16 << 20  # Characters.
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


@dataclass(frozen=True)
class Line:
    number: int
    row: int  # Unlike the number, this does not count blank lines.
    text: str

    def fields(self) -> dict[str, Any]:
        """A table with gaps is written with nulls, which count as absent, and with whole numbers as floats."""
        if len(self.text) > MAX_LINE:
            raise ValueError(f"the row is longer than {MAX_LINE:,} characters; shorten it")
        if _NOT_UTF8.search(self.text):
            raise ValueError("the row is not UTF-8 text; save the file as UTF-8")
        fields = parse_json(self.text, "the row")
        if not isinstance(fields, dict):
            raise ValueError('the row is not a JSON object; write one on each line, as in {"prompt": "Hello"}')
        label = fields.get("id")
        if isinstance(label, list | dict) or (isinstance(label, float) and not math.isfinite(label)):
            raise ValueError("id must be a string or a number")
        return from_json({name: _whole(value) for name, value in fields.items() if value is not None})


class BatchInput:
    """Goes through the file once to count and fingerprint its rows, and again as they are needed."""

    def __init__(self, path: Path) -> None:
        source = open_bytes(path)
        if not source.seekable():
            with source as pipe:
                shutil.copyfileobj(pipe, source := tempfile.TemporaryFile())  # noqa: SIM115
        self._file = io.TextIOWrapper(source, encoding="utf-8-sig", errors="surrogateescape")
        digest, self.rows, self.last_line = hashlib.sha256(), 0, 0
        for line in self:
            if line.row == 1 and line.text == "[":
                raise ValueError(f"{path} is one JSON array; write one object on each line, as jq -c '.[]' does")
            digest.update(f"{line.number} {line.text}\n".encode(errors="surrogateescape"))
            self.rows, self.last_line = line.row, line.number
        self.digest = digest.hexdigest()[:16]

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        row = 0
        for number, text in enumerate(iter(self._read_line, ""), 1):
            # Files that were joined have a byte-order mark at the start of each.
            if text := text if len(text) > MAX_LINE else text.lstrip("\ufeff").strip():
                yield Line(number, row := row + 1, text)

    def close(self) -> None:
        self._file.close()

    def _read_line(self) -> str:
        """Of a line that is too long, only the start."""
        text = part = self._file.readline(MAX_LINE + 1)
        while part and not part.endswith("\n"):
            part = self._file.readline(MAX_LINE)
        return text


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
