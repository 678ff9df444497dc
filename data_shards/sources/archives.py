"""Tar files read in place."""

import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from data_shards import storage
from data_shards.errors import DataError


class Member(NamedTuple):
    """An image inside an uncompressed tar."""

    archive: str
    path: str
    start: int
    size: int
    label: int

    @property
    def name(self) -> str:
        return f"{self.archive}:{self.path}"

    def read(self) -> bytes:
        return storage.read(self.archive, self.start, self.size)


def members(file: IO[bytes], name: str, start: int = 0) -> Iterator[tarfile.TarInfo]:
    """The regular files of the tar that begins at `start`. Their offsets count from the start of `file`."""
    file.seek(start)
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            listed = [member for member in tar if member.isfile()]
            # tarfile takes a cut or a bad header for the end, so look for the real end marker.
            file.seek(tar.offset)
            whole = file.read(tarfile.BLOCKSIZE) == bytes(tarfile.BLOCKSIZE)
    except tarfile.TarError:
        whole = False
    if not whole:
        raise DataError(f"{name} is cut short, damaged or compressed; a whole, plain tar is needed")
    return iter(listed)
