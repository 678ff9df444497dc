"""How a sample of each kind of data becomes its views and its target, and how those are collated."""

import json
import math
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from data_shards import voxels
from data_shards.batches import Collation, Shape, listed, stacked
from data_shards.images import Picture
from data_shards.native import native_of
from data_shards.reader import Sample
from data_shards.views import LONG_SIDE, Augmentation, as_tensor, detection_views, evaluation_views, training_views

Decoded = tuple[list[Tensor], Any]  # a uint8 view for each resolution, and the target


class Draw(NamedTuple):
    """What makes a training view random. Evaluation has none."""

    augmentation: Augmentation
    seed: int
    largest: int  # of the resolutions that any step asks for

    @property
    def flips(self) -> bool:
        return self.augmentation.flip and random.Random(self.seed).random() < 0.5


def image_sample(sample: Sample, resolutions: Sequence[Any], draw: Draw | None, cropped: bool) -> Decoded:
    picture = Picture(sample.image)
    if draw:
        return training_views(picture, resolutions, draw.largest, draw.augmentation, draw.seed), sample.label
    return evaluation_views(picture, resolutions, cropped), sample.label


def voxel_sample(sample: Sample, resolutions: Sequence[int], draw: Draw | None, cropped: bool) -> Decoded:
    """A grid has one resolution, whichever is asked for."""
    view = grid_view(voxels.decode(sample.image))
    return [view.flip(1) if draw and draw.flips else view] * len(resolutions), sample.label


def grid_view(grid: Any) -> Tensor:
    """(1, 32, 32, 32), with 255 for an occupied cell."""
    return torch.from_numpy(grid)[None].to(torch.uint8) * 255


def detection_sample(sample: Sample, resolutions: Sequence[int], draw: Draw | None, cropped: bool) -> Decoded:
    """The whole image. Its boxes are (left, top, right, bottom) as shares of its sides, so they fit every view."""
    annotation = json.loads(sample.annotation)
    size = torch.tensor([annotation["width"], annotation["height"]])
    corner, extent = torch.tensor(annotation["boxes"], dtype=torch.float64).view(-1, 2, 2).unbind(1)
    boxes = torch.cat([corner / size, (corner + extent) / size], dim=1)
    views = detection_views(as_tensor(Picture(sample.image).pixels()), resolutions)
    if draw and draw.flips:
        views, boxes[:, [0, 2]] = [view.flip(2) for view in views], 1 - boxes[:, [2, 0]]
    return views, {  # arrays, which pass between processes far faster than tensors
        "boxes": boxes.numpy(),
        "labels": np.array(annotation["labels"], dtype=np.int64),
        "crowd": np.array(annotation["crowd"], dtype=bool),
        "areas": np.array(annotation["areas"], dtype=np.float64),
        "size": size.numpy(),
    }


def _largest_detection_view(resolution: int, shape: Shape) -> int:
    return 3 * resolution * math.ceil(resolution * LONG_SIDE)


def _detection_views(key: Any, block: Tensor, shapes: list[Shape]) -> list[Tensor]:
    return listed(block, shapes)


def _detection_targets(targets: list[dict[str, np.ndarray]]) -> list[dict[str, Tensor]]:
    return [{name: torch.from_numpy(array) for name, array in target.items()} for target in targets]


class DataKind(NamedTuple):
    decode: Callable[[Sample, Sequence[Any], Draw | None, bool], Decoded]
    collation: Collation


def _view_bytes(key: Any, shape: Shape) -> int:
    native = native_of(key)
    return 3 * native.size**2 if native else math.prod(shape)


def _classified_views(key: Any, block: Tensor, shapes: list[Shape]) -> Tensor | list[Tensor]:
    return listed(block, shapes) if native_of(key) else stacked(block, shapes)


CLASSIFICATION = Collation(_view_bytes, _classified_views, torch.tensor)

KINDS = {
    "images": DataKind(image_sample, CLASSIFICATION),
    "voxels": DataKind(voxel_sample, CLASSIFICATION),
    "boxes": DataKind(detection_sample, Collation(_largest_detection_view, _detection_views, _detection_targets)),
}
