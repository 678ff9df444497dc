"""One command at a time in a folder, on disk and on S3."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import pytest

from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.runs import lease
from cluster.runs.identity import leased
from cluster.runs.lease import hold_lease
from cluster.training import trainer
from data_shards import storage
from tests.making import put, tiny_plan


@pytest.fixture(params=["disk", "s3"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1)
    return str(tmp_path / "run") if request.param == "disk" else f"{request.getfixturevalue('bucket')}/run"


def stranger(folder, holder="stranger"):
    storage.write(f"{folder}/lease.json", json.dumps({"holder": holder, "host": "elsewhere"}))


def test_a_live_holder_keeps_others_out_and_leaves_no_lease(folder, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 30)
    monkeypatch.setattr(lease, "RELEASE_SECONDS", 30)
    with hold_lease(folder, print) as first:
        with pytest.raises(RunError, match=r"another command, on .* is using"), hold_lease(folder, print):
            pass
        first.check()
    assert "lease.json" not in storage.sizes(folder)


def test_a_dead_holder_on_another_machine_is_displaced_once_its_lease_has_expired(folder):
    stranger(folder)
    notes, began = [], time.monotonic()
    with hold_lease(folder, notes.append) as own:
        assert time.monotonic() - began >= 1 and "Waiting up to 1 s" in notes[0] and own.holder.encode() in own.check()


def test_a_dead_holder_on_this_machine_is_displaced_at_once(folder):
    stranger(folder)
    put(lease._local_lock("stranger"), "")
    with hold_lease(folder, pytest.fail) as own:
        assert own.holder.encode() in own.check()


@pytest.mark.parametrize("expected", [None, b"old"])
def test_of_many_conditional_writes_one_succeeds(folder, expected):
    file, start = f"{folder}/file", Barrier(4)
    if expected:
        storage.write(file, expected)

    def attempt(content):
        start.wait()
        time.sleep(0.02 * content[0] * storage.is_remote(file))  # the S3 server's own check and write are not atomic
        storage.write_if_unchanged(file, content, expected)
        return storage.read(file) == content

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(attempt, [bytes([n]) for n in range(4)])) == 1


def test_a_displaced_run_writes_nothing_more(folder, shards):
    plan = tiny_plan(shards, folder, **{"checkpoint.every_steps": 2})

    def displace(event):
        if event.get("checkpoint") == 4:
            stranger(folder)
            left.append((plan.folder.checkpoints(), plan.folder.metrics()))

    left = []
    with leased(plan.folder, plan.identity, print) as own, pytest.raises(RunError, match="has taken over"):
        trainer.train(replace(plan, folder=own), Context(on_event=displace))
    assert left == [(plan.folder.checkpoints(), plan.folder.metrics())] and not plan.folder.has("model.safetensors")
    assert b"stranger" in storage.read(f"{folder}/lease.json")


def test_a_file_of_that_name_which_is_no_lease_is_kept(tmp_path):
    put(tmp_path / "lease.json", '{"rent": 900}')
    with pytest.raises(RunError, match="is not pacfno's"), hold_lease(str(tmp_path), print):
        pass
    assert Path(tmp_path / "lease.json").read_text() == '{"rent": 900}'
