"""One run on two nodes and S3 goes through twenty seeded faults."""

import random
import re
import signal
import time
from contextlib import ExitStack

import psutil
import pytest

from cluster.runs.folder import RunFolder
from data_shards import prepare, storage
from tests.cluster.test_on_ray import WORKER, saved_step, train
from tests.faulty_s3 import Proxy
from tests.making import TINY, options, tiny_run
from tests.processes import BIN, Command, ray_head, ray_node, run

KEYS = TINY | {"stage1.epochs": 100, "stage2.epochs": 200, "model.size": 16, "resolutions": [8], "loader.cache_gb": 0}
FAULTS = {"kill_worker": 5, "kill_node": 2, "drain": 3, "terminate": 3, "kill_driver": 2, "outage": 3, "damage": 2}


class Soak:
    """Each fault is a method, which returns once the run has been disturbed."""

    def __init__(self, stack, data, out, proxy):
        self.stack, self.out, self.proxy = stack, out, proxy
        # With two tries a request, an outage outlasts boto3's own retries within seconds.
        self.env = stack.enter_context(ray_head(cpus=1)) | {"AWS_ENDPOINT_URL": proxy.url, "AWS_MAX_ATTEMPTS": "2"}
        self.words = train(data, out, KEYS, workers="[1,2]")
        self.add_node()
        self.submit()

    def add_node(self):
        flags = f"--address={self.env['RAY_ADDRESS']}", "--num-cpus=1"
        self.node = self.stack.enter_context(ray_node(3, *flags, env=self.env))

    def submit(self):
        self.job = self.stack.enter_context(Command(*self.words, env=self.env))

    def starts(self):
        """(step, workers) of each of this command's attempts."""
        found = re.findall(r"(?:Training|Resuming at step (\d+)) on (\d) CPU", self.job.output)
        return [(int(step or 0), int(workers)) for step, workers in found]

    def progress(self):
        self.job.until(self.starts, "a start")
        self.job.until(lambda: saved_step(self.out) > self.starts()[-1][0], "a new checkpoint")

    def restart(self, cause):
        before = len(self.starts())
        cause()
        self.job.until(lambda: len(self.starts()) > before, "a restart")

    def on_both_nodes(self):
        """An elastic run would grow by itself, but only after some hundreds of steps."""
        if self.starts()[-1][1] == 1:
            self.terminate()
            self.progress()
        assert self.starts()[-1][1] == 2

    def kill_worker(self):
        self.restart(lambda: random.choice(self.workers()).kill())

    def workers(self):
        own = (process for process in psutil.Process().children(recursive=True) if process.is_running())
        return [process for process in own if process.status() != "zombie" and WORKER in " ".join(process.cmdline())]

    def kill_node(self):
        self.on_both_nodes()
        self.restart(self.node.kill_all)
        self.add_node()

    def drain(self):
        def announce():
            (raylet,) = self.node.descendants("raylet/raylet")
            node_id = next(word for word in raylet.cmdline() if word.startswith("--node_id=")).partition("=")[2]
            notice = {"node-id": node_id, "reason": "DRAIN_NODE_REASON_PREEMPTION", "reason-message": "spot"}
            notices = self.job.output.count("a node is being taken away")
            run(BIN / "ray", "drain-node", *options(notice | {"deadline-remaining-seconds": 90}), env=self.env)
            self.job.until(lambda: self.job.output.count("a node is being taken away") > notices, "the notice")
            taken.append(RunFolder(self.out).metrics()[-1]["step"])

        taken = []
        self.on_both_nodes()
        self.restart(announce)
        assert self.starts()[-1] == (taken[0], 1)  # no step is lost
        self.node.kill_all()
        self.add_node()

    def terminate(self):
        self.job.process.send_signal(signal.SIGTERM)
        assert self.job.finish(30) == 128 + signal.SIGTERM
        assert saved_step(self.out) == RunFolder(self.out).metrics()[-1]["step"]
        self.submit()

    def kill_driver(self):
        self.job.process.kill()
        self.submit()

    def outage(self):
        def refuse_until_noticed():
            failures = self.job.output.count("restarted: S3 failed")
            self.proxy.refuse = lambda authorization: 503
            self.job.until(lambda: self.job.output.count("restarted: S3 failed") > failures, "the outage")
            self.proxy.refuse = lambda authorization: None

        self.restart(refuse_until_noticed)

    def damage(self):
        self.terminate()  # the next command takes seconds to reach the checkpoints
        folder = RunFolder(self.out)
        *_, (before, _), (_, name) = folder.checkpoints().items()
        content = storage.read(folder / name)
        storage.write(folder / name, content[: len(content) // 2].ljust(len(content), b"\0"))
        assert self.job.until(self.starts, "a start")[0][0] == before and "is damaged" in self.job.output


@pytest.mark.slow
def test_twenty_faults_leave_every_sample_seen_once_in_order(colours, bucket, s3_server, tmp_path):
    data, out = prepare.shard(str(colours), f"{bucket}/set"), f"{bucket}/run"
    random.seed(0)
    faults = random.sample(list(FAULTS), 20, counts=FAULTS.values())
    with ExitStack() as stack:
        soak = Soak(stack, data.location, out, stack.enter_context(Proxy(s3_server)))
        for fault in faults:
            soak.progress()
            began = time.monotonic()
            getattr(soak, fault)()
            print(f"{fault}: {time.monotonic() - began:.0f} s, at step {saved_step(out)}")
        assert soak.job.finish() == 0 and "Traceback" not in soak.job.output
    unbroken = tiny_run(prepare.shard(str(colours), str(tmp_path / "set")), tmp_path / "run", **KEYS).folder
    ours, expected = ([(own["step"], own["sample_digest"]) for own in f.metrics()] for f in (RunFolder(out), unbroken))
    assert ours == expected and len(ours) == 1800
