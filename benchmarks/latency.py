"""The loader on one core, from an S3 that takes 50 ms more for every request, beside the same files on disk."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import boto3
import torch

from benchmarks.loading import IMAGENET, IMAGES, ours
from benchmarks.photos import photo_shards, repeated
from benchmarks.timing import heading, in_turn, rate, row, speed_ratio
from tests.processes import answers, free_port, wait_until


@contextmanager
def slow_bucket(seconds: float) -> Iterator[str]:
    port = free_port()
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}", AWS_ACCESS_KEY_ID="any", AWS_SECRET_ACCESS_KEY="any")
    with subprocess.Popen([sys.executable, "-m", "benchmarks.slow_s3", str(port), str(seconds)]) as server:
        try:
            wait_until(lambda: answers(port), "the S3 server")
            boto3.client("s3", region_name="us-east-1").create_bucket(Bucket="bench")
            yield "s3://bench"
        finally:
            server.kill()


def main() -> None:
    torch.set_num_threads(1)
    heading("Loader, S3 with 50 ms a request", "img/s", "Of its local rate")
    with (
        slow_bucket(0.05) as bucket,
        photo_shards(out=f"{bucket}/set") as remote,
        photo_shards() as local,
        tempfile.TemporaryDirectory() as folder,
    ):
        sets = {"s3": repeated(remote, IMAGENET, f"{bucket}/long"), "local": repeated(local, IMAGENET, folder)}
        times = in_turn({name: ours(shards, [224]) for name, shards in sets.items()}, 7)
        row("224 px, original JPEGs", rate(IMAGES, times["s3"]), speed_ratio(*times.values()))
