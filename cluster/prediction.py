"""Image files in, class probabilities out, in this process."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cluster.errors import RunError
from cluster.rank import Rank
from data_shards import storage
from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.parallel import usable_cores
from data_shards.sources.source import images_under
from data_shards.views import CROP_FRACTION, as_tensor, centre_crop, centre_view
from pacfno.labels import readable
from pacfno.model import Classifier


def list_images(names: Sequence[str]) -> list[str]:
    files = []
    for name in names:
        found = list(images_under(Path(name))) if Path(name).is_dir() else [name]
        if not found:
            raise RunError(f"there are no images in {name}")
        files += found
    return files


def predict(model: Classifier, files: Sequence[str], top: int) -> Iterator[dict[str, Any]]:
    """For each file, in order, its `predictions` or its `error`."""
    rank = Rank(device=torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    model, batch = model.to(rank.device), 64 if rank.device.type == "cuda" else 8
    with ThreadPoolExecutor(usable_cores()) as pool:
        for first in range(0, len(files), batch):
            answers: list[dict[str, Any]] = [{"image": file} for file in files[first : first + batch]]
            by_side = defaultdict(list)
            for answer, view in zip(
                answers, pool.map(partial(_view, model.size), files[first : first + batch]), strict=True
            ):
                if isinstance(view, DataError):
                    answer["error"] = str(view)
                else:
                    by_side[view.shape[-1]].append((answer, view))
            for side, group in by_side.items():
                with torch.no_grad():
                    logits = model(rank.images(torch.stack([view for _, view in group])))
                best = logits.softmax(dim=1).topk(min(top, len(model.classes)))
                for (answer, _), shares, labels in zip(group, best.values.tolist(), best.indices.tolist(), strict=True):
                    names = [model.classes[label] for label in labels]
                    guesses = [
                        {"class": n, "name": readable(n), "probability": p} for n, p in zip(names, shares, strict=True)
                    ]
                    answer |= {"resolution": side, "predictions": guesses}
            yield from answers


def _view(size: int, file: str) -> Tensor | DataError:
    try:
        picture = Picture(storage.read(file))
        shortest = min(picture.height, picture.width)
        # A camera's photo is decoded smaller, to no less than twice what is needed.
        image = as_tensor(picture.pixels(spare=shortest * CROP_FRACTION / size / 2))
    except DataError as error:
        return error
    return centre_view(image, size) if shortest > size / CROP_FRACTION else centre_crop(image, min(shortest, size))
