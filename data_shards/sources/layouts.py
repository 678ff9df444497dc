"""Recognises a source's layout by its marker files."""

from collections.abc import Callable
from pathlib import Path

from data_shards.errors import DataError
from data_shards.sources import coco, fine_grained, folders, foreign, imagenet, imagenet_c, modelnet
from data_shards.sources.source import Source, images_in, subfolders

READERS: dict[str, Callable[[Path, int], Source]] = {
    "folders": folders.read,
    "imagenet": imagenet.read,
    "imagenet-c": imagenet_c.read,
    "pets": fine_grained.pets,
    "flowers": fine_grained.flowers,
    "aircraft": fine_grained.aircraft,
    "food": fine_grained.food,
    "cars": fine_grained.cars,
    "modelnet": modelnet.read,
    "coco": coco.read,
}
LAYOUTS = (*READERS, foreign.LAYOUT)

MARKERS = {
    "imagenet": imagenet.MARKERS,
    "pets": ("annotations/trainval.txt", "annotations/test.txt"),
    "flowers": ("imagelabels.mat", "setid.mat"),
    "aircraft": ("data/images_variant_test.txt", "images_variant_test.txt"),
    "food": ("meta/train.txt", "meta/test.txt"),
    "cars": ("devkit/cars_meta.mat", "cars_test_annos_withlabels.mat"),
}


def recognise(root: Path, layout: str | None = None) -> str:
    """The layout of a folder. Class folders have no marker, and are what is left."""
    if layout:
        return layout
    fitting = _marked(_unwrapped(root))
    if len(fitting) > 1:
        raise DataError(
            f"{root} fits the layouts {' and '.join(fitting)}; choose with `pacfno shard SOURCE OUT "
            f"--layout {fitting[0]}`"
        )
    if fitting:
        return fitting[0]
    has_images = any(images_in(folder) or any(map(images_in, subfolders(folder)[:3])) for folder in subfolders(root))
    return foreign.LAYOUT if not has_images and foreign.shards_in(str(root)) else "folders"


def read(root: Path, layout: str | None = None, seed: int = 0) -> Source:
    return READERS[recognise(root, layout)](_unwrapped(root), seed)


def _marked(root: Path) -> list[str]:
    fitting = [name for name, markers in MARKERS.items() if any((root / marker).exists() for marker in markers)]
    tests = {"imagenet-c": imagenet_c.split_folders, "modelnet": modelnet.fits, "coco": coco.annotation_files}
    return fitting + [name for name, fits in tests.items() if fits(root)]


def _unwrapped(root: Path) -> Path:
    """An archive usually unpacks into one more folder, which must not be taken for the only class."""
    inner = subfolders(root)
    if len(inner) != 1 or _marked(root) or inner[0].name.lower() in folders.SPLIT_NAMES or images_in(root):
        return root
    return _unwrapped(inner[0]) if _marked(inner[0]) or (subfolders(inner[0]) and not images_in(inner[0])) else root
