"""The loader on one core: beside stock webdataset with torchvision's transforms, and from a slow S3."""

import tempfile
from collections.abc import Callable, Sequence
from itertools import cycle, islice

import torch
import webdataset
from torchvision.transforms import v2

from benchmarks.photos import photo_shards, repeated
from benchmarks.timing import heading, in_turn, rate, row, speed_ratio
from data_shards import ShardLoader
from data_shards.manifest import ShardSet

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


def main() -> None:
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
    with photo_shards(48) as small, tempfile.TemporaryDirectory() as folder:
        times = in_turn({"ours": ours(repeated(small, IMAGENET, folder), [32]), "stock": stock(small, [32])})
        row("32 px, both from 48-px images", rate(IMAGES, times["ours"]), speed_ratio(*times.values()))
