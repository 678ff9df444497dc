"""One label table: finds its header and its column of images, wherever they are."""

from collections import Counter
from dataclasses import dataclass

from data_shards.errors import DataError
from data_shards.options import SourceOptions
from data_shards.sources import columns, label_files
from data_shards.sources.finder import Finder, has_image_suffix, key
from data_shards.sources.label_files import Row
from data_shards.sources.source import folder_of, is_number, some, stem
from data_shards.sources.splits import split_along, split_in

HEADER_WORDS = columns.IMAGE_WORDS | columns.LABEL_WORDS
MOST_TITLE_ROWS = 50


@dataclass
class Table:
    path: str
    name: str  # for messages
    has_header: bool
    header: list[str]  # without one, the columns' numbers
    ids: list[str]  # the cells that name images
    columns: dict[str, list[str]]  # the others

    @property
    def split(self) -> str | None:
        return split_in(stem(self.path)) or split_along(folder_of(self.path))


def parse(content: bytes, path: str, name: str, finder: Finder, options: SourceOptions) -> Table | None:
    """None if no column names the images."""
    rows = label_files.rows(content, name)
    width = max((len(cells) for _, cells in rows), default=0)
    if width * len(rows) > 4 * len(content) + 1000:  # one very long row among many short ones is no table
        return None
    for _, cells in rows:
        cells += [""] * (width - len(cells))
    hits = [len({key(cells[at]) for _, cells in rows} & finder.by_key.keys()) for at in range(width)]
    if not any(hits):
        return None
    heading = _header_row(rows, hits.index(max(hits)), finder)
    header = _header(rows[heading][1] if heading is not None else [""] * width)
    body = _body(rows, heading, name)
    found = {own: [cells[at] for _, cells in body] for at, own in enumerate(header)}
    if options.image_column:
        column = columns.lookup(options.image_column, header)
    else:
        column = _image_column(found, finder, bool(split_in(stem(path))), name)
    if column is None:
        return None
    others = {
        own: cells
        for own, cells in found.items()
        if own != column and (any(cells) or columns.mentions(own, columns.LABEL_WORDS))
    }
    return Table(path, name, heading is not None, header, found[column], others)


def _filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")


def _header_row(rows: list[Row], image_column: int, finder: Finder) -> int | None:
    """Of the rows above the first image, the last that has a column's usual name, or else no id's digits."""
    first = next(at for at, (_, cells) in enumerate(rows) if key(cells[image_column]) in finder.by_key)
    above = [
        (at, cells)
        for at, (_, cells) in enumerate(rows[: min(first, MOST_TITLE_ROWS)])
        if _filled(cells) >= max(_filled(rows[first][1]) - 1, min(_filled(rows[first][1]), 2))
        and not any(map(has_image_suffix, cells))
        and not any(character.isdigit() for character in cells[image_column])
    ]
    usual = [at for at, cells in above if any(columns.mentions(cell, HEADER_WORDS) for cell in cells)]
    return usual[-1] if usual else above[0][0] if above else None


def _header(cells: list[str]) -> list[str]:
    counts = Counter(cells)
    cells = [cell.lstrip("# ") for cell in cells]
    return [f"{cell} {n}".strip() if not cell or counts[cell] > 1 else cell for n, cell in enumerate(cells, 1)]


def _body(rows: list[Row], heading: int | None, name: str) -> list[Row]:
    """Without titles, comments and repeats of the header."""
    header = rows[heading][1] if heading is not None else None
    body = [row for row in rows[0 if heading is None else heading + 1 :] if row[1] != header]
    body = [(line, cells) for line, cells in body if not cells[0].startswith("# ")]
    if header is None:
        while len(body) > 1 and _filled(body[0][1]) == 1 < _filled(body[1][1]):
            del body[0]
        return body
    width = max(at for at, cell in enumerate(header, 1) if cell)
    for line, cells in body:
        if any(cells[width:]):
            raise DataError(f"line {line} of {name} has more cells than the header; quote those that hold a separator")
    return body


def _image_column(found: dict[str, list[str]], finder: Finder, is_split: bool, name: str) -> str | None:
    scores = {}
    for own, cells in found.items():
        hits = {cell for cell in set(cells) if key(cell) in finder.by_key}
        with_suffix, is_named = any(map(has_image_suffix, hits)), columns.mentions(own, columns.IMAGE_WORDS)
        if not hits or (not with_suffix and 2 * len(hits) < min(len(cells), len(finder.by_key))):
            continue
        # Row numbers and labels look like the names of images that are numbered.
        numbers = all(map(is_number, hits))
        if numbers and (
            columns.mentions(own, columns.LABEL_WORDS)
            or not (is_named or is_split or 2 * len(hits) > len(finder.images))
        ):
            continue
        says_image = columns.mentions(own, columns.IMAGE_WORDS - {"id", "name"})
        scores[own] = (
            with_suffix,
            not numbers,
            numbers and says_image,
            numbers and is_named,
            len(hits),
            any("/" in hit for hit in hits),
        )
    best = [own for own, score in scores.items() if score == max(scores.values())]
    if len({tuple(map(key, found[own])) for own in best}) > 1:
        raise DataError(
            f"it is not clear which column of {name} names the images; give --image_column one of {some(best)}"
        )
    return best[0] if best else None
