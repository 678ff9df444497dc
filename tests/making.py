"""Small data sets and runs, made for the tests."""

import io
import json
import tarfile

import numpy as np
from PIL import Image

from cluster.config import recipes
from cluster.distributed.context import Context
from cluster.runs.identity import claim
from cluster.runs.models import starting_weights
from cluster.training import trainer
from cluster.training.plan import check_model, check_options, plan_training

COLOURS = {"blue": (30, 30, 200), "green": (30, 200, 30), "red": (200, 30, 30)}

TINY = {
    "model.size": 32,
    "resolutions": [8, 16],
    "batch_size": 8,
    "stage1.epochs": 1,
    "stage2.epochs": 2,
    "log_every": 1,
    "curve_points": 0,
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
                put(root / split / name / f"{number}.jpg", picture(colour, 1000 * max(offset, split == "val") + number))
    return root


def patterns(root, **counts):
    """Grey waves that run across, down or both ways. No colour tells them apart, so a front must pass shapes."""
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for name, (across, down) in {"across": (1, 0), "both": (0.7, 0.7), "down": (0, 1)}.items():
            for number in range(count):
                x, y = (np.sin(np.arange(48) * random.uniform(0.25, 0.32) + random.uniform(0, 7)) for _ in range(2))
                grey = 128 + 70 * (across * x + down * y[:, None]) + random.normal(0, 8, (48, 48))
                Image.fromarray(grey.clip(0, 255).astype(np.uint8)).save(
                    put(root / split / name / f"{number}.jpg", b"")
                )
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
            image = picture(seed=number + 10**6 * (split != "train"), size=(12, 10))
            files |= {f"s{number}.jpg": image, f"s{number}.cls": b"%d" % label(number)}
            number += 1
        put(folder / f"set-{split}-{shard:03d}.tar", tar_of(files))
    return folder


def solids(root, **counts):
    """Generated meshes in ModelNet's layout: four shapes, each stretched at random and turned about its axis."""
    import trimesh

    shapes = {
        "ball": lambda: trimesh.creation.icosphere(2),
        "box": trimesh.creation.box,
        "cone": lambda: trimesh.creation.cone(1, 2, sections=16),
        "ring": lambda: trimesh.creation.torus(1, 0.3, 16, 8),
    }
    random = np.random.default_rng(0)
    for split, count in counts.items():
        for name, make in shapes.items():
            for number in range(count):
                mesh = make().apply_scale(random.uniform(0.6, 1.4, 3))
                mesh.apply_transform(trimesh.transformations.rotation_matrix(random.uniform(0, 6.3), [0, 0, 1]))
                put(root / name / split / f"{name}_{number:04d}.off", mesh.export(file_type="off"))
    return root


def scenes(root, **counts):
    """COCO's layout, with rectangles on grey. Of every four images one has none, and one has a crowd region too."""
    random = np.random.default_rng(0)
    categories = [{"id": 10 * (label + 1), "name": name} for label, name in enumerate(COLOURS)]
    for split, count in counts.items():
        images, annotations = [], []
        for number in range(count):
            width, height = (120, 80) if number % 2 else (90, 130)
            image = Image.new("RGB", (width, height), "grey")
            for place in range([1, 2, 0, 2][number % 4]):
                category = categories[random.integers(3)]
                left, top = 3 + 44 * place, int(random.integers(2, 30))
                box = [left, top, int(random.integers(16, 40)), int(random.integers(20, 48))]
                image.paste(COLOURS[category["name"]], (left, top, left + box[2], top + box[3]))
                crowd = int(number % 4 == 3 and place == 1)
                annotation = {"image_id": 7 + number, "category_id": category["id"], "bbox": box, "iscrowd": crowd}
                annotations.append(annotation | {"id": 1 + len(annotations), "area": box[2] * box[3]})
            images.append({"id": 7 + number, "file_name": f"{number}.jpg", "width": width, "height": height})
            image.save(put(root / f"{split}2017" / f"{number}.jpg", b""), quality=95, comment=f"{split} {number}")
        content = {"images": images, "annotations": annotations, "categories": categories}
        put(root / "annotations" / f"instances_{split}2017.json", json.dumps(content))
    return root


def planned(config, shards):
    """What `pacfno train` does before it launches, but for the lease."""
    check_options(config, shards.kind)
    weights = starting_weights(config.model)
    check_model(config, weights)
    plan = plan_training(config, shards, weights, print)
    claim(plan.folder, plan.identity)
    return plan


def tiny_plan(shards, out, **changes):
    return planned(recipes.configure("demo", TINY | {"data": shards.location, "out": str(out)} | changes), shards)


def tiny_run(shards, out, **changes):
    plan = tiny_plan(shards, out, **changes)
    trainer.train(plan, Context())
    return plan


def options(values):
    """Keys as a command line has them."""
    return [word for key, value in values.items() for word in (f"--{key}", str(value))]
