"""Commands, DDP ranks and Ray nodes as processes of their own, each ended by its id."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return value


class Command:
    """A process in a group of its own, as a terminal would start it."""

    def __init__(self, *words, env=None, cwd=None):
        self.log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, words)),
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {}),  # the tests count on CPU workers
            cwd=cwd,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell passes on "ignore"
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()
        print(self.output)
        self.log.close()

    @property
    def output(self):
        return Path(self.log.name).read_text()

    def descendants(self, title=""):
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    found += [child] * (title in " ".join(child.cmdline()))
        return found

    def until(self, condition, what, seconds=180):
        def met():
            alive, value = self.process.poll() is None, condition()
            assert value or alive, f"ended before {what}"
            return value

        return wait_until(met, what, seconds)

    def finish(self, seconds=600):
        return self.process.wait(seconds)

    def kill_all(self):
        for child in self.descendants() if self.process.poll() is None else []:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.kill()
        self.process.wait()


def run(*words, status=0, **where):
    with Command(*words, **where) as command:
        assert command.finish() == status
        return command.output


def _as_rank(function, arguments, url, index, count):
    import torch
    import torch.distributed as dist

    from cluster.distributed.context import Context

    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", url, rank=index, world_size=count)
    try:
        return function(*arguments, Context(index, count))
    finally:
        dist.destroy_process_group()


def on_ranks(count, function, *arguments):
    """`function(*arguments, context)` on real gloo ranks, without Ray."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["cluster.training.trainer", "cluster.evaluation.evaluator", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(count, context) as pool:
        ranks = [pool.submit(_as_rank, function, arguments, f"file://{folder}/store", i, count) for i in range(count)]
        return [rank.result(300) for rank in ranks]


# Ray asks cloud metadata addresses which cloud it is on, unless a proxy stops it.
LOOPBACK_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    **dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), "http://127.0.0.1:9"),
    **dict.fromkeys(("no_proxy", "NO_PROXY"), "127.0.0.1,127.0.0.2,127.0.0.3,localhost"),
}


@contextlib.contextmanager
def ray_node(number, *flags, prefix=(), env=None):
    words = [*prefix, BIN / "ray", "start", "--block", f"--node-ip-address=127.0.0.{number}", *flags]
    with Command(*words, "--object-store-memory=300000000", env=LOOPBACK_RAY | (env or {})) as node:
        node.until(lambda: "Ray runtime started" in node.output, "Ray's start")
        yield node


@contextlib.contextmanager
def ray_head(cpus, dashboard=False):
    """Gives the environment in which commands find the cluster."""
    port, web = free_port(), free_port()
    run(BIN / "ray", "get-auth-token", "--generate")
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        flags = ["--head", f"--port={port}", f"--num-cpus={cpus}", f"--include-dashboard={dashboard}"]
        with ray_node(2, *flags, f"--dashboard-port={web}", env={"RAY_TMPDIR": folder}):
            yield LOOPBACK_RAY | {
                "RAY_TMPDIR": folder,
                "RAY_ADDRESS": f"127.0.0.2:{port}",
                "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{web}",
            }
