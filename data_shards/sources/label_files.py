"""Label files: lines of text, and MATLAB files."""

import io
import re
from pathlib import Path
from typing import Any

from data_shards import storage
from data_shards.errors import DataError, MissingFile


def content(path: Path | str) -> bytes:
    try:
        return storage.read(str(path))
    except MissingFile:
        raise DataError(f"the labels are in {path}, which is missing; it comes with the data set") from None


def matching_lines(path: Path | str, pattern: str, example: str) -> list[tuple[str, ...]]:
    """The groups of `pattern` in each line. Blank lines and comments are passed over; any other is refused."""
    try:
        text = content(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    rows = []
    for number, line in enumerate(text.splitlines(), 1):
        # A spreadsheet quotes cells, and pads rows with empty ones.
        line = line.replace('"', "").strip(" \t,;\xa0")
        if not line or line.startswith("#"):
            continue
        if not (match := re.fullmatch(pattern, line)):
            raise DataError(f"line {number} of {path} is {line[:60]!r}, where one like {example!r} is expected")
        rows.append(match.groups())
    return rows


def matlab(path: Path, variable: str, data: bytes | None = None) -> Any:
    """A variable of a .mat file, with structures as dictionaries. `data` stands in for the file's content."""
    from scipy.io import loadmat, matlab  # slow to import, and few layouts need it

    try:
        return loadmat(io.BytesIO(data or content(path)), simplify_cells=True)[variable]
    except (KeyError, ValueError, OSError, IndexError, matlab.MatReadError):
        raise DataError(f"{path} is damaged, or has no variable {variable!r}; download it again") from None
