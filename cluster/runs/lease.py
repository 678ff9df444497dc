"""One command at a time writes to a run folder: the one that `lease.json` names.

The holder renews it every few seconds. No clocks are compared: a newcomer watches the file, and takes it over by
a conditional write if it stays unchanged. Whoever writes to the folder first checks that the lease is still theirs.
"""

import json
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from cluster.errors import RunError
from data_shards import storage
from data_shards.errors import DataError, MissingFile

LEASE = "lease.json"
RENEW_SECONDS = 3
EXPIRY_SECONDS = 20
RELEASE_SECONDS = 3


@dataclass(frozen=True)
class Lease:
    """Plain data, so that workers can check it too."""

    folder: str
    holder: str

    @property
    def file(self) -> str:
        return storage.join(self.folder, LEASE)

    def check(self) -> bytes:
        """The file's content, unless the lease has been lost."""
        content = _read(self.file)
        if content is None or _fields(content).get("holder") != self.holder:
            raise RunError(
                f"another command has taken over {self.folder}, or it was deleted, so this one has stopped writing"
            )
        return content

    def _write(self, replaced: bytes | None) -> None:
        fields = {"holder": self.holder, "host": socket.gethostname(), "renewed": time.time()}
        storage.write_if_unchanged(self.file, json.dumps(fields).encode(), replaced)


@contextmanager
def hold_lease(folder: str, note: Callable[[str], None]) -> Iterator[Lease]:
    lease, released = Lease(folder, uuid.uuid4().hex), threading.Event()
    renewing = threading.Thread(target=_renew, args=(lease, released), daemon=True)
    try:
        with FileLock(_local_lock(lease.holder)):
            _acquire(lease, note)
            renewing.start()
            try:
                yield lease
            finally:
                released.set()
                renewing.join(RELEASE_SECONDS)  # if storage is down, the lease expires by itself
    finally:
        _local_lock(lease.holder).unlink(missing_ok=True)


def _acquire(lease: Lease, note: Callable[[str], None]) -> None:
    seen = _read(lease.file)
    fields = _fields(seen) if seen else {}
    if seen is not None and "holder" not in fields:
        raise RunError(f"{lease.file} is damaged, or is not pacfno's; delete it, or choose another --out")
    busy = RunError(
        f"another command, on {fields.get('host', 'some machine')}, is using {lease.folder}; "
        "wait for it to end, or choose another --out"
    )
    if seen and not _died_here(fields["holder"]):
        note(f"Another command held {lease.folder}. Waiting up to {EXPIRY_SECONDS} s to see whether it still runs.")
        expiry = time.monotonic() + EXPIRY_SECONDS
        while seen and time.monotonic() < expiry:
            time.sleep(0.5)
            if (now := _read(lease.file)) not in (seen, None):
                raise busy
            seen = now
    lease._write(seen)
    try:
        lease.check()
    except RunError:
        raise busy from None


def _renew(lease: Lease, released: threading.Event) -> None:
    with suppress(RunError):  # displaced; the next write says so
        while not released.wait(RENEW_SECONDS):
            with suppress(DataError):  # an outage or a full disk, which the run's own writes report
                lease._write(lease.check())
        with suppress(DataError):
            lease.check()
            storage.remove(lease.file)


def _local_lock(holder: str) -> Path:
    return storage.node_folder("leases") / uuid.uuid5(uuid.NAMESPACE_OID, str(holder)).hex


def _died_here(holder: str) -> bool:
    """The system frees a dead process's lock, so on its own machine nobody has to wait for the lease to expire."""
    if not _local_lock(holder).exists():
        return False
    try:
        with FileLock(_local_lock(holder), timeout=0):
            _local_lock(holder).unlink(missing_ok=True)
    except Timeout:
        return False
    return True


def _read(file: str) -> bytes | None:
    try:
        return storage.read(file)
    except MissingFile:
        return None


def _fields(content: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads(content))
    return {}
