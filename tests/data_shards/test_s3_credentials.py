"""Credentials that are missed, expire or do not exist, and throttling. The metadata service is a mock on loopback."""

import json
from contextlib import ExitStack

import boto3
import pytest

from data_shards import DataError, ShardLoader, prepare, s3, storage
from data_shards.errors import TransientError, Unreachable
from tests.faulty_s3 import MetadataService, Proxy


@pytest.fixture
def machine(bucket, s3_server, endpoint, monkeypatch):
    """Takes this process's keys away, and gives it a metadata service if `missed` is given. S3 wants a signature."""
    storage.write(f"{bucket}/file", "content")

    def become(missed=None, refuse=lambda authorization: None if authorization else 403):
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "4")
        monkeypatch.setattr(s3, "_had_credentials", False)
        monkeypatch.setattr(s3, "PAUSE_SECONDS", 0.001)
        service = stack.enter_context(MetadataService(missed))
        monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", service.url)
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false" if missed else "true")
        endpoint(stack.enter_context(Proxy(s3_server, refuse=refuse)).url)
        return service

    with ExitStack() as stack:
        yield become


REQUESTS = {
    "read": lambda url: storage.read(url) == b"content",
    "write": lambda url: storage.write(url, "new") or storage.read(url) == b"new",
    "list": lambda url: storage.sizes(url.removesuffix("/file")) == {"file": 7},
    "stamp": storage.stamp,
    "remove": lambda url: storage.remove(url) or not storage.sizes(url.removesuffix("/file")),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_missed_lookups_are_retried(bucket, machine, name):
    service = machine(lambda number: number < 4)
    assert REQUESTS[name](f"{bucket}/file") and service.lookups == 4


@pytest.mark.parametrize("name", REQUESTS)
def test_expired_credentials_are_looked_up_again(bucket, machine, name):
    service = machine(lambda number: False, lambda authorization: 400 if "KEY1/" in authorization else None)
    assert REQUESTS[name](f"{bucket}/file") and service.lookups == 2


def test_throttling_is_waited_out(bucket, machine):
    statuses = iter([429, 429])
    machine(lambda number: False, lambda authorization: next(statuses, None))
    assert storage.read(f"{bucket}/file") == b"content"


@pytest.mark.parametrize(
    ("status", "cause"), [(403, "no AWS credentials"), (400, "expired"), (429, "rate of requests")]
)
def test_retries_that_run_out_leave_an_error_that_a_run_retries(bucket, machine, monkeypatch, status, cause):
    machine(lambda number: status == 403, lambda authorization: status)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
    with pytest.raises(Unreachable, match=rf"^[^\n]*{cause}[^\n]*$"):
        storage.read(f"{bucket}/file")


def test_a_loader_process_outlives_a_missed_lookup(bucket, colours, machine):
    remote = prepare.shard(str(colours), f"{bucket}/set")
    service = machine(lambda number: number == 2)
    with ShardLoader(remote, "train", 8, [8], workers=1) as loader:
        assert len(list(loader.epoch(0))) == 6
    assert service.lookups == 3  # the parent's, and two for all of the process's threads


@pytest.mark.parametrize("name", REQUESTS)
def test_a_machine_without_credentials_is_told_so_and_not_retried(bucket, machine, name):
    machine()
    with pytest.raises(DataError, match=r"^there are no AWS credentials .* `aws configure`") as raised:
        REQUESTS[name](f"{bucket}/file")
    assert not isinstance(raised.value, TransientError)


def test_a_public_bucket_needs_no_credentials(bucket, colours, machine):
    remote = prepare.shard(str(colours), f"{bucket}/set")
    name = bucket.removeprefix("s3://")
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject", "Resource": f"arn:aws:s3:::{name}/*"}
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    boto3.session.Session().client("s3").put_bucket_policy(Bucket=name, Policy=policy)
    machine(refuse=lambda authorization: 403 if authorization else None)
    assert len(list(ShardLoader(prepare.open_data(remote.location), "train", 8, [8]).epoch(0))) == 6
