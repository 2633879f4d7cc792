"""Read a CSV file of runs as a spreadsheet saves it: with any usual separator, a title, or empty rows."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from trainmark.core import stalls
from trainmark.core.errors import UsageError, nearest
from trainmark.core.units import plural

MAX_BYTES = 8 * 2**20
FREE_COLUMNS = ("name", "notes", "note", "comment", "comments", "remarks", "remark", "description")
"""Columns for the user's own text, which are not read."""
_SEPARATORS = ",;\t|"
_MOST_TITLE_LINES = 50
_COMMENT = re.compile(r"#(?![A-Z/0]+[!?]?$)")  # a spreadsheet's #REF! or #N/A is no comment
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \xa0\u202f])\d{3}(\1\d{3})*")
_DECIMAL_COMMA = re.compile(r"\d*,\d+([eE][+-]?\d+)?\s*[^\d\s,.][^,]*|\d*,\d+")


class Line(NamedTuple):
    where: str
    """The file and the line, for messages."""
    cells: dict[str, str]
    """Those that are not empty, by their keys."""


def read(path: Path, keys: Collection[str], whole_numbers: Collection[str], most_rows: int) -> list[Line]:
    """`whole_numbers` are those of the `keys` in whose cells a comma or a point can only group digits."""
    text = _text(path)
    separator, first = _find_header(path, text, keys)
    records = _records(path, text, separator, first)
    header = next(records)[1]
    names = list(_names(f"{path}, line {first + 1}", header, keys))
    lines: list[Line] = []
    for number, cells in records:
        if cells == header:  # as when two files were joined
            continue
        if len(lines) == most_rows:
            raise UsageError(f"{path} has over {most_rows:,} rows, which is the limit; keep fewer")
        where = f"{path}, line {number}"
        for column, cell in enumerate(cells):
            if cell and not (column < len(names) and names[column]):
                hint = "; put quotes around a cell that holds a comma" if separator == "," else ""
                raise UsageError(f"{where}: {cell[:40]!r} is in column {column + 1}, which has no name{hint}")
        if len(cells) <= max(column for column, name in enumerate(names) if name in keys):
            raise UsageError(f"{where} has {plural(len(cells), 'cell')}, and the header {len(header)}")
        own = {name: cell for name, cell in zip(names, cells, strict=False) if cell and name in keys}
        lines += [Line(where, own)] if own else []
    if not lines:
        raise UsageError(f"{path} has no row below its header")
    has_decimal_commas = separator == ";" or any(
        _DECIMAL_COMMA.fullmatch(cell) and not _GROUPED.match(cell)
        for each in lines
        for cell in each.cells.values()
    )
    for where, own in lines:
        for key, cell in own.items():
            plain = (
                _whole(cell, has_decimal_commas)
                if key in whole_numbers
                else _decimal(cell, has_decimal_commas)
            )
            if plain is None:
                raise UsageError(
                    f"{where}: {key}={cell} could be read in two ways; write it without grouping digits"
                )
            own[key] = plain
    return lines


def _text(path: Path) -> str:
    data = stalls.read_within(path, MAX_BYTES, "a CSV file")
    if b"\0" in data:
        raise UsageError(f"{path} is a workbook, UTF-16 or no text at all; save it as CSV in UTF-8")
    return data.decode("utf-8-sig", errors="replace")


def _key(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _find_header(path: Path, text: str, keys: Collection[str]) -> tuple[str, int]:
    """Return the separator and the index of the line that has the most keys, of the first lines."""
    lines = [
        line[:10_000]
        for line, _ in zip(io.StringIO(text, newline=None), range(_MOST_TITLE_LINES), strict=False)
    ]
    counts = {
        (separator, index): sum(_key(cell.strip().strip('"')) in keys for cell in line.split(separator))
        for index, line in enumerate(lines)
        for separator in _SEPARATORS
        if not line.lstrip().startswith("#")
    }
    if not any(counts.values()):
        raise UsageError(
            f"{path} has no header that names a setting; its first row should be like "
            "ranks,parallel.tp,batch_size"
        )
    return max(counts, key=counts.__getitem__)


def _records(path: Path, text: str, separator: str, first: int) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is neither empty nor a comment, from the header on, after its line's number."""
    stream = io.StringIO(text, newline=None)
    for _ in range(first):
        stream.readline()
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not _COMMENT.match(cells[0]):
                yield first + reader.line_num, cells
    except csv.Error as error:
        raise UsageError(f"{path}, line {first + reader.line_num}: {error}") from None


def _names(where: str, header: list[str], keys: Collection[str]) -> Iterator[str]:
    names = list(map(_key, header))
    for name, typed in zip(names, header, strict=True):
        if name and name not in keys and name not in FREE_COLUMNS:
            guess = {"gpus": "ranks", "micro_batch": "batch_size"}.get(name) or nearest(name, keys)
            hint = f"did you mean {guess}?" if guess else "trainmark plan --help-all lists the settings"
            if name.rpartition(".")[2] == "dp":
                hint = "dp is ranks / (tp x pp x cp), so leave it out"
            raise UsageError(f"{where}: unknown column {typed[:60]!r}; {hint}")
        if name in keys and names.count(name) > 1:
            raise UsageError(f"{where}: the column {name} is there twice; keep one")
        yield name


def _whole(cell: str, has_decimal_commas: bool) -> str | None:
    """Return None for a number such as 32.000, unless the file shows what the point means."""
    if not (grouped := _GROUPED.fullmatch(cell)):
        return _decimal(cell, has_decimal_commas) if _DECIMAL_COMMA.fullmatch(cell) else cell
    is_decimal_mark = grouped[1] == "." or (grouped[1] == "," and has_decimal_commas)
    if is_decimal_mark and not grouped[2] and cell.endswith("000"):
        return None
    return cell.replace(grouped[1], "")


def _decimal(cell: str, has_decimal_commas: bool) -> str | None:
    """Return None for a number such as 3,528, unless the file shows what the comma means."""
    if not _DECIMAL_COMMA.fullmatch(cell):
        return cell
    return cell.replace(",", ".") if has_decimal_commas else None
