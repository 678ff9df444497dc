"""Fine-grained sets, as published: the PAC-FNO paper's five, and CUB-200. Validation is the published test split."""

from typing import Any

from data_shards.errors import DataError
from data_shards.options import SourceOptions
from data_shards.sources import label_files
from data_shards.sources.source import Source, class_name, label_numbers
from data_shards.sources.tree import Tree

GAP = r"[\s,;]+"
CARS_TEST = "cars_test_annos_withlabels.mat"
MARKERS = {
    "pets": ("annotations/trainval.txt", "annotations/list.txt"),
    "flowers": ("imagelabels.mat", "setid.mat"),
    "aircraft": ("data/images_variant_test.txt", "images_variant_test.txt"),
    "food": ("meta/train.txt", "meta/test.txt"),
    "cars": ("devkit/cars_meta.mat", CARS_TEST),
    "cub": ("train_test_split.txt",),
}

Listed = tuple[str, list[tuple[str, str]]]  # a label file, and the (image, class name) pairs that it lists


def fits(layout: str, tree: Tree) -> bool:
    root = tree.root(MARKERS[layout])
    return root is not None and (layout != "cub" or f"{root}images.txt" in tree)


def pets(tree: Tree, options: SourceOptions) -> Source:
    root = tree.root(MARKERS["pets"]) or ""

    def listed(file: str) -> Listed:
        lines = _lines(tree, file, rf"((\w+)_\d+)(?:{GAP}\d+){{3}}", "Abyssinian_100 1 1 1")
        return file, [(f"{root}images/{image}.jpg", breed) for image, breed in lines]

    return _source(tree, listed(f"{root}annotations/trainval.txt"), listed(f"{root}annotations/test.txt"))


def food(tree: Tree, options: SourceOptions) -> Source:
    root = tree.root(MARKERS["food"]) or ""

    def listed(file: str) -> Listed:
        lines = _lines(tree, file, r"((\w+)/\w+)", "apple_pie/1005649")
        return file, [(f"{root}images/{image}.jpg", dish) for image, dish in lines]

    return _source(tree, listed(f"{root}meta/train.txt"), listed(f"{root}meta/test.txt"))


def aircraft(tree: Tree, options: SourceOptions) -> Source:
    root = tree.root(MARKERS["aircraft"]) or ""
    data = f"{root}data/" if f"{root}data/images_variant_test.txt" in tree else root

    def listed(file: str) -> Listed:
        lines = _lines(tree, file, rf"(\d{{1,7}}){GAP}(.+)", "1025794 707-320")
        # A spreadsheet drops the leading zeros of the image numbers.
        return file, [(f"{data}images/{int(image):07d}.jpg", " ".join(name.split())) for image, name in lines]

    return _source(tree, listed(f"{data}images_variant_train.txt"), listed(f"{data}images_variant_test.txt"))


def flowers(tree: Tree, options: SourceOptions) -> Source:
    root = tree.root(MARKERS["flowers"]) or ""
    labels = _matlab(tree, file := f"{root}imagelabels.mat", "labels")

    def listed(variable: str) -> Listed:
        # The set publishes no class names, only numbers.
        numbers = _matlab(tree, f"{root}setid.mat", variable)
        return file, [(f"{root}jpg/image_{n:05d}.jpg", f"flower {labels[n - 1]:03d}") for n in numbers]

    return _source(tree, listed("trnid"), listed("tstid"))


def cars(tree: Tree, options: SourceOptions) -> Source:
    root = tree.root(MARKERS["cars"]) or ""
    names = tuple(_matlab(tree, f"{root}devkit/cars_meta.mat", "class_names"))
    with_labels = [file for file in (root + CARS_TEST, f"{root}devkit/{CARS_TEST}") if file in tree]
    if not with_labels:
        raise DataError(
            f"the devkit's cars_test_annos.mat has no labels; put {CARS_TEST}, published apart, in {tree.name(root)}"
        )

    def listed(file: str, folder: str) -> Listed:
        rows = _matlab(tree, file, "annotations")
        if not all("class" in row for row in rows):
            raise DataError(f"{tree.name(file)} has no labels; it should be the published {CARS_TEST}")
        folder = f"{folder}/{folder}" if f"{root}{folder}/{folder}" in tree else folder  # as Kaggle's copy unpacks
        return file, [(f"{root}{folder}/{row['fname']}", names[row["class"] - 1]) for row in rows]

    train = listed(f"{root}devkit/cars_train_annos.mat", "cars_train")
    return _source(tree, train, listed(with_labels[0], "cars_test"), names)


def cub(tree: Tree, options: SourceOptions) -> Source:
    root = tree.root(MARKERS["cub"]) or ""
    images = _lines(tree, f"{root}images.txt", rf"(\S+?){GAP}(([^/]+)/.+)", "1 001.Black_footed_Albatross/a.jpg")
    file = f"{root}train_test_split.txt"
    sides = {line[0]: line[1] for line in _lines(tree, file, rf"(\S+?){GAP}([01])", "1 0")}
    train, test = (
        (file, [(f"{root}images/{image}", class_name(bird)) for id, image, bird in images if sides.get(id) == side])
        for side in "10"
    )
    return _source(tree, train, test)


def _lines(tree: Tree, file: str, pattern: str, example: str) -> list[tuple[str, ...]]:
    return label_files.matching_lines(tree.read(file), tree.name(file), pattern, example)


def _matlab(tree: Tree, file: str, variable: str) -> Any:
    return label_files.matlab(tree.read(file), tree.name(file), variable)


def _source(tree: Tree, train: Listed, test: Listed, declared: tuple[str, ...] = ()) -> Source:
    """Without a class list, the classes are in alphabetical order."""
    names = {name for _, pairs in (train, test) for _, name in pairs}
    classes = declared or tuple(sorted(names, key=lambda name: (name.lower(), name)))
    labels, splits = label_numbers(classes), {}
    for split, (file, pairs) in (("train", train), ("test", test)):
        if not pairs:
            raise DataError(f"{tree.name(file)} lists no images")
        if not any(path in tree.files for path, _ in pairs):
            raise DataError(
                f"none of the images that {tree.name(file)} lists is there; the first should be {pairs[0][0]}"
            )
        splits[split] = [tree.item(path, labels[name]) for path, name in pairs]
    return Source(classes, splits, declared=bool(declared))
