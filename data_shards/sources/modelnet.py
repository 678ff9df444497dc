"""ModelNet's layout: a folder for each class, which holds its meshes in `train` and `test`."""

from pathlib import Path

from data_shards import voxels
from data_shards.errors import DataError
from data_shards.sources.folders import SPLIT_NAMES, with_validation
from data_shards.sources.source import File, Item, Source, class_name, is_hidden, subfolders


def fits(root: Path) -> bool:
    return any(_meshes(folder) for own in subfolders(root) for folder in (own / "train", own / "test"))


def read(root: Path, seed: int) -> Source:
    voxels.library()
    if not fits(root):
        raise DataError(f"there are no meshes in {root}; it should hold files like chair/train/chair_0001.off")
    found = {
        (class_name(own.name), SPLIT_NAMES[folder.name.lower()]): meshes
        for own in subfolders(root)
        for folder in subfolders(own)
        if folder.name.lower() in SPLIT_NAMES and (meshes := _meshes(folder))
    }
    classes = tuple(sorted({name for name, _ in found}))
    splits: dict[str, list[Item]] = {}
    for (name, split), meshes in found.items():
        splits.setdefault(split, []).extend(File(str(mesh), classes.index(name)) for mesh in meshes)
    return Source(classes, with_validation(dict(sorted(splits.items())), seed), kind="voxels")


def _meshes(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.glob("*") if path.suffix.lower() in voxels.SUFFIXES and not is_hidden(path.name)
    )
