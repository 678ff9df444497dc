"""The loader on one core: beside stock webdataset with torchvision's transforms, and from a slow S3."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice

import boto3
import torch
import webdataset
from torchvision.transforms import v2

from benchmarks.photos import photo_shards, repeated
from benchmarks.timing import heading, in_turn, rate, row, speed_ratio
from data_shards import ShardLoader
from data_shards.manifest import ShardSet
from tests.processes import answers, free_port, wait_until

BATCH, IMAGES = 64, 1024
IMAGENET = 1_281_167


def ours(shards: ShardSet, resolutions: Sequence[int]) -> Callable[[], object]:
    loader = ShardLoader(shards, "train", BATCH, resolutions)
    batches = loader.epoch(0, needs=lambda step: [resolutions[step % len(resolutions)]])
    return lambda: list(islice(batches, IMAGES // BATCH))


def stock(shards: ShardSet, resolutions: Sequence[int]) -> Callable[[], object]:
    urls = [shards.locate(shard.path) for shard in shards.split("train").shards]
    samples = iter(webdataset.WebDataset(urls, shardshuffle=False).decode("pil").to_tuple("jpg", "cls").repeat())
    finish = [
        v2.RandomHorizontalFlip(),
        v2.PILToTensor(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.5] * 3, [0.2] * 3),
    ]
    transforms = cycle([v2.Compose([v2.RandomResizedCrop(r), *finish]) for r in resolutions])
    batches = (torch.stack([transform(image) for image, _ in islice(samples, BATCH)]) for transform in transforms)
    return lambda: list(islice(batches, IMAGES // BATCH))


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
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with photo_shards() as original, photo_shards(320) as shrunk, tempfile.TemporaryDirectory() as folder:
        sets = {
            "original JPEGs": repeated(original, IMAGENET, f"{folder}/a"),
            "320-px shards": repeated(shrunk, IMAGENET, f"{folder}/b"),
        }
        heading("Loader, one core", "img/s", "Of stock webdataset on the original JPEGs")
        for label, resolutions in (("224 px", [224]), ("stage 2's mix", [32, 64, 128, 224])):
            times = in_turn(
                {name: ours(shards, resolutions) for name, shards in sets.items()}
                | {"stock": stock(original, resolutions)},
                3,
            )
            for name in sets:
                row(f"{label}, {name}", rate(IMAGES, times[name]), speed_ratio(times[name], times["stock"]))
        heading("Loader, S3 with 50 ms a request", "img/s", "Of its local rate")
        with slow_bucket(0.05) as bucket, photo_shards(out=f"{bucket}/set") as remote:
            rivals = {
                "s3": ours(repeated(remote, IMAGENET, f"{bucket}/long"), [224]),
                "local": ours(sets["original JPEGs"], [224]),
            }
            times = in_turn(rivals)
            row("224 px, original JPEGs", rate(IMAGES, times["s3"]), speed_ratio(*times.values()))
    torch.set_num_threads(threads)
