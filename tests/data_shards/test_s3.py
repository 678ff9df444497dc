import os
from pathlib import Path

import pytest

from data_shards import DataError, ShardLoader, cache, prepare, s3, storage
from data_shards.errors import Unreachable
from tests.faulty_s3 import Proxy
from tests.making import foreign_shards


def epoch(shards, number=0, **options):
    batches = ShardLoader(shards, "train", 8, [8], **options).epoch(number)
    return [(batch.indices.tolist(), batch.views[8].tolist()) for batch in batches]


@pytest.fixture
def remote(bucket, colours):
    return prepare.shard(str(colours), f"{bucket}/a set")


def test_shards_on_s3_are_the_local_ones(remote, shards):
    assert {name: storage.read(f"{remote.location}/{name}") for name in storage.sizes(remote.location)} == {
        file.name: file.read_bytes() for file in Path(shards.location).iterdir()
    }
    assert epoch(remote, workers=2) == epoch(shards)


def test_every_sample_arrives_once_through_drops_and_503s(remote, shards, s3_server, endpoint):
    with Proxy(s3_server, lambda number: {1: "drop", 4: "drop", 7: 503}.get(number % 9)) as proxy:
        endpoint(proxy.url)
        assert epoch(remote) == epoch(shards)
    assert proxy.faults.count("drop") > 5 and proxy.faults.count(503) > 2


def test_a_long_read_resumes_where_it_dropped(bucket, s3_server, endpoint):
    storage.write(f"{bucket}/long.tar", content := os.urandom(7 << 20))
    with Proxy(s3_server, lambda number: "drop" if number < 2 else None) as proxy:
        endpoint(proxy.url)
        assert storage.read(f"{bucket}/long.tar", 5) == content[5:]
    assert sum(proxy.sent) < 9 << 20


def test_endless_drops_fail_loudly(remote, s3_server, endpoint, monkeypatch):
    monkeypatch.setattr(s3, "RESUMES", 2)
    with Proxy(s3_server, lambda number: "drop") as proxy, pytest.raises(Unreachable, match=r"train-000000\.tar"):
        endpoint(proxy.url)
        storage.read(f"{remote.location}/train-000000.tar", 0, 100)
    assert len(proxy.faults) == 3


def test_each_kind_of_refusal_is_named(remote, bucket, s3_server, endpoint):
    with pytest.raises(DataError, match="there is no bucket absent"):
        prepare.open_data("s3://absent/set")
    with pytest.raises(DataError, match="no shard set"):
        prepare.open_data(f"{bucket}/nothing")
    with Proxy(s3_server, lambda number: 403) as proxy, pytest.raises(DataError, match="refused the credentials"):
        endpoint(proxy.url)
        epoch(remote)
    endpoint(s3_server)
    storage.remove(f"{remote.location}/train-000000.tar")
    with pytest.raises(DataError, match=r"train-000000\.tar does not exist"):
        epoch(remote)


@pytest.fixture
def cached(monkeypatch, tmp_path):
    monkeypatch.setenv("PACFNO_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "CHUNK_BYTES", 10_000)
    return lambda: list(tmp_path.glob("shard-chunks/*/*"))


def test_with_a_cache_later_epochs_read_nothing(remote, shards, s3_server, endpoint, cached):
    with Proxy(s3_server) as proxy:
        endpoint(proxy.url)
        assert epoch(remote, 0, cache_bytes=10**9) == epoch(shards, 0)
        assert sum(proxy.sent) == remote.split("train").shards[0].size
        proxy.sent.clear()
        assert epoch(remote, 1, cache_bytes=10**9, workers=2) == epoch(shards, 1)
    assert not proxy.sent


def test_the_cache_keeps_its_limit_and_mends_itself(remote, shards, bucket, colours, cached):
    epoch(remote, cache_bytes=10**9)
    for file in cached():
        file.write_bytes(b"rot")
    assert epoch(remote, cache_bytes=55_000) == epoch(shards)
    other = prepare.shard(str(colours), f"{bucket}/other", seed=1)
    for own in (remote, other):
        epoch(own, cache_bytes=55_000)
        assert 40_000 <= sum(file.stat().st_size for file in cached()) <= 55_000


def test_others_shards_are_indexed_where_they_lie_on_s3(bucket, tmp_path):
    for file in foreign_shards(foreign_shards(tmp_path, (9, 7)), (4,), split="validation").iterdir():
        storage.write(f"{bucket}/theirs/{file.name}", file.read_bytes())
    before = storage.sizes(f"{bucket}/theirs")
    assert epoch(prepare.open_data(f"{bucket}/theirs")) == epoch(prepare.open_data(str(tmp_path)))
    assert storage.sizes(f"{bucket}/theirs") == before
