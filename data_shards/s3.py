"""S3 through boto3, with the standard AWS settings. `storage` is the way in."""

import os
import random
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import IO, Any

import boto3
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from data_shards.errors import DataError, MissingFile, Unreachable

CONNECTIONS = 64
RESUMES = 10  # of one read, after its connection dropped mid-body; boto3 retries only up to the headers
DROPPED = (exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)

EXPIRED = ("ExpiredToken", "TokenRefreshRequired", "400")  # a reply to HEAD has no code but its status
LOOKUPS = 2  # for credentials, where nothing suggests that there are any; on a laptop each takes two seconds
PAUSE_SECONDS = 0.5  # at most, before the second try; it doubles with each further one
VENDOR_FILE = Path("/sys/devices/virtual/dmi/id/sys_vendor")

_creating = threading.RLock()
_had_credentials = False


class _NoCredentials(DataError):
    """An unsigned request was refused."""


class _Retriable(Unreachable):
    """A passing fault that boto3 cannot be relied on to retry."""


def _attempts() -> int:
    return int(os.environ.get("AWS_MAX_ATTEMPTS", 6))


def _client() -> Any:
    with _creating:
        return _new_client()


@cache
def _new_client() -> Any:
    """Without credentials its requests go unsigned, which public buckets allow."""
    global _had_credentials
    session = boto3.session.Session()
    signed = session.get_credentials() is not None
    _had_credentials |= signed
    # A loader makes many requests a second, all of one form, so boto3 need not check each one's parameters.
    config = Config(
        parameter_validation=False,
        retries={"mode": "standard", "total_max_attempts": _attempts()},
        max_pool_connections=CONNECTIONS,
        connect_timeout=10,
        read_timeout=30,
    )
    if signed:
        return session.client("s3", config=config)
    return session.client("s3", config=config.merge(Config(signature_version=UNSIGNED)))


def reconnect() -> None:
    """Forget the client. A forked process must not share its parent's connections."""
    global _creating
    _creating = threading.RLock()
    _new_client.cache_clear()


os.register_at_fork(after_in_child=reconnect)


def _expects_credentials() -> bool:
    """Whether finding none is more likely a missed lookup than a machine without any."""
    if _had_credentials or os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return _had_credentials
    with suppress(OSError):
        if VENDOR_FILE.read_text().startswith("Amazon EC2"):
            return True
    return "AWS_EC2_METADATA_SERVICE_ENDPOINT" in os.environ


def _call(url: str, request: Callable[[Any, dict[str, str]], Any]) -> Any:
    """`request(client, arguments that name the object)`. Each retry looks credentials up anew."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    for attempt in count(1):
        client = None
        try:
            with _translated(url):
                client = _client()
            with _translated(url, signed=client.meta.config.signature_version is not UNSIGNED):
                return request(client, {"Bucket": bucket, "Key": key})
        except (_Retriable, _NoCredentials) as error:
            if attempt >= (_attempts() if isinstance(error, _Retriable) else LOOKUPS):
                raise
        time.sleep(random.SystemRandom().uniform(0.5, 1) * min(PAUSE_SECONDS * 2 ** (attempt - 1), 20))
        with _creating:
            if _new_client.cache_info().currsize and _new_client() is client:  # or another thread has renewed it
                _new_client.cache_clear()


@contextmanager
def _translated(url: str, signed: bool = True) -> Iterator[None]:
    """Turns boto3's errors into ours."""
    try:
        yield
    except exceptions.ClientError as error:
        raise _refusal(url, error, signed) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise _no_credentials(url) from None
    except (exceptions.CredentialRetrievalError, exceptions.MetadataRetrievalError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "still expired" not in str(error):  # botocore has no type for that
            raise
        raise _Retriable(f"cannot renew the AWS credentials for {url} ({_line(error)}); check their source") from None
    except (exceptions.ConnectionError, *DROPPED) as error:
        raise Unreachable(f"cannot reach S3 for {url} ({error}); check the network and AWS_ENDPOINT_URL") from None
    except exceptions.BotoCoreError as error:
        raise DataError(f"cannot use {url}: {_line(error)}") from None


def _refusal(url: str, error: exceptions.ClientError, signed: bool) -> DataError:
    code, status = error.response["Error"].get("Code", ""), error.response["ResponseMetadata"]["HTTPStatusCode"]
    if code == "NoSuchBucket":
        bucket = url.removeprefix("s3://").partition("/")[0]
        return DataError(f"there is no bucket {bucket}; create it with `aws s3 mb s3://{bucket}`")
    if status == 404:
        return MissingFile(f"{url} does not exist")
    if status == 429:
        spent = error.response["ResponseMetadata"].get("RetryAttempts", 0) + 1 >= _attempts()  # newer boto3 retries it
        kind = Unreachable if spent else _Retriable
        return kind(f"S3 is limiting the rate of requests for {url}; use fewer loader processes, or a cache")
    if signed and code in EXPIRED:
        return _Retriable(f"S3 takes the AWS credentials for {url} as expired ({code}); renew them")
    if not signed and status in (401, 403):
        return _no_credentials(url)
    if status in (401, 403) or "Token" in code:
        return DataError(f"S3 refused the credentials for {url} ({code}); check them and their rights")
    return (Unreachable if status >= 500 else DataError)(f"S3 failed on {url}: {error}")


def _no_credentials(url: str) -> DataError:
    if _expects_credentials():
        return _Retriable(f"found no AWS credentials for {url}; check the instance's role and its metadata service")
    return _NoCredentials(f"there are no AWS credentials for {url}; run `aws configure` or set AWS_PROFILE")


def _line(error: Exception) -> str:
    return " ".join(str(error).split())


def pieces(url: str, start: int, length: int | None) -> Iterator[bytes]:
    last = "" if length is None else start + length - 1
    same_version: dict[str, str] = {}
    for resume in range(RESUMES + 1):
        if not (reply := _call(url, partial(_get, Range=f"bytes={start}-{last}", **same_version))):
            return
        same_version = {"IfMatch": reply["ETag"]}
        with _translated(url):
            try:
                for piece in reply["Body"].iter_chunks(1 << 20):
                    start += len(piece)
                    yield piece
                return
            except DROPPED:
                if resume == RESUMES:
                    raise
        time.sleep(0.02 * resume**2)


def _get(client: Any, name: dict[str, str], /, **arguments: str) -> Any:
    try:
        return client.get_object(**name, **arguments)
    except exceptions.ClientError as error:
        if error.response["Error"].get("Code") == "InvalidRange":  # past the end, as a file gives nothing
            return None
        raise


@contextmanager
def writing(url: str) -> Iterator[IO[bytes]]:
    def upload(client: Any, name: dict[str, str]) -> None:
        with os.fdopen(file.fileno(), "rb", closefd=False) as content:  # boto3 closes what it is given
            content.seek(0)
            client.upload_fileobj(content, **name)

    with tempfile.TemporaryFile() as file:
        yield file
        file.flush()
        _call(url, upload)


def _listing(folder: str, part: str) -> list[dict[str, Any]]:
    def items(client: Any, name: dict[str, str]) -> list[dict[str, Any]]:
        paginator = client.get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=name["Bucket"], Prefix=name["Key"], Delimiter="/")
        return [item for page in pages for item in page.get(part, ())]

    return _call(folder.rstrip("/") + "/", items)


def sizes(folder: str) -> dict[str, int]:
    return {name: item["Size"] for item in _listing(folder, "Contents") if (name := item["Key"].rpartition("/")[2])}


def folders(folder: str) -> list[str]:
    return [name for item in _listing(folder, "CommonPrefixes") if (name := item["Prefix"].split("/")[-2])]


def walk(folder: str, skip: Callable[[str], bool]) -> list[tuple[str, int, str]]:
    def files(client: Any, name: dict[str, str]) -> list[tuple[str, int, str]]:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=name["Bucket"], Prefix=name["Key"])
        items = (item for page in pages for item in page.get("Contents", ()))
        return [(item["Key"].removeprefix(name["Key"]), item["Size"], item["ETag"]) for item in items]

    found = _call(folder.rstrip("/") + "/", files)
    return [file for file in found if all(part and not skip(part) for part in file[0].split("/"))]


def stamp(url: str) -> str:
    return str(_call(url, lambda client, name: client.head_object(**name))["ETag"])


def remove(url: str) -> None:
    _call(url, lambda client, name: client.delete_object(**name))


def write_if_unchanged(url: str, content: bytes, expected: bytes | None) -> None:
    def put(client: Any, name: dict[str, str]) -> None:
        condition = {"IfNoneMatch": "*"}
        if expected is not None:
            reply = client.get_object(**name)
            if reply["Body"].read() != expected:
                return
            condition = {"IfMatch": reply["ETag"]}
        try:
            client.put_object(**name, **condition, Body=content)
        except exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (409, 412):  # another writer was first
                raise

    with suppress(MissingFile):
        _call(url, put)
