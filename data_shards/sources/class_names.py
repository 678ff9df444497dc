"""Names for classes that a source only numbers."""

import json
import re
from collections.abc import Sequence

from data_shards import storage
from data_shards.errors import DataError
from data_shards.manifest import MOST_CLASSES, MOST_MANIFEST_BYTES
from data_shards.sources import label_files
from data_shards.sources.source import class_name, is_number, some, suffix

IMAGENET = "imagenet"


def numbered(largest: int, where: str) -> tuple[str, ...]:
    if largest >= MOST_CLASSES:
        raise DataError(
            f"{where} has the label {largest}, over the limit of {MOST_CLASSES:,} classes; number the classes from 0"
        )
    return tuple(map(str, range(largest + 1)))


def content(given: str) -> bytes:
    """Of the file that `--classes` names."""
    return b"" if given == IMAGENET else storage.read(storage.absolute(given), 0, MOST_MANIFEST_BYTES)


def rename(classes: Sequence[str], given: str) -> tuple[tuple[str, ...], list[int]]:
    """All the classes that `given` names, and the place among them of each of the numbered `classes`."""
    names, explicit = (_imagenet(), True) if given == IMAGENET else _listed(given)
    if not all(map(is_number, classes)):
        if set(classes) <= set(names.values()):  # ImageNet-A, -R and -Sketch have their names already
            return tuple(classes), list(range(len(classes)))
        raise DataError(f"--classes names numbered classes, and these have names: {some(classes)}; leave it out")
    numbers = list(map(int, classes))
    # With a name too many, the first may be a heading. With one too few, the labels may start at 1.
    if not set(numbers) <= names.keys() or (not explicit and len(names) != max(numbers) + 1):
        raise DataError(
            f"{given} has {len(names):,} names ({some(names.values(), 3)}), and the labels run from {min(numbers)} to "
            f"{max(numbers)}; give one name for each label from 0 on, without a heading, or lines like `1,tench`"
        )
    places = {number: place for place, number in enumerate(sorted(names))}
    return tuple(names[number] for number in places), [places[number] for number in numbers]


def _imagenet() -> dict[int, str]:
    from timm.data import ImageNetInfo  # slow to import

    return dict(enumerate(ImageNetInfo().label_names()))


def _listed(file: str) -> tuple[dict[int, str], bool]:
    """Number -> name, and whether the file gives the numbers."""
    lines = (
        _json_lines(file)
        if suffix(file) == ".json"
        else [line for (line,) in label_files.matching_lines(content(file), file, "(.+)", "tench")]
    )
    pairs = [re.fullmatch(r"(\d{1,9})\s*[\s,;:]\s*(.+)", line) for line in lines]
    # Where the lines are numbered, one that is not can only be a heading.
    explicit = (
        len(lines) > 1 and all(pairs[1:]) and len({int(own[1]) for own in pairs if own}) >= len(lines) - (not pairs[0])
    )
    names = {int(own[1]): own[2] for own in pairs if own} if explicit else dict(enumerate(lines))
    if all(re.match(r"n\d{8}\b", name) for name in names.values()):  # a synset, and then its English
        names = {number: name[:9] for number, name in names.items()}
    if not 0 < len(set(names.values())) == len(names) <= MOST_CLASSES:
        raise DataError(
            f"{file} should name up to {MOST_CLASSES:,} different classes, one a line, in the labels' order"
        )
    return {number: class_name(name) for number, name in names.items()}, explicit


def _json_lines(file: str) -> list[str]:
    try:
        found = json.loads(label_files.text(content(file), file))
        pairs = found.items() if isinstance(found, dict) else enumerate(found)
        return [f"{int(number)},{name[0] if isinstance(name, list) else name}" for number, name in pairs]
    except (ValueError, TypeError, IndexError, RecursionError):
        raise DataError(f'{file} should hold a list of names, or an object like {{"0": "tench"}}') from None
