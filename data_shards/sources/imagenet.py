"""ImageNet as it is downloaded: the official tars, Kaggle's layout, or folders unpacked from either."""

import re

from data_shards.errors import DataError
from data_shards.options import SourceOptions
from data_shards.sources import label_files
from data_shards.sources.archives import archive_suffix
from data_shards.sources.source import Item, Source, folder_of, label_numbers, stem
from data_shards.sources.splits import split_in
from data_shards.sources.tree import Tree

TRAIN, VAL = "ILSVRC2012_img_train", "ILSVRC2012_img_val"
DEVKIT, SOLUTION, MAPPING = "ILSVRC2012_devkit_t12", "LOC_val_solution.csv", "LOC_synset_mapping.txt"
KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
ARCHIVES = (f"{TRAIN}.tar", f"{VAL}.tar", f"{DEVKIT}.tar.gz")
MARKERS = (*ARCHIVES, DEVKIT, SOLUTION, MAPPING, KAGGLE_IMAGES)


def fits(tree: Tree) -> bool:
    return tree.root((*MARKERS, TRAIN, VAL)) is not None


def unpacked(tree: Tree) -> Tree:
    """With the official archives open, and the tar for each class that is in the first."""
    root = tree.root(MARKERS) or ""
    tree = tree.unpacked(
        root + name for name in ARCHIVES if root + name in tree and root + name.partition(".")[0] not in tree
    )
    return tree.unpacked(path for path in tree.files if folder_of(path) == f"{root}{TRAIN}/" and archive_suffix(path))


def read(tree: Tree, options: SourceOptions) -> Source:
    root = tree.root((*MARKERS, TRAIN, VAL)) or ""
    images = f"{root}{KAGGLE_IMAGES}/" if root + KAGGLE_IMAGES in tree else root
    found: dict[str, list[tuple[str, str]]] = {}
    for split, official in (("train", TRAIN), ("val", VAL)):
        named = sorted(
            own for own in tree.folders if folder_of(own) == images and split_in(own[len(images) :]) == split
        )
        folder = root + official if root + official in tree else named[0] if named else None
        if paths := [path for path in tree.images if folder and path.startswith(f"{folder}/")]:
            found[split] = _labelled(tree, root, paths, f"{folder}/")
    if not found:
        raise DataError(
            f"{tree.location} has ImageNet's label files but no images: no {TRAIN}.tar, {VAL}.tar, train or val"
        )
    seen = {synset for pairs in found.values() for _, synset in pairs}
    listed = _all_synsets(tree, root)
    classes = tuple(sorted(listed or seen))  # the order of every pretrained head
    if unknown := seen.difference(classes):
        raise DataError(f"{tree.location} has images of the class {min(unknown)}, which its class list lacks")
    labels = label_numbers(classes)
    splits: dict[str, list[Item]] = {
        split: [tree.item(path, labels[synset]) for path, synset in pairs] for split, pairs in found.items()
    }
    return Source(classes, splits, declared=bool(listed))


def _labelled(tree: Tree, root: str, paths: list[str], folder: str) -> list[tuple[str, str]]:
    if all(folder_of(path) != folder for path in paths):
        return [(path, path[len(folder) :].partition("/")[0]) for path in paths]
    synsets = _solution(tree, root + SOLUTION) if root + SOLUTION in tree else _ground_truth(tree, root)
    if unlabelled := [path for path in paths if stem(path) not in synsets]:
        raise DataError(f"the label file in {tree.location} has no line for {unlabelled[0]}; download it again")
    return [(path, synsets[stem(path)]) for path in paths]


def _solution(tree: Tree, file: str) -> dict[str, str]:
    """In each row, an image's name and a synset before its boxes. A row with neither is a title or the header."""
    synsets: dict[str, str] = {}
    for _, cells in label_files.rows(tree.read(file), tree.name(file)):
        if boxes := next(filter(None, (re.match(r"n\d{8}\b(?!_)", cell) for cell in cells)), None):
            synsets |= {stem(cell): boxes[0] for cell in cells if cell != boxes.string}
    return synsets


def _ground_truth(tree: Tree, root: str) -> dict[str, str]:
    """The devkit numbers its classes in an order of its own, so its labels go through synsets."""
    if not (by_number := _devkit_synsets(tree, root)):
        raise DataError(
            f"the validation images in {tree.location} have no labels; put {DEVKIT}.tar.gz or {SOLUTION} there"
        )
    file = f"{root}{DEVKIT}/data/ILSVRC2012_validation_ground_truth.txt"
    numbers = label_files.text(tree.read(file), tree.name(file)).split()
    if not numbers or not set(numbers) <= set(by_number):
        raise DataError(f"the validation labels in {tree.name(file)} are missing or damaged; download it again")
    return {f"ILSVRC2012_val_{line:08d}": by_number[number] for line, number in enumerate(numbers, 1)}


def _all_synsets(tree: Tree, root: str) -> set[str]:
    if (file := root + MAPPING) not in tree:
        return set(_devkit_synsets(tree, root).values())
    lines = label_files.matching_lines(tree.read(file), tree.name(file), r"(n\d{8})\b.*", "n01440764 tench")
    return {synset for (synset,) in lines}


def _devkit_synsets(tree: Tree, root: str) -> dict[str, str]:
    """The devkit's class number, as text -> synset."""
    file = f"{root}{DEVKIT}/data/meta.mat"
    synsets = label_files.matlab(tree.read(file), tree.name(file), "synsets") if root + DEVKIT in tree else []
    return {str(int(s["ILSVRC2012_ID"])): s["WNID"] for s in synsets if s["num_children"] == 0}
