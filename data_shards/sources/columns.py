"""Which column of a label table or a parquet file is which. Where that is in doubt, the user is asked."""

import re
from collections.abc import Collection, Mapping, Sequence

from data_shards.errors import DataError
from data_shards.sources.source import class_name, is_number, some
from data_shards.sources.splits import SPLIT_WORDS, split_in, words

IMAGE_WORDS = frozenset({"image", "img", "file", "filename", "filepath", "filepaths", "fname", "path", "id", "name"})
LABEL_WORDS = frozenset({
    "label", "labels", "class", "classid", "classname", "cls", "category", "target", "species", "breed", "diagnosis",
    "dx",
})  # fmt: skip
SPLIT_COLUMN_WORDS = frozenset({"split", "subset", "partition"})
GROUP_WORDS = frozenset({"patient", "subject", "video", "lesion", "study", "group"})
NO_VALUE = frozenset({"", "nan", "na", "n/a", "#n/a", "null"})
TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}

Columns = Mapping[str, Sequence[str]]


def named(option: str, wanted: str, header: Sequence[str], where: str) -> str:
    """The column that an option names."""
    if column := lookup(wanted, header):
        return column
    raise DataError(f"{where} has no column {wanted!r}; give --{option} one of {some(header, 20)}")


def lookup(wanted: str, header: Sequence[str]) -> str | None:
    by_name = {name.casefold(): name for name in header} | {name: name for name in header}
    by_number = {str(number): name for number, name in enumerate(header, 1)}
    return by_name.get(wanted) or by_name.get(wanted.casefold()) or by_number.get(wanted)


def mentions(name: str, vocabulary: Collection[str]) -> bool:
    return any(word in vocabulary for word in words(name))


def labels(cells: Sequence[str]) -> list[str | None]:
    """None for an empty cell. A spreadsheet may have written 3 as 3.0."""
    cleaned = {
        cell: None if cell.lower() in NO_VALUE else re.sub(r"^(-?\d+)[.,]0+$", r"\1", _plain(cell))
        for cell in set(cells)
    }
    return [cleaned[cell] for cell in cells]


def _plain(cell: str) -> str:
    """Spaces of other kinds, and padding, cannot be seen, and must not make two classes of one."""
    return " ".join(class_name(cell).replace("\0", " ").split())


def split_labels(cell: str) -> list[str]:
    return re.split(r"\s*[;,| ]\s*", cell)


def same_class(label: str | None) -> str | None:
    """Equal for 3 in a table and the folder 00003."""
    return label and (str(int(label)) if is_number(label) else label)


def label_column(columns: Columns, where: str) -> str | None:
    """The one whose name says so. Of several that say the same, as a number and a name do, it is the name."""
    likely = [name for name in columns if mentions(name, LABEL_WORDS)]
    plain = {name: set(words(name)) - {"id", "name", "idx", "index"} for name in likely}
    found = [name for name in likely if plain[name] <= LABEL_WORDS] or likely
    if len(found) > 1:
        distinct = len(set(zip(*(columns[name] for name in found), strict=True)))
        if any(len(set(columns[name])) != distinct for name in found):
            raise in_doubt(found, where)
    return min(found, key=lambda name: all(map(is_number, set(columns[name]))), default=None)


def in_doubt(candidates: Collection[str], where: str) -> DataError:
    return DataError(
        f"it is not clear which column of {where} has the labels; give --label_column one of {some(candidates, 20)}"
    )


def split_column(columns: Columns, where: str) -> tuple[str, list[str | None]] | None:
    """The column that assigns splits, and each row's."""
    for name, cells in columns.items():
        values, own = set(cells) - {""}, set(words(name))
        is_named = bool(own & SPLIT_COLUMN_WORDS) or own in ({"set"}, {"data", "set"}, {"dataset"}, {"fold"})
        marked = split_in(name) if own - SPLIT_WORDS.keys() <= {"is", "image", "for", "set"} else None
        if marked and values and {value.lower() for value in values} <= TRUTH.keys():
            sides = {True: marked, False: "test" if marked == "train" else "train"}
            return name, [sides[TRUTH[cell.lower()]] if cell else None for cell in cells]
        if values and len(values) < 20 and all(map(split_in, values)) and (is_named or not own & LABEL_WORDS):
            return name, list(map(split_in, cells))
        if own & SPLIT_COLUMN_WORDS and values:
            odd = min(value for value in values if not split_in(value))
            raise DataError(
                f"the column {name!r} of {where} has {odd[:40]!r}, which is no split; write train, val or test"
            )
    return None


def group_hint(header: Sequence[str], where: str) -> list[str]:
    groups = [name for name in header if mentions(name, GROUP_WORDS)]
    return [f"the column {name!r} of {where}; --group_column keeps each group on one side" for name in groups[:1]]
