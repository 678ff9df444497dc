"""Parquet files with an image in each row, as Hugging Face publishes them. They are streamed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from data_shards import storage
from data_shards.errors import DataError
from data_shards.options import SourceOptions
from data_shards.sources import class_names, columns
from data_shards.sources.archives import File, check_expansion
from data_shards.sources.source import Item, Source, counted, folder_of, is_number, label_numbers, some, stem
from data_shards.sources.splits import split_along, split_in
from data_shards.sources.tree import Tree

ROWS_AT_ONCE = 16
LEAST_ROW_BYTES = 8  # a file with more rows than it has room for holds no images


class Cell(NamedTuple):
    file: File
    column: str
    row_group: int
    row: int

    def read(self) -> bytes:
        with _readable(self.file.location):
            value = _cursor(self.file, self.column).at(self.row_group, self.row)
        if not (content := value["bytes"] if isinstance(value, dict) else value):
            raise DataError("its row holds no image")
        return content


class _Cursor:
    """A process gets its rows in rising order, so it decodes each row group once, however large that is."""

    def __init__(self, file: File, column: str) -> None:
        self.file, self.column, self.row_group, self.first = _opened(file), column, -1, 0

    def at(self, row_group: int, row: int) -> bytes | dict | None:
        if row_group != self.row_group or row < self.first:
            self.batches = self.file.iter_batches(ROWS_AT_ONCE, [row_group], [self.column], use_threads=False)
            self.row_group, self.first, self.batch = row_group, 0, next(self.batches)
        while row >= self.first + len(self.batch):
            self.first += len(self.batch)
            self.batch = next(self.batches)
        return self.batch.column(0)[row - self.first].as_py()


_cursor = lru_cache(maxsize=1)(_Cursor)


class _Row(NamedTuple):
    split: str
    name: str
    label: str | None
    cell: Cell
    group: str


def read(tree: Tree, options: SourceOptions) -> Source:
    paths = tree.ending([".parquet"])
    if "train" in map(_split_of, paths):  # then one such as "extra" is a split of another kind
        paths = list(filter(_split_of, paths))
    _check_one_set(tree, paths)
    rows: list[_Row] = []
    declared: set[tuple[str, ...]] = set()
    unused = []
    for path in paths:
        with _readable(tree.name(path)):
            own, names = _read_file(tree, path, options)
        rows += (labelled := [row for row in own if row.label is not None])
        if labelled:
            declared.add(names)
            tree.used[path] = None
        if labelled and len(labelled) < len(own):
            unused.append(f"{counted(len(own) - len(labelled), 'unlabelled row')} of {path}")
        elif not labelled:
            tree.unlabelled[path] = len(own)
    if not rows:
        raise DataError(f"no image in {tree.location} has a label; name the column of labels with --label_column")
    if len(declared) > 1:
        raise DataError(f"the parquet files of {tree.location} name different classes; give one data set's")
    classes, labels = _classes({row.label or "" for row in rows}, declared.pop(), tree.location, options)
    splits: dict[str, list[Item]] = {}
    for row in rows:
        splits.setdefault(row.split, []).append(Item(row.name, labels[row.label or ""], row.cell, row.group))
    return Source(classes, splits, declared=all(map(is_number, labels)), streamed=True, unused=tuple(unused))


def _split_of(path: str) -> str | None:
    return split_in(stem(path)) or split_along(folder_of(path))


def _check_one_set(tree: Tree, paths: list[str]) -> None:
    """A repository may hold several configurations, such as the same images at three sizes."""
    holders = {"/".join(part for part in folder_of(path).split("/") if not split_in(part)) for path in paths}
    if len(holders) != 1:
        found = f"parquet files in several folders, {some(sorted(holders))}" if paths else "no parquet files"
        raise DataError(f"{tree.location} holds {found}; give the folder of one data set")


def _read_file(tree: Tree, path: str, options: SourceOptions) -> tuple[list[_Row], tuple[str, ...]]:
    """The rows, and the class names in the schema."""
    file, where, split = tree.plain(path), tree.name(path), _split_of(path) or "train"
    parquet = _opened(file)
    groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
    check_expansion(sum(group.total_byte_size for group in groups), file.size, where)
    if sum(group.num_rows for group in groups) * LEAST_ROW_BYTES > file.size:
        raise DataError(f"{where} has more rows than room for their images; give a data set's own parquet files")
    schema = parquet.schema_arrow
    image, named = _image_column(schema, where, options), _class_names(schema)
    plain = [own.name for own in schema if not pa.types.is_nested(own.type) and not _holds_bytes(own.type)]
    cells = {name: _text(parquet, name) for name in plain}
    group = options.group_column and cells.pop(
        columns.named("group_column", options.group_column, schema.names, where), None
    )
    # A competition's test split has the other columns alone.
    has_labels = split != "test" or named or any(columns.mentions(name, columns.LABEL_WORDS) for name in cells)
    asked = columns.lookup(options.label_column or "", schema.names)
    label = _label_column(cells, schema, named, where, options) if has_labels or asked else None
    labels = columns.labels(cells.pop(label)) if label else [None] * parquet.metadata.num_rows
    _, splits = columns.split_column(cells, where) or ("", None)
    has_paths = pa.types.is_struct(kind := schema.field(image).type) and kind.get_field_index("path") >= 0
    names = _text(parquet, f"{image}.path") if has_paths else None
    places = ((number, row) for number, own in enumerate(groups) for row in range(own.num_rows))
    rows = [
        _Row(
            (splits and splits[at]) or split,
            f"{path}:{at}" + (f":{names[at]}" if names and names[at] else ""),
            None if labels[at] == "-1" and (label in named or split == "test") else labels[at],
            Cell(file, image, *place),
            group[at] if group else "",
        )
        for at, place in enumerate(places)
    ]
    return rows, named.get(label or "", ())


def _text(parquet: pq.ParquetFile, column: str) -> list[str]:
    values = parquet.read([column], use_threads=False).flatten().column(0).to_pylist()
    return ["" if value is None else str(value).strip() for value in values]


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _image_column(schema: pa.Schema, where: str, options: SourceOptions) -> str:
    found = [own.name for own in schema if _holds_bytes(own.type)]
    if not found:
        raise DataError(f"no column of {where} holds images; if it labels image files, save it as CSV beside them")
    wanted = columns.lookup(options.image_column, schema.names) if options.image_column else found[0]
    if wanted not in found or (len(found) > 1 and not options.image_column):
        raise DataError(
            f"it is not clear which column of {where} has the images; give --image_column one of {some(found)}"
        )
    return str(wanted)


def _class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """Column -> the names of its ClassLabel."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: tuple(map(str, own["names"])) for name, own in features.items() if "names" in own}
    return {}


def _label_column(
    cells: columns.Columns, schema: pa.Schema, named: dict[str, tuple[str, ...]], where: str, options: SourceOptions
) -> str | None:
    if options.label_column:
        column = columns.lookup(options.label_column, schema.names) or ""
        return column if column in cells else columns.named("label_column", options.label_column, list(cells), where)
    candidates = {name: own for name, own in cells.items() if name in named} or cells
    if found := columns.label_column(candidates, where):
        return found
    if len(candidates) > 1:
        raise columns.in_doubt(candidates, where)
    return next(iter(candidates), None)


def _classes(
    found: set[str], names: tuple[str, ...], where: str, options: SourceOptions
) -> tuple[tuple[str, ...], dict[str, int]]:
    """The classes, and each label's number among them."""
    if not all(map(is_number, found)):
        return (classes := tuple(sorted(found))), label_numbers(classes)
    labels = {label: int(label) for label in found}
    numbers = class_names.numbered(max(labels.values()), where)
    if names and (len(names) < len(numbers) or (len(set(names)) < len(names) and not options.classes)):
        raise DataError(f"the schema in {where} has no name of its own for each class; name them with --classes")
    return (class_names.numbered(len(names) - 1, where) if options.classes else names) if names else numbers, labels


def _opened(file: File) -> pq.ParquetFile:
    whole = not storage.is_remote(file.location) and not file.start
    return pq.ParquetFile(file.location if whole else file.open(), buffer_size=1 << 20, pre_buffer=False)


@contextmanager
def _readable(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, StopIteration):
        raise DataError(f"{name} is cut short, damaged or only a Git LFS pointer; download it again") from None
