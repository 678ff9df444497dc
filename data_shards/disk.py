"""Local files, with the functions that `s3` has. `storage` is the way in."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from filelock import FileLock

from data_shards.errors import DataError, MissingFile

UNFINISHED = ".unfinished"  # ends the name of a file while it is being written


@contextmanager
def _request(path: str, verb: str) -> Iterator[Path]:
    try:
        yield Path(path)
    except OSError as error:
        if verb == "read" and isinstance(error, (FileNotFoundError, NotADirectoryError)):
            raise MissingFile(f"{path} does not exist") from None
        raise DataError(f"cannot {verb} {path}: {error.strerror}") from None


def pieces(path: str, start: int, length: int | None) -> Iterator[bytes]:
    with _request(path, "read") as file, file.open("rb") as opened:
        opened.seek(start)
        yield opened.read(length)


@contextmanager
def writing(path: str) -> Iterator[IO[bytes]]:
    with _request(path, "write") as file:
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_name(f".{uuid.uuid4().hex}{UNFINISHED}")
        try:
            with unfinished.open("w+b", buffering=1 << 20) as opened:
                yield opened
                opened.flush()
                os.fsync(opened.fileno())
            unfinished.replace(file)
        finally:
            unfinished.unlink(missing_ok=True)


def sizes(folder: str) -> dict[str, int]:
    found = {}
    with _request(folder, "list") as path:
        for entry in os.scandir(path) if path.is_dir() else ():
            with suppress(FileNotFoundError):  # another process has just renamed or removed it
                if entry.is_file():
                    found[entry.name] = entry.stat().st_size
    return found


def folders(folder: str) -> list[str]:
    with _request(folder, "list") as path:
        return sorted(entry.name for entry in os.scandir(path) if entry.is_dir()) if path.is_dir() else []


def walk(
    folder: str, skip: Callable[[str], bool], prefix: str = "", above: frozenset[str] = frozenset()
) -> Iterator[tuple[str, int, str]]:
    with _request(folder, "list") as path:
        real = os.path.realpath(path)
        if real in above or not path.is_dir():  # the first is a link back to a folder that holds it
            return
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            if skip(entry.name):
                continue
            if entry.is_dir():
                yield from walk(entry.path, skip, f"{prefix}{entry.name}/", above | {real})
            else:
                status = entry.stat(follow_symlinks=entry.is_file())
                yield prefix + entry.name, status.st_size, f"{status.st_size}-{status.st_mtime_ns}"


def stamp(path: str) -> str:
    with _request(path, "read") as file:
        status = file.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


def remove(path: str) -> None:
    with _request(path, "remove") as file:
        file.unlink(missing_ok=True)


def write_if_unchanged(path: str, content: bytes, expected: bytes | None) -> None:
    with _request(path, "write") as file, FileLock(file.with_name(f".{file.name}.lock")):
        if (file.read_bytes() if file.exists() else None) == expected:
            with writing(path) as opened:
                opened.write(content)
