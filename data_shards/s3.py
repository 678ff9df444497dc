"""S3 through boto3, with the standard AWS settings. `storage` is the way in."""

import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import IO, Any

import boto3
from botocore import exceptions
from botocore.config import Config
from urllib3.exceptions import HTTPError

from data_shards.errors import DataError, MissingFile, Unreachable

CONNECTIONS = 64
RESUMES = 10  # of one read, after its connection dropped mid-body; boto3 retries only up to the headers
DROPPED = (exceptions.HTTPClientError, exceptions.IncompleteReadError, HTTPError)

_creating = threading.Lock()


def _client() -> Any:
    with _creating:
        return _new_client()


@cache
def _new_client() -> Any:
    retries = {"mode": "standard", "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 6))}
    # A loader makes many requests a second, all of one form, so boto3 need not check each one's parameters.
    config = Config(
        parameter_validation=False,
        retries=retries,
        max_pool_connections=CONNECTIONS,
        connect_timeout=10,
        read_timeout=30,
    )
    return boto3.session.Session().client("s3", config=config)


def reconnect() -> None:
    """Forget the client. A forked process must not share its parent's connections."""
    global _creating
    _creating = threading.Lock()
    _new_client.cache_clear()


os.register_at_fork(after_in_child=reconnect)


@contextmanager
def _request(url: str) -> Iterator[dict[str, str]]:
    """Gives the arguments that name an object, and turns boto3's errors into ours."""
    bucket, _, key = url.removeprefix("s3://").partition("/")
    try:
        yield {"Bucket": bucket, "Key": key}
    except exceptions.ClientError as error:
        code, status = error.response["Error"]["Code"], error.response["ResponseMetadata"]["HTTPStatusCode"]
        if code == "NoSuchBucket":
            raise DataError(f"there is no bucket {bucket}; create it with `aws s3 mb s3://{bucket}`") from None
        if status == 404:
            raise MissingFile(f"{url} does not exist") from None
        if status in (401, 403) or "Token" in code:
            raise DataError(f"S3 refused the credentials for {url} ({code}); check them and their rights") from None
        raise (Unreachable if status >= 500 else DataError)(f"S3 failed on {url}: {error}") from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise DataError(f"there are no AWS credentials for {url}; run `aws configure` or set AWS_PROFILE") from None
    except (exceptions.ConnectionError, *DROPPED) as error:
        raise Unreachable(f"cannot reach S3 for {url} ({error}); check the network and AWS_ENDPOINT_URL") from None
    except exceptions.BotoCoreError as error:
        raise DataError(f"cannot use {url}: {' '.join(str(error).split())}") from None


def pieces(url: str, start: int, length: int | None) -> Iterator[bytes]:
    last = "" if length is None else start + length - 1
    same_version: dict[str, str] = {}
    with _request(url) as name:
        for resume in range(RESUMES + 1):
            try:
                reply = _client().get_object(**name, **same_version, Range=f"bytes={start}-{last}")
            except exceptions.ClientError as error:
                if error.response["Error"]["Code"] == "InvalidRange":  # past the end, as a file gives nothing
                    return
                raise
            same_version = {"IfMatch": reply["ETag"]}
            try:
                for piece in reply["Body"].iter_chunks(1 << 20):
                    start += len(piece)
                    yield piece
                return
            except DROPPED:
                if resume == RESUMES:
                    raise
                time.sleep(0.02 * resume**2)


@contextmanager
def writing(url: str) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with _request(url) as name:
            _client().upload_fileobj(file, **name)


def _listing(folder: str, part: str) -> list[dict[str, Any]]:
    with _request(folder.rstrip("/") + "/") as name:
        paginator = _client().get_paginator("list_objects_v2")
        pages = paginator.paginate(Bucket=name["Bucket"], Prefix=name["Key"], Delimiter="/")
        return [item for page in pages for item in page.get(part, ())]


def sizes(folder: str) -> dict[str, int]:
    return {name: item["Size"] for item in _listing(folder, "Contents") if (name := item["Key"].rpartition("/")[2])}


def folders(folder: str) -> list[str]:
    return [name for item in _listing(folder, "CommonPrefixes") if (name := item["Prefix"].split("/")[-2])]


def stamp(url: str) -> str:
    with _request(url) as name:
        return str(_client().head_object(**name)["ETag"])


def remove(url: str) -> None:
    with _request(url) as name:
        _client().delete_object(**name)
