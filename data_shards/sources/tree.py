"""The files of a source, listed once, whether they lie in a folder, on S3 or in archives. Readers see only this."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

from braceexpand import braceexpand

from data_shards import images, storage
from data_shards.errors import DataError, MissingFile
from data_shards.sources import archives
from data_shards.sources.archives import File, Zipped
from data_shards.sources.source import Fault, Item, folder_of, is_hidden, printable, suffix


class Tree:
    """Paths are relative, with forward slashes, and in the order of a walk by name."""

    def __init__(self, location: str, files: dict[str, File | Zipped], scratch: ExitStack) -> None:
        self.location, self.files, self.scratch = location, files, scratch
        self.used: dict[str, None] = {}  # the label files that were read, in order
        self.unlabelled: dict[str, int] = {}  # files of images that have no labels, with their counts

    def __contains__(self, path: str) -> bool:
        """Whether there is such a file or folder."""
        return path in self.files or path in self.folders

    @cached_property
    def folders(self) -> set[str]:
        direct = {path.rpartition("/")[0] for path in self.files}
        return {"/".join(parts[:n]) for own in direct for parts in [own.split("/")] for n in range(1, len(parts) + 1)}

    @cached_property
    def images(self) -> list[str]:
        return self.ending(images.SUFFIXES)

    def ending(self, suffixes: Iterable[str]) -> list[str]:
        endings = tuple(suffixes)
        return [path for path in self.files if path.lower().endswith(endings)]

    def root(self, markers: Iterable[str]) -> str | None:
        """The folder that holds any of `markers`: the top, or one that the top merely wraps."""
        root = ""
        while not any(root + marker in self for marker in markers):
            inner = [own for own in self.folders if own and folder_of(own) == root]
            if len(inner) != 1:
                return None
            root = f"{inner[0]}/"
        return root

    def name(self, path: str) -> str:
        """For messages."""
        if isinstance(file := self.files.get(path), File) and file.location in (self.location, path):
            return file.location if not file.start else storage.join(self.location, path)
        return printable(storage.join(self.location, path).rstrip("/"))

    def peek(self, path: str) -> bytes:
        if path not in self.files:
            raise DataError(f"the labels are in {self.name(path)}, which is missing; it comes with the data set")
        try:
            return self.files[path].read()
        except DataError as error:
            raise type(error)(f"{self.name(path)}: {error}") from None

    def read(self, path: str) -> bytes:
        """A label file, which then counts as used."""
        self.used[path] = None
        return self.peek(path)

    def note_read(self, location: str) -> None:
        """A file that an option names may lie in the source."""
        if (path := storage.absolute(location).removeprefix(f"{self.location}/")) in self.files:
            self.used[path] = None

    def item(self, path: str, label: int, group: str = "") -> Item:
        return Item(path, label, self.files.get(path) or Fault("it is listed, and is not there"), group)

    def plain(self, path: str) -> File:
        """A file that can be read at any place. If it is compressed, that is a temporary copy."""
        content = self.files[path]
        if isinstance(content, File) and archives.archive_suffix(path) not in archives.DECOMPRESSORS:
            return content
        copy = Path(self.scratch.enter_context(tempfile.TemporaryDirectory(prefix="pacfno-")), "plain")
        try:
            with copy.open("wb") as file:
                file.writelines(archives.plain_pieces(content, self.name(path)))
        except OSError as error:
            raise DataError(f"cannot unpack {self.name(path)}: {error.strerror}; set TMPDIR to a larger disk") from None
        return File(str(copy), copy.stat().st_size)

    def unpacked(self, paths: Iterable[str]) -> "Tree":
        """With each of these archives as a folder of its name or, if it is all that the user gave, as the top."""
        files = dict(self.files)
        for path in paths:
            ending = archives.archive_suffix(path) or ""
            contents = archives.zip_contents if ending == ".zip" else archives.tar_contents
            folder = "" if self.name(path) == self.location else f"{path[: -len(ending)]}/"
            found = contents(self.plain(path), self.name(path))
            if all(inner.startswith(folder[len(folder_of(path)) :]) for inner in found):  # it brings that folder
                folder = folder_of(path)
            del files[path]
            files |= {folder + inner: own for inner, own in found.items()}
        return Tree(self.location, _in_order(files), self.scratch)


class Listing:
    """What lies at a location, before any file is opened. It is enough to know a source again."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.is_pattern = location.endswith((".tar", "}")) and "{" in location and not os.path.exists(location)  # noqa: PTH110
        self.entries = _expanded(location) if self.is_pattern else _listed(location)  # path -> (file, stamp)

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for file, stamp in self.entries.values():
            digest.update(os.fsencode(f"{file.location}\0{stamp}\0"))
        return digest.hexdigest()

    @contextmanager
    def opened(self) -> Iterator[Tree]:
        with ExitStack() as scratch:
            scratch.callback(archives.open_zip.cache_clear)
            yield Tree(self.location, {path: file for path, (file, _) in self.entries.items()}, scratch)


def _listed(location: str) -> dict[str, tuple[File, str]]:
    found = {
        path: (File(storage.join(location, path), size), stamp)
        for path, size, stamp in storage.walk(location, is_hidden)
    }
    if found or Path(location).is_dir():
        return _in_order(found)
    folder, _, name = location.rpartition("/")
    if folder == "s3:/" or name not in (sizes := storage.sizes(folder or "/")):
        if storage.is_remote(location):
            raise MissingFile(f"there is no shard set, and no other data, at {location}; write one with `pacfno shard`")
        raise MissingFile(f"{location} does not exist; give a shard set, a data set's folder or archive, or demo")
    if not archives.archive_suffix(name) and suffix(name) != ".parquet":
        raise DataError(
            f"{location} is no folder, zip, tar or parquet file; give the folder that holds the images and their "
            "labels or, if it is another kind of archive, unpack it"
        )
    return {name: (File(location, sizes[name]), storage.stamp(location))}


def _expanded(pattern: str) -> dict[str, tuple[File, str]]:
    """Shards go by their full locations here."""
    found: dict[str, tuple[File, str]] = {}
    sizes: dict[str, dict[str, int]] = {}
    try:
        for location in braceexpand(pattern):
            folder, _, name = location.rpartition("/")
            if name not in (sizes.get(folder) or sizes.setdefault(folder, storage.sizes(folder))):
                raise MissingFile(f"{location} does not exist; make the pattern name only shards that do")
            found[location] = (File(location, sizes[folder][name]), storage.stamp(location))
    except ValueError:
        raise DataError(f"the braces in {pattern} do not match; write them like train-{{000..127}}.tar") from None
    return found


def _in_order(files: dict) -> dict:
    return {path: files[path] for path in sorted(files, key=lambda path: path.replace("/", "\0"))}
