"""A folder for each class, with split folders above them, below them or nowhere."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from data_shards import voxels
from data_shards.errors import DataError
from data_shards.manifest import NO_LABEL
from data_shards.options import SourceOptions
from data_shards.sources.checks import table_cure
from data_shards.sources.source import Item, Source, class_name, label_numbers, some
from data_shards.sources.splits import SPLIT_WORDS, UNLABELLED_WORDS, is_structural, split_in, words
from data_shards.sources.tree import Tree

MOST_DEPTH = 100


class Place(NamedTuple):
    """What an image's folders say of it."""

    split: str | None
    label: str | None
    folder: str  # the split's


@dataclass
class Folder:
    """Only folders with images somewhere below them are made."""

    path: str = ""
    name: str = ""
    images: list[str] = field(default_factory=list)
    children: dict[str, "Folder"] = field(default_factory=dict)

    def walk(self) -> Iterator[str]:
        yield from self.images
        for child in self.children.values():
            yield from child.walk()

    def unwrapped(self, classes: Iterable[str] = ()) -> "Folder":
        """An archive usually unpacks into one more folder, which must not be taken for the only class."""
        child = next(iter(self.children.values()), None)
        if child is None or len(self.children) > 1 or self.images or child.images or child.name in classes:
            return self
        return child.unwrapped(classes)

    @property
    def has_classes(self) -> bool:
        return len(self.unwrapped().children) > 1

    @property
    def named(self) -> list["Folder"]:
        """The children whose names mention a split."""
        return [child for child in self.children.values() if split_in(child.name)]


def read(tree: Tree, options: SourceOptions) -> Source:
    if not tree.images:
        raise DataError(f"there are no images in {tree.location}; it should hold a folder of images for each class")
    return _source(tree, places(tree.images, tree))


def has_meshes(tree: Tree) -> bool:
    """ModelNet's layout: CLASS/SPLIT/MESH."""
    return any(path.count("/") >= 2 and split_in(path.split("/")[-2]) for path in tree.ending(voxels.SUFFIXES))


def read_meshes(tree: Tree, options: SourceOptions) -> Source:
    voxels.library()
    if not has_meshes(tree):
        raise DataError(f"there are no meshes in {tree.location}; it should hold files like chair/train/chair_0001.off")
    return _source(tree, places(tree.ending(voxels.SUFFIXES), tree))


def read_unlabelled(tree: Tree, options: SourceOptions) -> Source:
    """Every image, at any depth."""
    if not tree.images:
        raise DataError(f"there are no images in {tree.location}")
    return Source((), {"train": [tree.item(path, NO_LABEL) for path in tree.images]})


def places(paths: Iterable[str], tree: Tree) -> dict[str, Place]:
    """Images that lie beside the splits have no place."""
    top = Folder()
    for path in paths:
        folder, parts = top, path.split("/")
        if len(parts) > MOST_DEPTH:
            raise DataError(f"{tree.location} has folders over the limit of {MOST_DEPTH} deep; give an inner one")
        for name in parts[:-1]:
            if name not in folder.children:
                folder.children[name] = Folder(f"{folder.path}{name}/", name)
            folder = folder.children[name]
        folder.images.append(path)
    return _places(top, tree)


def _places(top: Folder, tree: Tree) -> dict[str, Place]:
    if _has_splits_below_classes(top):
        return _splits_below_classes(top, tree)
    if len(top.children) == 1 and not top.images:
        (only,) = top.children.values()
        is_split = only.name.lower() in SPLIT_WORDS and not _holders_of_splits(only, tree)
        if only.children and not is_split and (not only.images or _holders_of_splits(only, tree)):
            return _places(only, tree)
    holders = _holders_of_splits(top, tree)
    if len(holders) > 1:
        raise DataError(
            f"{tree.location} holds several data sets, in {some(own.path for own in holders)}; give one of them"
        )
    if not holders and _holds_only_splits(top):
        holders = [top]
    return _splits_above_classes(holders[0]) if holders else _classes(top, None)


def _holds_only_splits(folder: Folder) -> bool:
    return bool(folder.named) and not _others(folder)


def _others(folder: Folder) -> list[str]:
    """The children that could be classes."""
    return [name for name in folder.children if not split_in(name) and UNLABELLED_WORDS.isdisjoint(words(name))]


def _holders_of_splits(folder: Folder, tree: Tree) -> list[Folder]:
    """The topmost folders that hold split folders, which hold class folders."""
    # Among vehicles, "train" is a class: it holds images, not class folders.
    labelled = [own for own in folder.named if own.has_classes and not _holds_only_splits(own.unwrapped())]
    if not labelled:
        return [found for child in folder.children.values() for found in _holders_of_splits(child, tree)]
    others = _others(folder)
    if len(others) > 1 and len({split_in(own.name) for own in folder.named}) == 1:
        raise DataError(
            f"{tree.name(labelled[0].path)} may be a split, or a class like {some(others, 3)}; if it is a split, give "
            "that folder, and if it is a class, take its images out of their subfolders"
        )
    return [folder]


def _has_splits_below_classes(top: Folder) -> bool:
    divided = [own for own in top.children.values() if _holds_only_splits(own) and not own.images]
    flat = [own for own in divided if not any(split.has_classes for split in own.named)]
    return len(top.children) > 1 and 2 * len(flat) > len(top.children) and not _holds_only_splits(top)


def _splits_below_classes(top: Folder, tree: Tree) -> dict[str, Place]:
    found: dict[str, Place] = {}
    for own in top.children.values():
        if not own.named:
            raise DataError(f"{tree.name(own.path)} has no split folders, as the other classes do; add or remove it")
        for split in own.named:
            found |= dict.fromkeys(split.walk(), Place(split_in(split.name), class_name(own.name), top.path))
    return found


def _splits_above_classes(holder: Folder) -> dict[str, Place]:
    found: dict[str, Place] = {}
    known: set[str] = set()
    for folder in sorted(holder.named, key=lambda own: split_in(own.name) != "train"):
        split, inner = split_in(folder.name), folder.unwrapped(known)
        names = set(map(class_name, inner.children))
        # A competition's test images are put in one folder, such as "unknown", so that ImageFolder loads them.
        is_placeholder = len(names) == 1 and (
            any(map(is_structural, names)) or (split == "test" and known and not names & known)
        )
        found |= (
            dict.fromkeys(folder.walk(), Place(split, None, folder.path)) if is_placeholder else _classes(inner, split)
        )
        known |= names if split == "train" else set()
    return found


def _classes(folder: Folder, split: str | None) -> dict[str, Place]:
    found = dict.fromkeys(folder.images, Place(split, None, folder.path))
    for own in folder.children.values():
        found |= dict.fromkeys(own.walk(), Place(split, class_name(own.name), folder.path))
    return found


def _source(tree: Tree, found: dict[str, Place]) -> Source:
    kinds = set(found.values())
    labelled = {place.folder: place.split for place in sorted(kinds, key=str) if place.label}
    for path, place in found.items():
        if not place.label and (place.split != "test" or place.folder in labelled or not labelled):
            raise DataError(
                f"{tree.name(path)} is in no class folder, so it has no label; put each image in a folder named for "
                f"its class, or {table_cure(tree)}"
                + " (for ImageNet, LOC_val_solution.csv or ILSVRC2012_devkit_t12.tar.gz)"
                * ("ILSVRC" in path)
            )
    for split in set(labelled.values()):
        if len(twice := [folder for folder in labelled if labelled[folder] == split]) > 1:
            raise DataError(f"both {tree.name(twice[0])} and {tree.name(twice[1])} name the {split} split; keep one")
    classes = tuple(sorted({place.label for place in kinds if place.label}))
    labels = label_numbers(classes)
    splits: dict[str, list[Item]] = {}
    for path in tree.files:
        if (own := found.get(path)) and own.label:
            splits.setdefault(own.split or "train", []).append(tree.item(path, labels[own.label]))
    return Source(classes, splits)
