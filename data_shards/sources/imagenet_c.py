"""The published ImageNet-C folders: CORRUPTION/SEVERITY/SYNSET, under their group folders or not.

Each corruption and severity is a split, named like "fog-3".
"""

import re
from typing import TYPE_CHECKING

from data_shards.errors import DataError
from data_shards.options import SourceOptions
from data_shards.sources.source import Item, Source, class_name, label_numbers

if TYPE_CHECKING:
    from data_shards.sources.tree import Tree

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
    *("speckle_noise", "gaussian_blur", "spatter", "saturate"),  # extra: not part of mCE
)
MIXED = "mixed"  # each image has one of the first 15, at one severity
SEVERITIES = (1, 2, 3, 4, 5)
CLASS_FOLDER = re.compile(rf"(?:^|/)({'|'.join(CORRUPTIONS)})/([1-5])/([^/]+)/")


def split_name(corruption: str, severity: int) -> str:
    return f"{corruption}-{severity}"


def fits(tree: "Tree") -> bool:
    return any(CLASS_FOLDER.search(f"{folder}/") for folder in tree.folders)


def read(tree: "Tree", options: SourceOptions) -> Source:
    found = {path: match.groups() for path in tree.images if (match := CLASS_FOLDER.search(path))}
    if not found:
        raise DataError(f"{tree.location} is not ImageNet-C; it should hold folders like fog/1/n01440764")
    classes = tuple(sorted({class_name(name) for *_, name in set(found.values())}))
    labels = label_numbers(classes)
    splits: dict[str, list[Item]] = {}
    for path, (corruption, severity, name) in found.items():
        splits.setdefault(split_name(corruption, int(severity)), []).append(tree.item(path, labels[class_name(name)]))
    return Source(classes, splits, cropped=True)
