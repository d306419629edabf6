"""Reads CSV and TSV as spreadsheets save them. A cell is text, unless its column is a setting or the messages."""

import contextlib
import csv
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_type_hints

from jaxllm.cli.batch_fields import KNOWN, check_extra, plain_name
from jaxllm.cli.options import AllSettings

DELIMITERS = (",", "\t", ";", "|")
ONE_COLUMN = "\x1f"  # A delimiter that no text has, so that a table of prompts alone may leave its commas unquoted.
TEXT_COLUMNS = ("id", "prompt", "system", "regex", "grammar")
_TYPES = get_type_hints(AllSettings)
_WHOLE = re.compile(r"([+-]?[0-9]+)(?:\.00?)?")
_DECIMAL = re.compile(r"[+-]?(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[eE][+-]?[0-9]+)?")


@dataclass(frozen=True)
class Record:
    number: int  # As a spreadsheet numbers its rows.
    fields: dict[str, Any]
    problem: str | None


@dataclass(frozen=True)
class Layout:
    delimiter: str
    padded: bool = False  # Whether a space follows each delimiter, as in "id, prompt".

    def rows(self, lines: Iterable[str]) -> Iterator[list[str]]:
        unmarked = (line.removeprefix("\ufeff") for line in lines)  # Each of several joined files may have this mark.
        return csv.reader(unmarked, delimiter=self.delimiter, skipinitialspace=self.padded, strict=True)


def find_layout(lines: Iterable[str]) -> Layout | None:
    """That of the first line which is a header, or None if there is none."""
    for line in lines:
        layouts = [Layout(one, padded=f"{one} " in line) for one in DELIMITERS if one in line]
        for layout in [*layouts, Layout(ONE_COLUMN)]:
            with contextlib.suppress(csv.Error):
                if _is_header(next(layout.rows([line]), [])):
                    return layout
    return None


def read(lines: Iterable[str], layout: Layout, max_cell: int) -> Iterator[Record]:
    """Titles above the header, empty rows, and a header that joined files repeat are skipped."""
    csv.field_size_limit(max_cell)
    header: list[str] = []
    number = 0
    try:
        for number, cells in enumerate(layout.rows(lines), 1):
            if not header:
                header = _checked_header(cells) if _is_header(cells) else []
            elif any(map(str.strip, cells)) and _column_names(cells) != header:
                yield _record(number, header, cells)
    except csv.Error as error:
        cure = 'a cell that starts with " must end with one, and have each " inside it doubled'
        raise ValueError(f"row {number + 1} cannot be read ({error}); {cure}") from None


def _is_header(cells: list[str]) -> bool:
    return any(plain_name(cell) in ("prompt", "messages") for cell in cells)


def _column_names(cells: list[str]) -> list[str]:
    """People write "Prompt" and "Top P". Other columns keep their names."""
    return [plain_name(cell) if plain_name(cell) in KNOWN else cell.strip() for cell in cells]


def _checked_header(cells: list[str]) -> list[str]:
    names = _column_names(cells)
    for name in filter(None, names):
        if names.count(name) > 1:
            raise ValueError(f"two columns are named {name!r:.80}; rename one")
        if name not in KNOWN:
            check_extra(name)
    return names


def _record(number: int, header: list[str], cells: list[str]) -> Record:
    fields = {}
    for place, (name, cell) in enumerate(zip(header, cells, strict=False), 1):
        if name in KNOWN:
            fields[name] = _value(name, cell) if cell.strip() else None
        elif name or cell:
            fields[name or f"column {place}"] = cell
    problem = None
    if any(map(str.strip, cells[len(header) :])):
        problem = f"the row has {len(cells)} cells and the header {len(header)}; put text with a delimiter in quotes"
    return Record(number, fields, problem)


def _value(name: str, cell: str) -> Any:
    """What JSON would hold. A cell that is not understood stays text, and the setting's own check refuses it."""
    if name in TEXT_COLUMNS:
        return cell
    word = cell.strip()
    if word.startswith("[" if name == "stop" else ("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(word)
            if name != "stop" or (value and all(isinstance(one, str) for one in value)):
                return value
    if name == "stop":
        return cell
    if word.lower() in ("true", "false"):
        return word.lower() == "true"
    if _TYPES.get(name) == float | None and _DECIMAL.fullmatch(word):
        return float(word.replace(",", "."))
    # 1.000 may mean one or a thousand, and 1.2E+11 is a seed that a spreadsheet has rounded, so neither passes.
    whole = _WHOLE.fullmatch(word.replace(",", ".") if _TYPES.get(name) == int | None else word)
    return int(whole[1]) if whole else word
