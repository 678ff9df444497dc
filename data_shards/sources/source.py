"""What every reader gives, and the rules for file and class names that they share."""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Protocol

from data_shards import storage
from data_shards.errors import DataError
from data_shards.images import SUFFIXES
from data_shards.manifest import Kind, Validation

MOST_LISTED = 100_000  # unusable samples in a manifest


class Content(Protocol):
    """Where a sample's bytes are. They are read by whichever process writes its shard."""

    def read(self) -> bytes: ...


class Fault(NamedTuple):
    """Raises on reading, so that the sample is listed, or skipped, with all other unusable ones."""

    reason: str

    def read(self) -> bytes:
        raise DataError(self.reason)


class Item(NamedTuple):
    name: str  # its path in the source
    label: int  # for boxes, the first object's
    content: Content
    group: str = ""
    annotation: bytes = b""  # boxes, as JSON


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    splits: dict[str, list[Item]]
    kind: Kind = "images"
    layout: str = ""
    generated: bool = False
    cropped: bool = False
    declared: bool = False  # the classes come from a list, not from the samples
    streamed: bool = False  # the items can only be read in their order
    validation: Validation = "given"
    labels_from: tuple[str, ...] = ()
    unused: tuple[str, ...] = ()


def is_hidden(name: str) -> bool:
    """What systems and tools leave behind in a data set."""
    return name.startswith(".") or name in (
        *("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found", "Thumbs.db", "desktop.ini"),
    )


def suffix(path: str) -> str:
    _, dot, ending = path.rpartition("/")[2].rpartition(".")
    return f".{ending.lower()}" if dot else ""


def stem(path: str) -> str:
    return path.rpartition("/")[2][: -len(suffix(path)) or None]


def folder_of(path: str) -> str:
    """With its closing slash, or "" at the top."""
    return path[: path.rfind("/") + 1]


def images_under(folder: Path, suffixes: frozenset[str] = SUFFIXES) -> Iterator[str]:
    """The images at any depth, in an order that depends only on their names."""
    return (str(folder / path) for path, *_ in storage.walk(str(folder), is_hidden) if suffix(path) in suffixes)


def class_name(text: str) -> str:
    """macOS spells accents in file names another way, which must not make two classes of one."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def is_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 100


def printable(text: str) -> str:
    """File names may hold line breaks and need not be valid Unicode, but JSON and terminals want better."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def some(names: Iterable[str], shown: int = 5) -> str:
    """The first few, for a message."""
    first = list(islice(names, shown + 1))
    return ", ".join([*(_quoted(printable(name[:80])) for name in first[:shown]), *["…"] * (len(first) > shown)])


def _quoted(name: str) -> str:
    return f'"{name}"' if "," in name and name[0] not in "'\"" else name


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{('es' if noun.endswith(('s', 'sh')) else 's') * (count != 1)}"


def label_numbers(classes: Sequence[str]) -> dict[str, int]:
    return {name: label for label, name in enumerate(classes)}


def refuse_unusable(bad: dict[str, str], skip_bad: bool) -> dict[str, str]:
    """No image is dropped silently: name them all, unless the user has asked to leave them out."""
    bad = dict(sorted(bad.items()))
    if bad and not skip_bad:
        listed = "".join(f"\n  {name}: {reason}" for name, reason in bad.items())
        raise DataError(
            f"unusable samples: {len(bad)}. Mend or remove them, or leave them out with "
            f"`pacfno shard SOURCE OUT --skip_bad`:{listed}"
        )
    return dict(islice(bad.items(), MOST_LISTED))
