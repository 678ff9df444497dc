"""Finds classes that are each other's mirror image, such as left and right arrows.

A model that was trained on flipped images answers alike for an image and its mirror image, so it cannot be asked.
The pixels are: a feature minus that of the mirror image changes its sign under a flip, and two such classes have
opposite means in it.
"""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data_shards import survey
from data_shards.images import Picture
from data_shards.manifest import ShardSet
from data_shards.views import reduced_pixels, resize

SIDE, DIRECTIONS = 48, 16
PAIRS, LEAST_IMAGES, MOST_IMAGES = 12, 8, 64  # the most confused pairs are tried, on so many images of a class
LEAST_SEPARATION, MOST_COSINE = 0.8, -0.6


def mirror_pairs(confusions: list[dict[str, Any]], shards: ShardSet, split: str) -> list[tuple[str, str]]:
    """Among the pairs of classes that a model confuses most."""
    labels = shards.index(split)["label"]

    @cache
    def features(name: str) -> list[Tensor]:
        positions = np.flatnonzero(labels == shards.classes.index(name))[:MOST_IMAGES]
        if len(positions) < LEAST_IMAGES:
            return []
        pictures = map(Picture, survey.contents(shards, split, positions))
        images = torch.stack([resize(reduced_pixels(own, SIDE), SIDE, SIDE) for own in pictures]).float()
        return [own - mirrored for own, mirrored in zip(_features(images), _features(images.flip(3)), strict=True)]

    pairs = dict.fromkeys((min(pair), max(pair)) for own in confusions if (pair := (own["label"], own["predicted"])))
    return [(a, b) for a, b in list(pairs)[:PAIRS] if any(map(_are_opposite, features(a), features(b)))]


def _features(images: Tensor) -> list[Tensor]:
    """Each is (B, n): the layout of the colours, and histograms of edge directions, by place and for all places."""
    images = images - images.mean(dim=(2, 3), keepdim=True)
    images = images / (images.std(dim=(1, 2, 3), keepdim=True) + 1)
    down, across = torch.gradient(F.avg_pool2d(images, 3, stride=1), dim=(2, 3))
    angles = torch.arange(DIRECTIONS).view(-1, 1, 1, 1, 1) * (2 * math.pi / DIRECTIONS)
    strength = torch.hypot(down, across)
    alignment = (angles.cos() * across + angles.sin() * down) / (strength + 1e-6)
    edges = (strength**2 * alignment.relu() ** 16).sum(dim=2).transpose(0, 1)
    # An edge's sign is lost where a shape may be lighter or darker than its ground.
    unsigned = torch.stack(edges.chunk(2, dim=1)).sum(dim=0)
    maps = ((images, 8), (edges, 1), (edges, 4), (unsigned, 1), (unsigned, 4))
    return [F.normalize(F.adaptive_avg_pool2d(own, cells).flatten(1)) for own, cells in maps]


def _are_opposite(ours: Tensor, theirs: Tensor) -> bool:
    """Whether the means are opposite, and the sign along them tells the class of most images of either."""
    if F.cosine_similarity(ours.mean(dim=0), theirs.mean(dim=0), dim=0) > MOST_COSINE:
        return False
    aligned = torch.cat([ours, -theirs])
    agrees = ((aligned * (aligned.sum(dim=0) - aligned)).sum(dim=1) > 0).float()  # each is judged by the others
    return all(own.mean() >= LEAST_SEPARATION for own in agrees.split([len(ours), len(theirs)]))
