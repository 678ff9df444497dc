"""The one storage layer. A location is a local path or an s3:// URL, as a string."""

import io
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from data_shards import disk
from data_shards.errors import DataError


def is_remote(location: str) -> bool:
    return location.startswith("s3://")


def _backend(location: str) -> Any:
    return import_module("data_shards.s3") if is_remote(location) else disk  # boto3 is slow to import


def absolute(location: str | os.PathLike[str]) -> str:
    """The same place, named so that any process on this machine finds it."""
    location = os.fspath(location)
    if is_remote(location):
        return location.rstrip("/")
    if "://" in location or not location:
        raise DataError(f"cannot use {location!r}; give a local path or an s3:// URL")
    return str(Path(location).expanduser().resolve())


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names])


def home(*names: str) -> str:
    """Where things go when no path is given: under PACFNO_STORAGE, or ~/.pacfno."""
    return join(absolute(os.environ.get("PACFNO_STORAGE") or "~/.pacfno"), *names)


def node_folder(name: str) -> Path:
    """For what belongs to this machine alone, and may be deleted: under PACFNO_CACHE, or ~/.cache/pacfno."""
    return Path(os.environ.get("PACFNO_CACHE") or "~/.cache/pacfno").expanduser() / name


def read(location: str, start: int = 0, length: int | None = None) -> bytes:
    """A file, or a range of it. A range past the end comes back short."""
    return b"".join(_backend(location).pieces(location, start, length))


class _Ranges(io.RawIOBase):
    """Holds no descriptor or connection, so forked processes may each go on using it."""

    def __init__(self, location: str, size: int, start: int) -> None:
        self.location, self.size, self.start, self.position = location, size, start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.size)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self.size - self.position)
        data = read(self.location, self.start + self.position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def reading(location: str, size: int, start: int = 0) -> IO[bytes]:
    """`size` bytes from `start` on, as a seekable file that fetches only what is read."""
    return io.BufferedReader(_Ranges(location, size, start), 1 << 18 if is_remote(location) else 1 << 12)


@contextmanager
def fetched(location: str) -> Iterator[Path]:
    """A local file with the location's content. A copy is deleted afterwards."""
    if not is_remote(location):
        yield Path(location)
        return
    with tempfile.TemporaryDirectory(prefix="pacfno-") as folder:
        copy = Path(folder, location.rpartition("/")[2])
        with copy.open("wb") as file:
            file.writelines(_backend(location).pieces(location, 0, None))
        yield copy


def writing(location: str) -> AbstractContextManager[IO[bytes]]:
    """A file to write, which appears at the location whole or not at all."""
    return _backend(location).writing(location)


def write(location: str, content: bytes | str) -> None:
    with writing(location) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def sizes(folder: str) -> dict[str, int]:
    """The files directly in a folder, with their sizes. A missing folder has none."""
    return _backend(folder).sizes(folder)


def folders(folder: str) -> list[str]:
    """The names of the folders directly in a folder, sorted."""
    return _backend(folder).folders(folder)


def walk(folder: str, skip: Callable[[str], bool]) -> Iterable[tuple[str, int, str]]:
    """The relative path, size and stamp of each file at any depth, without the files and folders named `skip`."""
    return _backend(folder).walk(folder, skip)


def stamp(location: str) -> str:
    """Changes whenever the file does."""
    return _backend(location).stamp(location)


def remove(location: str) -> None:
    _backend(location).remove(location)


def remove_unfinished(folder: str) -> None:
    """Delete what a killed process was writing."""
    for name in sizes(folder):
        if re.fullmatch(rf"\.[0-9a-f]{{32}}{re.escape(disk.UNFINISHED)}", name):
            remove(join(folder, name))


def write_if_unchanged(location: str, content: bytes, expected: bytes | None) -> None:
    """Write only if the file holds `expected`, or for None is absent. Of several who try at once, one succeeds."""
    _backend(location).write_if_unchanged(location, content, expected)
