"""Files in, a model's answers out, in this process."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.report.drawing import with_boxes
from data_shards import images, storage, voxels
from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.kinds import grid_view
from data_shards.parallel import usable_cores
from data_shards.sources.source import images_under
from data_shards.views import CROP_FRACTION, as_tensor, centre_crop, centre_view, scene_views
from pacfno.detector import Objects
from pacfno.labels import readable
from pacfno.model import Model

Answer = dict[str, Any]


class View(NamedTuple):
    pixels: Tensor
    original: tuple[int, int] = (0, 0)  # a scene's upright width and height


def list_files(names: Sequence[str], kind: str) -> list[str]:
    files, suffixes = [], voxels.SUFFIXES if kind == "voxels" else images.SUFFIXES
    for name in names:
        found = list(images_under(Path(name), suffixes)) if Path(name).is_dir() else [name]
        if not found:
            raise RunError(f"there are no {'meshes' if kind == 'voxels' else 'images'} in {name}")
        files += found
    return files


def predict(model: Model, files: Sequence[str], top: int, least_score: float) -> Iterator[Answer]:
    """For each file, in order, its `predictions` or its `error`."""
    context = Context(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    model, batch = model.to(context.device), 64 if context.device.type == "cuda" and not model.config.detector else 8
    with ThreadPoolExecutor(usable_cores()) as pool:
        for first in range(0, len(files), batch):
            group = files[first : first + batch]
            answers: list[Answer] = [{"image": file} for file in group]
            by_shape = defaultdict(list)
            for answer, view in zip(answers, pool.map(partial(_view, model), group), strict=True):
                if isinstance(view, DataError):
                    answer["error"] = str(view)
                else:
                    by_shape[view.pixels.shape].append((answer, view))
            for shape, alike in by_shape.items():
                with torch.no_grad():
                    outputs = model(context.images(torch.stack([view.pixels for _, view in alike])))
                for (answer, view), output in zip(alike, outputs, strict=True):
                    found = (
                        _objects(model, output, view, least_score)
                        if model.config.detector
                        else _guesses(model, output, top)
                    )
                    answer |= {"resolution": min(shape[1:]), "predictions": found}
            yield from answers


def draw(answers: Sequence[Answer], folder: str) -> None:
    """Write each image with its boxes. A file that is there already is kept, and the new one is numbered."""
    taken = set(storage.sizes(folder))
    for answer in (answer for answer in answers if "error" not in answer):
        found, file, stem = answer["predictions"], io.BytesIO(), Path(answer["image"]).stem
        names = (f"{stem}.boxes{f'-{number}' * (number > 1)}.jpg" for number in range(1, len(taken) + 2))
        taken.add(name := next(name for name in names if name not in taken))
        boxes = torch.tensor([own["box"] for own in found])
        view = as_tensor(Picture(storage.read(answer["image"])).pixels())
        notes = [f"{own['probability']:.0%}" for own in found]
        with_boxes(view, boxes, [own["name"] for own in found], notes).save(file, "JPEG", quality=92)
        answer["drawn"] = storage.join(folder, name)
        storage.write(answer["drawn"], file.getvalue())


def _guesses(model: Model, logits: Tensor, top: int) -> list[Answer]:
    best = logits.softmax(dim=0).topk(min(top, len(model.classes)))
    return list(map(partial(_prediction, model), best.indices.tolist(), best.values.tolist()))


def _objects(model: Model, found: Objects, view: View, least_score: float) -> list[Answer]:
    scale = torch.tensor(view.original * 2) / torch.tensor([view.pixels.shape[2], view.pixels.shape[1]] * 2)
    objects = zip(
        found["labels"].tolist(), found["scores"].tolist(), (found["boxes"].cpu() * scale).tolist(), strict=True
    )
    return [
        _prediction(model, label, score) | {"box": [round(edge, 1) for edge in box]}
        for label, score, box in objects
        if score >= least_score
    ]


def _prediction(model: Model, label: int, probability: float) -> Answer:
    return {"class": model.classes[label], "name": readable(model.classes[label]), "probability": probability}


def _view(model: Model, file: str) -> View | DataError:
    size = model.size
    try:
        if model.config.kind == "voxels":
            return View(grid_view(voxels.voxelise(storage.read(file), file)))
        picture = Picture(storage.read(file))
        shortest = min(picture.height, picture.width)
        # A camera's photo is decoded smaller, to no less than twice what is needed.
        image = as_tensor(picture.pixels(spare=shortest * CROP_FRACTION / size / 2))
    except DataError as error:
        return error
    if model.config.detector:
        return View(scene_views(image, [size])[0], (picture.width, picture.height))
    return View(
        centre_view(image, size) if shortest > size / CROP_FRACTION else centre_crop(image, min(shortest, size))
    )
