"""ImageNet as it is downloaded: the official tars, Kaggle's layout, or folders unpacked from either."""

import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from data_shards.errors import DataError
from data_shards.sources import folders
from data_shards.sources.archives import Member, members
from data_shards.sources.label_files import content, matching_lines, matlab
from data_shards.sources.source import File, Item, Source, images_in, is_image, subfolders

TRAIN_TAR, VAL_TAR = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar"
DEVKIT, SOLUTION, MAPPING = "ILSVRC2012_devkit_t12", "LOC_val_solution.csv", "LOC_synset_mapping.txt"
KAGGLE_IMAGES = "ILSVRC/Data/CLS-LOC"
MARKERS = (TRAIN_TAR, VAL_TAR, DEVKIT, f"{DEVKIT}.tar.gz", SOLUTION, MAPPING, KAGGLE_IMAGES)

# An image's path, and where it lies if it is in a tar: (archive, start, size).
Found = tuple[str, tuple[str, int, int] | None]


def read(root: Path, seed: int) -> Source:
    images = root / KAGGLE_IMAGES if (root / KAGGLE_IMAGES).is_dir() else root
    unpacked = {
        folders.SPLIT_NAMES.get(folder.name.lower().removeprefix("ilsvrc2012_img_")): folder
        for folder in subfolders(images)
    }
    found: dict[str, list[tuple[Found, str]]] = {}
    for split, tar in (("train", root / TRAIN_TAR), ("val", root / VAL_TAR)):
        if tar.is_file():
            found[split] = list(_nested(tar)) if split == "train" else _label(root, list(_flat(tar)))
        elif split == "val" and split in unpacked and (loose := images_in(unpacked[split])):
            found[split] = _label(root, [(path, None) for path in loose])
        elif split in unpacked:
            by_class = folders.by_class(unpacked[split])
            found[split] = [((path, None), synset) for synset, paths in by_class.items() for path in paths]
    if not found:
        raise DataError(f"{root} has ImageNet's label files but no images: no {TRAIN_TAR}, {VAL_TAR}, train or val")
    seen = {synset for pairs in found.values() for _, synset in pairs}
    classes = tuple(sorted(_all_synsets(root) or seen))  # the order of every pretrained head
    if unknown := seen.difference(classes):
        raise DataError(f"{root} has images of the class {min(unknown)}, which its class list lacks")
    labels = {synset: label for label, synset in enumerate(classes)}
    splits = {split: [_item(image, labels[synset]) for image, synset in pairs] for split, pairs in found.items()}
    return Source(classes, folders.with_validation(splits, seed))


def _item(found: Found, label: int) -> Item:
    path, place = found
    return Member(place[0], path, place[1], place[2], label) if place else File(path, label)


def _flat(tar: Path, start: int = 0) -> Iterator[Found]:
    with tar.open("rb") as file:
        archive = str(tar)
        for member in sorted(members(file, archive, start), key=lambda member: member.name):
            if is_image(member.name):
                yield member.name, (archive, member.offset_data, member.size)


def _nested(tar: Path) -> Iterator[tuple[Found, str]]:
    with tar.open("rb") as file:
        inner = {PurePosixPath(m.name).name: m.offset_data for m in members(file, str(tar))}
    synsets = sorted(name.removesuffix(".tar") for name in inner if name.endswith(".tar") and name[0] != ".")
    if not synsets:
        raise DataError(f"{tar} should hold a tar for each class, and holds none")
    for synset in synsets:
        yield from ((image, synset) for image in _flat(tar, inner[f"{synset}.tar"]))


def _label(root: Path, images: list[Found]) -> list[tuple[Found, str]]:
    if (root / SOLUTION).is_file():
        pattern = r"(?i)ImageId\W+PredictionString|(\w+)[,;\s]+(n\d{8})\b.*"
        lines = matching_lines(root / SOLUTION, pattern, "ILSVRC2012_val_00000001,n01751748 111 108 441 193")
        synsets = {image: synset for image, synset in lines if image}
    elif by_number := _devkit_synsets(root):
        # The devkit numbers its classes in an order of its own, so its labels go through synsets.
        numbers = (
            (_devkit_file(root, "ILSVRC2012_validation_ground_truth.txt") or b"").decode("utf-8-sig", "replace").split()
        )
        if not numbers or not set(numbers) <= set(by_number):
            raise DataError(f"the validation labels in {root / DEVKIT} are missing or damaged; download it again")
        synsets = {f"ILSVRC2012_val_{line:08d}": by_number[number] for line, number in enumerate(numbers, 1)}
    else:
        raise DataError(f"the validation images in {root} have no labels; put {DEVKIT}.tar.gz or {SOLUTION} there")
    stems = [PurePosixPath(path).stem for path, _ in images]
    if unlabelled := [stem for stem in stems if stem not in synsets]:
        raise DataError(f"the label file in {root} has no line for {unlabelled[0]}; download it again")
    return [(image, synsets[stem]) for image, stem in zip(images, stems, strict=True)]


def _all_synsets(root: Path) -> set[str]:
    if (root / MAPPING).is_file():
        return {synset for (synset,) in matching_lines(root / MAPPING, r"(n\d{8})\b.*", "n01440764 tench")}
    return set(_devkit_synsets(root).values())


def _devkit_synsets(root: Path) -> dict[str, str]:
    """The devkit's class number, as text -> synset."""
    data = _devkit_file(root, "meta.mat")
    synsets = matlab(root / DEVKIT / "data/meta.mat", "synsets", data) if data else []
    return {str(int(s["ILSVRC2012_ID"])): s["WNID"] for s in synsets if s["num_children"] == 0}


def _devkit_file(root: Path, name: str) -> bytes | None:
    if (root / DEVKIT).is_dir():
        return content(root / DEVKIT / "data" / name)
    archive = root / f"{DEVKIT}.tar.gz"
    if not archive.is_file():
        return None
    try:
        with tarfile.open(archive) as tar:
            file = tar.extractfile(f"{DEVKIT}/data/{name}")
            return file.read() if file else None
    except (tarfile.TarError, KeyError, EOFError, OSError):
        raise DataError(f"{archive} is damaged, or has no data/{name}; download it again") from None
