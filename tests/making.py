"""Small data sets and runs, made for the tests."""

import io
import tarfile

import numpy as np
from PIL import Image

from cluster import loop, recipes
from cluster.job import claim_folder, plan_job
from cluster.rank import Rank
from cluster.stored_models import starting_weights

COLOURS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}

TINY = {
    "model.size": 32,
    "resolutions": [8, 16],
    "batch_size": 8,
    "stage1.epochs": 1,
    "stage2.epochs": 2,
    "log_every": 1,
    "precision": "fp32",
}


def picture(colour=(128, 128, 128), seed=0, size=(48, 40), format="JPEG"):
    noise = np.random.default_rng(seed).integers(-30, 30, (size[1], size[0], 3))
    file = io.BytesIO()
    Image.fromarray((noise + colour).clip(0, 255).astype(np.uint8)).save(file, format)
    return file.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def class_folders(root, colours=COLOURS, **counts):
    for offset, (split, count) in enumerate(counts.items()):
        for name, colour in colours.items():
            for number in range(count):
                put(root / split / name / f"{number}.jpg", picture(colour, 1000 * offset + number))
    return root


def tar_of(files, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return file.getvalue()


def foreign_shards(folder, sizes, label=lambda number: number % 3, split="train"):
    """WebDataset shards of the given lengths, as another program would write them."""
    number = 0
    for shard, size in enumerate(sizes):
        files = {}
        for _ in range(size):
            files |= {f"s{number}.jpg": picture(seed=number, size=(12, 10)), f"s{number}.cls": b"%d" % label(number)}
            number += 1
        put(folder / f"set-{split}-{shard:03d}.tar", tar_of(files))
    return folder


def tiny_job(shards, out, **changes):
    config = recipes.configure("demo", TINY | {"data": shards.location, "out": str(out)} | changes)
    job = plan_job(config, shards, starting_weights(config.model), print)
    claim_folder(job.folder, config, shards)
    return job


def tiny_run(shards, out, **changes):
    job = tiny_job(shards, out, **changes)
    loop.train(job, Rank())
    return job


def options(values):
    """Keys as a command line has them."""
    return [word for key, value in values.items() for word in (f"--{key}", str(value))]
