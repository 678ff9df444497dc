"""The one check on what any reader has made of a source, and the list of what it left unread."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from data_shards.errors import DataError
from data_shards.images import SUFFIXES as IMAGE_SUFFIXES
from data_shards.manifest import MOST_CLASSES
from data_shards.sources import archives
from data_shards.sources.source import Source, counted, folder_of, printable, some, stem, suffix
from data_shards.sources.splits import SPLIT_WORDS, is_generic, is_structural
from data_shards.sources.tree import Tree

MOST_LINES = 200
TABLES = (".csv", ".tsv")
FILES_NAMED = 6  # in one folder; more are counted
BY_FOLDERS = "or, if the folders are the classes, run `pacfno shard SOURCE OUT --layout folders`"
AS_COCO = "export them as COCO's JSON"
# A suffix of files that each label one image -> what such a file holds, its name, and the cure.
SIDECARS = {
    ".txt": (rb"^\s*\d+(?: +[01](?:\.\d+(?:e-\d+)?)?){4}", "YOLO's boxes, which are not read", AS_COCO),
    ".xml": (rb"<bndbox", "Pascal VOC's boxes, which are not read", AS_COCO),
    ".json": (rb'"shapes"', "LabelMe's shapes, which are not read", AS_COCO),
    ".cls": (
        rb"\d",
        "a WebDataset label, and is not with its image in a plain tar",
        "gunzip or unzip the shards, and keep each sample's files together (`tar --sort=name`)",
    ),
}


def check_names(classes: Sequence[str], tree: Tree) -> None:
    like_splits = [name for name in classes if name.lower() in SPLIT_WORDS]
    if odd := list(filter(is_structural, classes)) or like_splits * (len(like_splits) > 1):
        raise DataError(
            f"{tree.location} would have classes named like parts of a data set: {some(odd)}; give the folder that "
            f"holds the class folders, or rename what really is a class, or {table_cure(tree)}"
        )


def table_cure(tree: Tree) -> str:
    """For images whose folders give no labels. It names a table that might have."""
    if not (unread := _unread_label_files(tree)):
        return "add a CSV file of images and labels"
    if suffix(unread[0]) in TABLES:
        return f"mend {printable(unread[0])}, in which no labels for them were found"
    return f"save the labels as a CSV file, since {printable(unread[0])} is not read"


def check_class_folders(source: Source, tree: Tree) -> None:
    """Refuse folders that were taken for classes only because nothing else fitted."""
    if _unread_label_files(tree) and (len(source.classes) == 1 or any(map(is_generic, source.classes))):
        raise DataError(
            f"the folders of {tree.location} do not look like classes: {some(source.classes)}; {table_cure(tree)}, "
            f"{BY_FOLDERS}"
        )
    inner: dict[int, set[str]] = defaultdict(set)
    for item in source.splits["train"] if list(source.splits) == ["train"] else ():
        inner[item.label].add(item.name.split("/")[-2])
    shared = set.intersection(*inner.values()) if len(inner) > 1 else set()
    if len(shared) >= max(len(inner), 2):
        raise DataError(
            f"the folders {some(source.classes)} of {tree.location} each hold {some(sorted(shared))}, so they may be "
            f"splits; name them train and val, or give one of them, {BY_FOLDERS}"
        )


def _unread_label_files(tree: Tree) -> list[str]:
    found = tree.ending(TABLES) + tree.ending((".xlsx", ".xls", ".ods", ".json", ".mat"))
    return [path for path in found if path not in tree.used and "submission" not in path.lower()]


def check_classes(classes: Sequence[str], labels: Mapping[str, np.ndarray], declared: bool, where: str) -> None:
    """`labels` are each split's. `declared` says that the classes come from a list, and may well lack samples."""
    if len(classes) > MOST_CLASSES:
        raise DataError(f"{where} has {len(classes):,} classes, over the limit of {MOST_CLASSES:,}; check its labels")
    if "train" not in labels:
        return
    for split, own in labels.items():
        untrained = ~np.isin(own, labels["train"])
        if untrained.mean() > (0.5 if declared else 0):
            only_here = some(repr(classes[label]) for label in np.unique(own[untrained]))
            only_there = some(repr(classes[label]) for label in np.setdiff1d(labels["train"], own))
            raise DataError(
                f"the splits of {where} have different classes: {only_here} only in {split}"
                f"{f', and {only_there} only in train' * bool(only_there)}; give a class the same name in each, "
                "or remove it"
            )


def check_label_files(tree: Tree) -> None:
    """Refuse to go by folders where a file for each image says that its labels lie elsewhere."""
    stems = set(map(stem, tree.images))
    beside = defaultdict(list)
    for path in tree.ending(SIDECARS):
        if stem(path) in stems:
            beside[suffix(path)].append(path)
    for ending, paths in beside.items():
        if 4 * len(paths) < len(stems):
            continue
        pattern, cause, cure = SIDECARS[ending]
        if any(re.search(pattern, tree.peek(path)) for path in paths[:20]):
            raise DataError(f"{tree.name(paths[0])} holds {cause}; {cure}, {BY_FOLDERS}")


def unused(tree: Tree, samples: Collection[str]) -> list[str]:
    """A line for each folder or file that was not read, apart from a README and a licence."""
    read = {*samples, *tree.used, *tree.unlabelled}
    in_use = {"", *(own[: at + 1] for own in set(map(folder_of, read)) for at, c in enumerate(own) if c == "/")}
    left: dict[str, list[str]] = defaultdict(list)
    for path in tree.files:
        if path not in read and not re.match(r"(?i)readme|licen[cs]e", stem(path)):
            ancestors = (path[: at + 1] for at, character in enumerate(path) if character == "/")
            left[next((own for own in ancestors if own not in in_use), folder_of(path))].append(path)
    lines = [f"{path}, {counted(count, 'unlabelled image')}" for path, count in tree.unlabelled.items()]
    for folder, paths in sorted(left.items(), key=lambda pair: (pair[0] in in_use, pair[0].count("/"))):
        lines += _described(folder, paths, whole=folder not in in_use)
    return list(map(printable, lines[:MOST_LINES])) + [f"{len(lines) - MOST_LINES:,} more"] * (len(lines) > MOST_LINES)


def _described(folder: str, paths: list[str], whole: bool) -> list[str]:
    images = [path for path in paths if suffix(path) in IMAGE_SUFFIXES]
    others = [path for path in paths if suffix(path) not in IMAGE_SUFFIXES]
    lines = []
    if images:
        folders = len(set(map(folder_of, images)))
        amount = (
            counted(len(images), "unlabelled image")
            if folders == 1
            else f"{len(images):,} images in {folders:,} folders"
        )
        lines.append(f"{folder}, {amount}" if whole else f"{amount} in {folder or 'the top folder'}: {some(images, 3)}")
    kinds = Counter(archives.archive_suffix(path) or suffix(path) for path in others)
    lines += [path for path in others if kinds[archives.archive_suffix(path) or suffix(path)] <= FILES_NAMED]
    many = {kind: count for kind, count in kinds.items() if count > FILES_NAMED}
    return lines + [
        f"{count:,} {kind or 'other'} files in {folder or 'the top folder'}" for kind, count in many.items()
    ]
