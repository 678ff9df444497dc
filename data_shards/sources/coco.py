"""Boxes in COCO's JSON, as COCO publishes it and as Roboflow and CVAT export it: a file for each split."""

import codecs
import json
from collections import defaultdict

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from data_shards.errors import DataError
from data_shards.options import SourceOptions
from data_shards.sources.finder import Finder, key
from data_shards.sources.source import Fault, Item, Source, class_name, folder_of, label_numbers, stem
from data_shards.sources.splits import split_along, split_in
from data_shards.sources.tree import Tree

MOST_SEARCHED = 20  # more JSON files than this are each one image's
ROUNDING = 1.0  # pixels by which a box may pass its image's edge


class Image(BaseModel):
    id: int | str
    file_name: str
    width: PositiveInt
    height: PositiveInt


class Annotation(BaseModel):
    id: int | str | None = None
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]  # left, top, width, height
    area: FiniteFloat | None = None
    iscrowd: bool = False


class Category(BaseModel):
    id: int | str
    name: str
    supercategory: str | None = None


class Instances(BaseModel):
    images: list[Image]
    annotations: list[Annotation] = []
    categories: list[Category]


def annotation_files(tree: Tree) -> list[str]:
    """By COCO's own names, beside which lie its captions and keypoints, or else by their content."""
    files = tree.ending([".json"])
    if named := [path for path in files if stem(path).startswith("instances_") or stem(path).endswith(".coco")]:
        return named
    fields = (b'"images"', b'"categories"', b'"file_name"', b'"bbox"')
    return [path for path in files if len(files) <= MOST_SEARCHED and all(map(tree.peek(path).__contains__, fields))]


def read(tree: Tree, options: SourceOptions) -> Source:
    finder = Finder(tree.images)
    found: dict[str, tuple[str, Instances]] = {}
    for path in annotation_files(tree):
        split, instances = split_in(stem(path)) or split_along(folder_of(path)) or "train", _parsed(tree, path)
        # COCO's annotations come in one archive, even to those who fetch one split's images.
        present = any(key(image.file_name) in finder.by_key for image in instances.images)
        if not present or (split == "test" and not instances.annotations):
            continue
        if split in found:
            raise DataError(f"both {tree.name(found[split][0])} and {tree.name(path)} hold the {split} split; keep one")
        found[split], tree.used[path] = (path, instances), None
    if not found:
        raise DataError(
            f"{tree.location} needs boxes in a file like annotations/instances_train2017.json, and their images"
        )
    classes = _classes([instances for _, instances in found.values()])
    splits = {split: _scenes(tree, finder, split, *own, classes) for split, own in found.items()}
    return Source(classes, splits, declared=True)


def _parsed(tree: Tree, path: str) -> Instances:
    try:
        instances = Instances.model_validate_json(tree.peek(path).removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise DataError(f"{tree.name(path)} is not COCO annotations in UTF-8 JSON ({place}: {first['msg']})") from None
    if not instances.images or len({image.id for image in instances.images}) < len(instances.images):
        raise DataError(f"{tree.name(path)} lists no images, or gives two the same id")
    return instances


def _classes(files: list[Instances]) -> tuple[str, ...]:
    """Roboflow lists the parent of the categories as one more, which no object has."""
    names = []
    for instances in files:
        used = {annotation.category_id for annotation in instances.annotations}
        parents = {own.supercategory for own in instances.categories if own.supercategory != own.name}
        names += [own.name for own in instances.categories if own.id in used or own.name not in parents]
    return tuple(dict.fromkeys(map(class_name, names)))


def _scenes(
    tree: Tree, finder: Finder, split: str, path: str, instances: Instances, classes: tuple[str, ...]
) -> list[Item]:
    file, numbers = tree.name(path), label_numbers(classes)
    labels = {own.id: numbers[name] for own in instances.categories if (name := class_name(own.name)) in numbers}
    by_image = defaultdict(list)
    for annotation in instances.annotations:
        if annotation.category_id not in labels:
            raise DataError(
                f"annotation {annotation.id} in {file} has category {annotation.category_id}, which is not listed"
            )
        by_image[annotation.image_id].append(annotation)
    scenes = [
        _scene(
            tree, finder.find(image.file_name, folder_of(path), split, file), image, by_image.pop(image.id, []), labels
        )
        for image in instances.images
    ]
    return scenes + [
        Item(
            f"image {id} of {path}", 0, Fault(f"annotation {own[0].id} is for this image, which the file does not list")
        )
        for id, own in by_image.items()
    ]


def _scene(tree: Tree, path: str | None, image: Image, objects: list[Annotation], labels: dict[int | str, int]) -> Item:
    own_labels = [labels[own.category_id] for own in objects]
    annotation = {
        "width": image.width,
        "height": image.height,
        "boxes": [own.bbox for own in objects],
        "labels": own_labels,
        "areas": [own.bbox[2] * own.bbox[3] if own.area is None else own.area for own in objects],
        "crowd": [own.iscrowd for own in objects],
    }
    item = tree.item(path or image.file_name, next(iter(own_labels), 0))
    for own in objects:
        if not _inside(own.bbox, image):
            fault = (
                f"the box {list(own.bbox)} of annotation {own.id} lies outside its {image.width}×{image.height} pixels"
            )
            return item._replace(content=Fault(fault))
    return item._replace(annotation=json.dumps(annotation).encode())


def _inside(box: tuple[float, float, float, float], image: Image) -> bool:
    left, top, width, height = box
    overshoot = max(-left, -top, left + width - image.width, top + height - image.height)
    return min(width, height) >= 0 and overshoot <= ROUNDING
