"""A folder for each class, under split folders or not."""

from pathlib import Path

import numpy as np

from data_shards.errors import DataError
from data_shards.order import hold_out
from data_shards.sources.source import File, Item, Source, class_name, images_in, images_under, subfolders

SPLIT_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
VALIDATION_SHARE = 0.2


def read(root: Path, seed: int) -> Source:
    found = {split: by_class(folder) for split, folder in split_folders(root).items()}
    classes = tuple(sorted({name for images in found.values() for name in images}))
    for name in classes:
        twins = [other for other in classes if other != name and other.casefold() == name.casefold()]
        if twins and not any(name in images and twins[0] in images for images in found.values()):
            raise DataError(f"the splits of {root} spell a class both {name!r} and {twins[0]!r}; rename one")
    return Source(classes, with_validation({split: items(images, classes) for split, images in found.items()}, seed))


def split_folders(root: Path) -> dict[str, Path]:
    """Split -> folder. With no split folders, `root` itself is the training split."""
    folders = subfolders(root)
    named = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    # Among vehicles, "train" is a class: it holds images, not class folders, and has other classes beside it.
    if not named or (len(named) < len(folders) and not any(map(subfolders, named))):
        return {"train": root}
    splits: dict[str, Path] = {}
    for folder in named:
        split = SPLIT_NAMES[folder.name.lower()]
        if split in splits:
            raise DataError(f"both {splits[split]} and {folder} name the {split} split; keep one")
        if split != "test" or subfolders(folder) or len(named) == 1:  # a competition's test images have no labels
            splits[split] = folder
    return splits


def by_class(folder: Path) -> dict[str, list[str]]:
    """Class name -> its images."""
    images = {class_name(sub.name): found for sub in subfolders(folder) if (found := list(images_under(sub)))}
    if loose := images_in(folder):
        raise DataError(
            f"{loose[0]} is in no class folder, so it has no label; put each image in a folder named for its "
            "class or, for ImageNet, add LOC_val_solution.csv or ILSVRC2012_devkit_t12.tar.gz beside the splits"
        )
    if not images:
        raise DataError(f"there are no images in {folder}; it should hold a folder of images for each class")
    return images


def items(images: dict[str, list[str]], classes: tuple[str, ...]) -> list[Item]:
    labels = {name: label for label, name in enumerate(classes)}
    return [File(path, labels[name]) for name, paths in images.items() for path in paths]


def with_validation(splits: dict[str, list[Item]], seed: int) -> dict[str, list[Item]]:
    """Without a validation split, the test split is that. Without either, a part of each class is held out."""
    if "val" in splits:
        return splits
    if "test" in splits:
        return {"val" if name == "test" else name: found for name, found in splits.items()}
    held = validation_mask(np.array([item.label for item in splits["train"]]), seed)
    return {
        name: [item for item, is_held in zip(splits["train"], held, strict=True) if is_held == (name == "val")]
        for name in ("train", "val")
    }


def validation_mask(labels: np.ndarray, seed: int) -> np.ndarray:
    order, mask = np.random.default_rng(seed).permutation(len(labels)), np.empty(len(labels), dtype=bool)
    mask[order] = hold_out(labels[order], VALIDATION_SHARE)
    if not mask.any():
        raise DataError("every class has one image, so none can be held out for validation; add more")
    return mask
