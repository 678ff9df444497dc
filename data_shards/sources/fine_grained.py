"""The PAC-FNO paper's five fine-grained sets, as published. Validation is the published test split."""

from collections.abc import Mapping
from pathlib import Path

from data_shards.errors import DataError
from data_shards.sources.label_files import matching_lines, matlab
from data_shards.sources.source import Source, labelled

GAP = r"[\s,;]+"

# Split -> its label file, and the (image, class name) pairs that the file lists.
Listing = Mapping[str, tuple[Path, list[tuple[Path, str]]]]


def pets(root: Path, seed: int) -> Source:
    def listed(file: Path) -> tuple[Path, list[tuple[Path, str]]]:
        lines = matching_lines(file, rf"((\w+)_\d+)(?:{GAP}\d+){{3}}", "Abyssinian_100 1 1 1")
        return file, [(root / "images" / f"{image}.jpg", breed) for image, breed in lines]

    listing = {"train": listed(root / "annotations/trainval.txt"), "val": listed(root / "annotations/test.txt")}
    return _source(listing)


def food(root: Path, seed: int) -> Source:
    def listed(file: Path) -> tuple[Path, list[tuple[Path, str]]]:
        lines = matching_lines(file, r"((\w+)/\w+)", "apple_pie/1005649")
        return file, [(root / "images" / f"{image}.jpg", dish) for image, dish in lines]

    return _source({"train": listed(root / "meta/train.txt"), "val": listed(root / "meta/test.txt")})


def aircraft(root: Path, seed: int) -> Source:
    data = root / "data" if (root / "data/images_variant_test.txt").is_file() else root

    def listed(file: Path) -> tuple[Path, list[tuple[Path, str]]]:
        lines = matching_lines(file, rf"(\d{{1,7}}){GAP}(.+)", "1025794 707-320")
        # A spreadsheet drops the leading zeros of the image numbers.
        return file, [(data / "images" / f"{int(image):07d}.jpg", " ".join(name.split())) for image, name in lines]

    return _source(
        {"train": listed(data / "images_variant_train.txt"), "val": listed(data / "images_variant_test.txt")}
    )


def flowers(root: Path, seed: int) -> Source:
    file = root / "imagelabels.mat"
    labels = matlab(file, "labels")
    numbers = {"train": matlab(root / "setid.mat", "trnid"), "val": matlab(root / "setid.mat", "tstid")}
    # The set publishes no class names, only numbers.
    return _source(
        {
            split: (file, [(root / "jpg" / f"image_{n:05d}.jpg", f"flower {labels[n - 1]:03d}") for n in images])
            for split, images in numbers.items()
        }
    )


def cars(root: Path, seed: int) -> Source:
    names = tuple(matlab(root / "devkit/cars_meta.mat", "class_names"))
    test = "cars_test_annos_withlabels.mat"
    with_labels = [file for file in (root / test, root / "devkit" / test) if file.is_file()]
    if not with_labels:
        raise DataError(f"the devkit's cars_test_annos.mat has no labels; put {test}, published apart, in {root}")

    def listed(file: Path, folder: Path) -> tuple[Path, list[tuple[Path, str]]]:
        rows = matlab(file, "annotations")
        if not all("class" in row for row in rows):
            raise DataError(f"{file} has no labels; it should be the published {test}")
        folder = folder / folder.name if (folder / folder.name).is_dir() else folder  # as Kaggle's copy unpacks
        return file, [(folder / row["fname"], names[row["class"] - 1]) for row in rows]

    train = listed(root / "devkit/cars_train_annos.mat", root / "cars_train")
    return _source({"train": train, "val": listed(with_labels[0], root / "cars_test")}, names)


def _source(listing: Listing, classes: tuple[str, ...] | None = None) -> Source:
    """Without a class list, the classes are the training split's, in alphabetical order."""
    classes = classes or tuple(sorted({name for _, name in listing["train"][1]}, key=lambda name: (name.lower(), name)))
    return Source(classes, {split: labelled(pairs, classes, file) for split, (file, pairs) in listing.items()})
