"""Zip and tar files, read in place. Only a compressed tar, which has no random access, is first made a plain one."""

import bz2
import gzip
import lzma
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import IO, Any, NamedTuple

from data_shards import storage
from data_shards.errors import DataError
from data_shards.sources.source import is_hidden

MOST_FILE_BYTES = 512 << 20
MOST_EXPANSION = 200  # of an archive, when unpacked to more than SMALL_BYTES
SMALL_BYTES = 64 << 20
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".tar.gz": gzip.open,
    ".tgz": gzip.open,
    ".tar.bz2": bz2.open,
    ".tar.xz": lzma.open,
}
SUFFIXES = (".zip", ".tar", *DECOMPRESSORS)
DAMAGE = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    gzip.BadGzipFile,
    EOFError,
    NotImplementedError,
)


class File(NamedTuple):
    """A whole file, or a member of a plain tar."""

    location: str
    size: int
    start: int = 0

    def open(self) -> IO[bytes]:
        return storage.reading(*self)

    def read(self) -> bytes:
        _check_size(self.size)
        return storage.read(self.location, self.start, self.size) if self.size else b""


class Zipped(NamedTuple):
    archive: File
    name: str
    size: int

    def open(self) -> IO[bytes]:
        return open_zip(self.archive).open(self.name)

    def read(self) -> bytes:
        _check_size(self.size)
        try:
            with self.open() as file:
                return file.read(self.size)  # with a length, so that a member cannot be larger than it says
        except DAMAGE as error:
            raise DataError(f"it is damaged in its zip ({error})") from None


def archive_suffix(path: str) -> str | None:
    return next((own for own in SUFFIXES if path.lower().endswith(own)), None)


@lru_cache(maxsize=64)
def open_zip(archive: File) -> zipfile.ZipFile:
    return zipfile.ZipFile(archive.open(), metadata_encoding="utf-8")


def zip_contents(archive: File, name: str) -> dict[str, File | Zipped]:
    try:
        listed = [member for member in open_zip(archive).infolist() if not member.is_dir()]
    except UnicodeDecodeError:
        raise DataError(f"the file names in {name} are not UTF-8; unpack it, and give the folder") from None
    except (*DAMAGE, ValueError):
        raise DataError(f"{name} is cut short, damaged or no zip; download it again") from None
    if any(own.flag_bits & 1 or own.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for own in listed):
        raise DataError(f"{name} is encrypted, or not compressed with Deflate; unpack it, and give the folder")
    check_expansion(sum(member.file_size for member in listed), archive.size, name)
    return {path: Zipped(archive, own.filename, own.file_size) for own in listed if (path := visible(own.filename))}


def tar_contents(archive: File, name: str) -> dict[str, File | Zipped]:
    contents: dict[str, File | Zipped] = {}
    for member in members(archive.open(), name):
        path = visible(member.name)
        if path and member.isfile():
            contents[path] = File(archive.location, member.size, archive.start + member.offset_data)
        elif path and (target := contents.get(visible(member.linkname) or "")):  # tar stores a hard link's bytes once
            contents[path] = target
    return contents


def members(file: IO[bytes], name: str) -> list[tarfile.TarInfo]:
    """The files of a plain tar."""
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            listed = [member for member in tar if not member.isdir()]
            # tarfile takes a cut or a bad header for the end, so look for the real end marker.
            file.seek(tar.offset)
            whole = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    except tarfile.TarError:
        whole = False
    if not whole:
        raise DataError(f"{name} is cut short, damaged or compressed; a whole, plain tar is needed")
    if odd := [own for own in listed if visible(own.name) and (own.issparse() or not (own.isfile() or own.islnk()))]:
        raise DataError(f"{name} holds a link or a sparse file, {odd[0].name!r}; unpack it, and give the folder")
    return listed


def plain_pieces(content: File | Zipped, name: str) -> Iterator[bytes]:
    """The bytes of a file that lies in a zip, or is a compressed tar."""
    decompress, size = DECOMPRESSORS.get(archive_suffix(name) or ""), 0
    try:
        with content.open() as packed, decompress(packed) if decompress else packed as file:
            while piece := file.read(1 << 20):
                check_expansion(size := size + len(piece), content.size, name)
                yield piece
    except (*DAMAGE, OSError):
        raise DataError(f"{name} is cut short or damaged; download it again") from None


def check_expansion(unpacked: int, packed: int, name: str) -> None:
    if unpacked > max(SMALL_BYTES, MOST_EXPANSION * packed):
        raise DataError(
            f"{name} unpacks to over {MOST_EXPANSION} times its size, which is the limit; "
            "if it is a data set, unpack it and give the folder"
        )


def visible(member: str) -> str | None:
    """A member's path, unless it is hidden. Nothing is ever written under it."""
    path = posixpath.normpath("/" + member.replace("\\", "/")).lstrip("/")
    return None if any(map(is_hidden, path.split("/"))) else path


def _check_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise DataError(f"it is over the limit of {MOST_FILE_BYTES >> 20} MB for a file")
