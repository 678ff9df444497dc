"""What every reader gives, and the listing of files that they share."""

import hashlib
import os
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from data_shards import storage, voxels
from data_shards.errors import DataError
from data_shards.images import SUFFIXES
from data_shards.manifest import Kind

READ_SUFFIXES = SUFFIXES | voxels.SUFFIXES | {".txt", ".csv", ".mat", ".tar", ".gz"}


class Item(Protocol):
    """One labelled image or mesh, read by whichever process writes its shard."""

    @property
    def name(self) -> str: ...

    @property
    def label(self) -> int: ...

    def read(self) -> bytes: ...


class File(NamedTuple):
    name: str
    label: int

    def read(self) -> bytes:
        return storage.read(self.name)


@dataclass(frozen=True)
class Source:
    classes: tuple[str, ...]
    splits: dict[str, list[Item]]
    generated: bool = False
    cropped: bool = False
    kind: Kind = "images"


def is_hidden(name: str) -> bool:
    """What systems and tools leave behind in a data set."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def is_image(name: str) -> bool:
    return _suffix(name) in SUFFIXES and not any(map(is_hidden, name.removeprefix("./").split("/")))


def class_name(text: str) -> str:
    """macOS spells accents in file names another way, which must not make two classes of one."""
    return unicodedata.normalize("NFC", text.encode(errors="backslashreplace").decode())


def subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not is_hidden(path.name) and path.is_dir())


def images_in(folder: Path) -> list[str]:
    """The images directly in a folder."""
    return sorted(entry.path for entry in os.scandir(folder) if is_image(entry.name) and not entry.is_dir())


def images_under(folder: Path, suffixes: frozenset[str] = SUFFIXES) -> Iterator[str]:
    """The images at any depth, in an order that depends only on their names."""
    return (entry.path for entry in _walk(str(folder), set()) if _suffix(entry.name) in suffixes)


def fingerprint(root: Path) -> str:
    """Changes when an image, a mesh, a label file or an archive under `root` does."""
    digest = hashlib.sha256()
    for entry in _walk(str(root), set()):
        if _suffix(entry.name) in READ_SUFFIXES or entry.name.startswith("instances_"):
            status = entry.stat(follow_symlinks=entry.is_file())
            digest.update(os.fsencode(f"{entry.path}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    return digest.hexdigest()


def labelled(pairs: Iterable[tuple[Path, str]], classes: tuple[str, ...], label_file: Path) -> list[Item]:
    """Items from (image, class name) pairs that `label_file` lists."""
    labels = {name: label for label, name in enumerate(classes)}
    items: list[Item] = []
    for path, name in pairs:
        if name not in labels:
            raise DataError(f"{label_file} gives {path.name} the class {name!r}, which the class list lacks")
        items.append(File(str(path), labels[name]))
    if not items:
        raise DataError(f"{label_file} lists no images")
    if not any(Path(item.name).exists() for item in items):
        raise DataError(f"none of the images that {label_file} lists is there; the first should be {items[0].name}")
    return items


def refuse_unusable(bad: dict[str, str], skip_bad: bool) -> None:
    """No image is dropped silently: name them all, unless the user has asked to leave them out."""
    if bad and not skip_bad:
        listed = "".join(f"\n  {name}: {reason}" for name, reason in bad.items())
        raise DataError(
            f"unusable samples: {len(bad)}. Mend or remove them, or leave them out with "
            f"`pacfno shard SOURCE OUT --skip_bad`:{listed}"
        )


def _suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _walk(folder: str, above: set[str]) -> Iterator[os.DirEntry[str]]:
    real = os.path.realpath(folder)
    if real in above:  # a link back to a folder that holds it
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror}") from None
    for entry in entries:
        if not is_hidden(entry.name):
            yield from _walk(entry.path, above | {real}) if entry.is_dir() else [entry]
