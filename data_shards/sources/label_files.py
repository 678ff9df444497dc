"""Label files: tables, lines of text, and MATLAB files."""

import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from data_shards.errors import DataError
from data_shards.images import SUFFIXES
from data_shards.sources.source import suffix

SEPARATORS = "\t;,|"
# In a list of images, a path may hold spaces, and so may a class name after it. A leading number is an id.
PATH_AND_NAME = re.compile(
    rf"^(?!\d+ )(.{{1,999}}?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))}))"
    r"(?: +([^\d\s][^\d\r\n]*)(?=\r?$)|(?=\s|$))",
    re.IGNORECASE | re.MULTILINE,
)

Row = tuple[int, list[str]]  # a line's number, and its cells


def text(content: bytes, name: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{name} is not UTF-8 text; save it as UTF-8") from None


def rows(content: bytes, name: str) -> list[Row]:
    """A table's rows that are not empty. A file of JSON lines gets its keys for a header."""
    whole = text(content, name)
    parsed = _json_rows(whole, name) if suffix(name) == ".jsonl" else _separated_rows(whole, name)
    return [(line, cells) for line, row in parsed if any(cells := [cell.strip() for cell in row])]


def _separated_rows(whole: str, name: str) -> Iterator[Row]:
    # The separator is the one that most lines have, so that a title does not decide it.
    lines = [line for line in whole[:20_000].splitlines() if line.strip()]
    shares = {own: sum(own in line for line in lines) / max(len(lines), 1) for own in SEPARATORS} | {" ": 0.49}
    separator = max(shares, key=shares.__getitem__)
    if separator == " " and '"' not in whole:
        whole = PATH_AND_NAME.sub(lambda own: f'"{own[1]}"' + (f' "{own[2]}"' if own[2] else ""), whole)
    reader = csv.reader(io.StringIO(whole, newline=""), delimiter=separator, skipinitialspace=True)
    try:
        yield from ((reader.line_num, row) for row in reader)
    except csv.Error as error:
        raise DataError(f"line {reader.line_num} of {name} cannot be read ({error}); check its quotes") from None


def _json_rows(whole: str, name: str) -> Iterator[Row]:
    header: list[str] = []
    for number, line in enumerate(whole.split("\n"), 1):
        try:
            record = dict(json.loads(line.strip() or "{}"))
        except (ValueError, TypeError, RecursionError):
            raise DataError(f"line {number} of {name} is not a JSON object; mend or remove it") from None
        if not header:
            yield number, (header := list(map(str, record)))
        yield number, ["" if record.get(key) is None else str(record[key]) for key in header]


def matching_lines(content: bytes, name: str, pattern: str, example: str) -> list[tuple[str, ...]]:
    """The groups of `pattern` in each line. Blank lines and comments are passed over; any other is refused."""
    found = []
    for number, line in enumerate(text(content, name).splitlines(), 1):
        # A spreadsheet quotes cells, and pads rows with empty ones.
        line = line.replace('"', "").strip(" \t,;\xa0")
        if not line or line.startswith("#"):
            continue
        if not (match := re.fullmatch(pattern, line)):
            raise DataError(f"line {number} of {name} is {line[:60]!r}, where one like {example!r} is expected")
        found.append(match.groups())
    return found


def matlab(content: bytes, name: str, variable: str) -> Any:
    """A variable of a .mat file, with structures as dictionaries."""
    from scipy.io import loadmat, matlab  # slow to import, and few layouts need it

    try:
        return loadmat(io.BytesIO(content), simplify_cells=True)[variable]
    except (KeyError, ValueError, OSError, IndexError, matlab.MatReadError):
        raise DataError(f"{name} is damaged, or has no variable {variable!r}; download it again") from None
