"""The published ImageNet-C folders: CORRUPTION/SEVERITY/SYNSET, under their group folders or not.

Each corruption and severity is a split, named like "fog-3".
"""

from pathlib import Path

from data_shards.sources import folders
from data_shards.sources.source import Source, subfolders

CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
    *("speckle_noise", "gaussian_blur", "spatter", "saturate"),  # extra: not part of mCE
)
SEVERITIES = (1, 2, 3, 4, 5)
GROUPS = ("noise", "blur", "weather", "digital", "extra")


def split_name(corruption: str, severity: int) -> str:
    return f"{corruption}-{severity}"


def split_folders(root: Path) -> dict[str, Path]:
    parents = [root, *(folder for folder in subfolders(root) if folder.name in GROUPS)]
    return {
        split_name(corruption, severity): folder
        for parent in parents
        for corruption in CORRUPTIONS
        for severity in SEVERITIES
        if (folder := parent / corruption / str(severity)).is_dir()
    }


def read(root: Path, seed: int) -> Source:
    found = {split: folders.by_class(folder) for split, folder in split_folders(root).items()}
    classes = tuple(sorted({name for images in found.values() for name in images}))
    return Source(classes, {split: folders.items(images, classes) for split, images in found.items()}, cropped=True)
