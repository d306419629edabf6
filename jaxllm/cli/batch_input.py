"""Reads a batch file, which is JSON lines, a JSON array or a table, and gives each row as the text of a JSON object."""

import hashlib
import io
import itertools
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxllm.cli import batch_table
from jaxllm.cli.console import STDIN, open_bytes, parse_json

MAX_LINE = 16 << 20  # Characters.
HEAD = 30  # The lines that decide a file's form. A table's header is among them.
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_BAD_BYTES = "the row is not UTF-8 text; save the file as UTF-8"
_GAP = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Line:
    number: int  # The line of JSON lines, the row of a table as a spreadsheet numbers it, or the place in an array.
    row: int  # Unlike the number, this counts no header and nothing blank.
    text: str
    problem: str | None = None  # What was found to be wrong as the row was read.

    def fields(self) -> dict[str, Any]:
        if self.problem:
            raise ValueError(self.problem)
        if len(self.text) > MAX_LINE:
            raise ValueError(f"the row is longer than {MAX_LINE:,} characters; shorten it")
        if _NOT_UTF8.search(self.text):
            raise ValueError(_BAD_BYTES)
        fields = parse_json(self.text, "the row")
        if not isinstance(fields, dict):
            raise ValueError('the row is not a JSON object; write each as in {"prompt": "Hello"}')
        return fields


class BatchInput:
    """Goes through the file once to count and fingerprint its rows, and again as they are needed."""

    def __init__(self, path: Path) -> None:
        source = open_bytes(path)
        if not source.seekable():
            with source as pipe:
                shutil.copyfileobj(pipe, source := tempfile.TemporaryFile())  # noqa: SIM115
        self._file = io.TextIOWrapper(source, encoding="utf-8-sig", errors="surrogateescape")
        digest, self.rows, self.last_line = hashlib.sha256(), 0, 0
        try:
            for line in self:
                digest.update(f"{line.number} {line.text}\n".encode(errors="surrogateescape"))
                self.rows, self.last_line = line.row, line.number
        except ValueError as error:
            self.close()
            raise ValueError(f"{'the input' if path == STDIN else path}: {error}") from None
        self.digest = digest.hexdigest()[:16]

    def __iter__(self) -> Iterator[Line]:
        """The content decides the form, since a pipe has no name and a name may be wrong."""
        head = [line.text for line in itertools.islice(self._json_lines(), HEAD)]
        if not head:
            return iter(())
        if "\0" in head[0]:
            raise ValueError("it is not UTF-8 text; save it as UTF-8, and a workbook as CSV")
        if head[0].startswith("[") or head[0] == "{":
            return self._json_document()
        if head[0].startswith("{"):
            return self._json_lines()
        self._file.seek(0)  # The head's lines are stripped, and a tab at either end is a column.
        if layout := batch_table.find_layout(self._read_line() for _ in range(HEAD)):
            return self._table(layout)
        if any(text.startswith("{") for text in head):
            return self._json_lines()
        raise ValueError(f'it is neither JSON nor a table with a column named "prompt"; it starts {head[0]!r:.80}')

    def close(self) -> None:
        self._file.close()

    def _json_lines(self) -> Iterator[Line]:
        self._file.seek(0)
        row = 0
        for number, text in enumerate(iter(self._read_line, ""), 1):
            # Files that were joined have a byte-order mark at the start of each.
            if text := text if len(text) > MAX_LINE else text.lstrip("\ufeff").strip():
                yield Line(number, row := row + 1, text)

    def _read_line(self) -> str:
        """Of a line that is too long, only the start."""
        text = part = self._file.readline(MAX_LINE + 1)
        while part and not part.endswith("\n"):
            part = self._file.readline(MAX_LINE)
        return text

    def _json_document(self) -> Iterator[Line]:
        self._file.seek(0)
        try:
            for row, value in enumerate(_json_rows(self._file.read()), 1):
                yield _parsed_line(row, row, value)
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not valid JSON: {error.msg} (line {error.lineno}, column {error.colno})") from None
        except RecursionError:
            raise ValueError("it is nested too deeply; flatten it") from None

    def _table(self, layout: batch_table.Layout) -> Iterator[Line]:
        self._file.seek(0)
        for row, record in enumerate(batch_table.read(self._file, layout, MAX_LINE), 1):
            yield _parsed_line(record.number, row, record.fields, record.problem)


def _parsed_line(number: int, row: int, value: Any, problem: str | None = None) -> Line:
    if _NOT_UTF8.search(json.dumps(value, ensure_ascii=False)):
        problem = _BAD_BYTES
    return Line(number, row, json.dumps(value), problem)


def _json_rows(text: str) -> Iterator[Any]:
    """The items of an array, or objects that follow one another over several lines each, as jq prints them."""
    decoder, end = json.JSONDecoder(), 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        value, end = decoder.raw_decode(text, gap.end())
        yield from value if isinstance(value, list) else [value]
