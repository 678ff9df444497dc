"""COCO's layout: `annotations/instances_train2017.json` and `train2017/`, and the same for val."""

import codecs
import json
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, FiniteFloat, PositiveInt, ValidationError

from data_shards import storage
from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.sources.folders import with_validation
from data_shards.sources.label_files import content
from data_shards.sources.source import Item, Source, class_name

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


class Instances(BaseModel):
    images: list[Image]
    annotations: list[Annotation]
    categories: list[Category]


class Scene(NamedTuple):
    """An image with its objects. A fault is raised on reading, so that it is listed, or skipped, with all others."""

    name: str
    label: int  # of its first object, by which a part is held out
    annotation: bytes
    fault: str | None

    def read(self) -> bytes:
        if self.fault:
            raise DataError(self.fault)
        data, stated = storage.read(self.name), json.loads(self.annotation)
        picture = Picture(data)
        if (picture.width, picture.height) != (stated["width"], stated["height"]):
            raise DataError(
                f"upright it is {picture.width}×{picture.height}, but its boxes are for "
                f"{stated['width']}×{stated['height']}"
            )
        return data


def annotation_files(root: Path) -> list[Path]:
    files = root.glob("annotations/instances_*.json")
    return sorted(file for file in files if re.fullmatch(r"instances_(train|val)\d*", file.stem))


def read(root: Path, seed: int) -> Source:
    found: dict[str, tuple[Path, Path, Instances]] = {}
    for file in annotation_files(root):
        name = file.stem.removeprefix("instances_")
        split, folder = name.rstrip("0123456789"), root / name if (root / name).is_dir() else root / "images" / name
        if split in found and folder.is_dir():
            raise DataError(f"both {found[split][0]} and {file} hold the {split} split; keep one")
        if folder.is_dir():  # COCO's annotations come in one archive, even to those who fetch one split's images
            found[split] = (file, folder, _parsed(file))
    if not found:
        raise DataError(f"{root} needs annotations/instances_train2017.json, and its images in a folder train2017")
    classes = tuple(
        dict.fromkeys(class_name(own.name) for *_, instances in found.values() for own in instances.categories)
    )
    splits = {split: _scenes(*own, classes) for split, own in found.items()}
    return Source(classes, with_validation(splits, seed), kind="boxes")


def _parsed(file: Path) -> Instances:
    try:
        instances = Instances.model_validate_json(content(file).removeprefix(codecs.BOM_UTF8))
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "the file"
        raise DataError(f"{file} is not COCO annotations in UTF-8 JSON ({place}: {first['msg']})") from None
    if not instances.images or len({image.id for image in instances.images}) < len(instances.images):
        raise DataError(f"{file} lists no images, or gives two the same id")
    return instances


def _scenes(file: Path, folder: Path, instances: Instances, classes: tuple[str, ...]) -> list[Item]:
    labels = {own.id: classes.index(class_name(own.name)) for own in instances.categories}
    by_image = defaultdict(list)
    for annotation in instances.annotations:
        if annotation.category_id not in labels:
            raise DataError(
                f"annotation {annotation.id} in {file} has category {annotation.category_id}, which is not listed"
            )
        by_image[annotation.image_id].append(annotation)
    scenes: list[Item] = [_scene(folder, image, by_image.pop(image.id, []), labels) for image in instances.images]
    return scenes + [
        Scene(
            f"image {id} of {file}", 0, b"", f"annotation {own[0].id} is for this image, which the file does not list"
        )
        for id, own in by_image.items()
    ]


def _scene(folder: Path, image: Image, objects: list[Annotation], labels: dict[int | str, int]) -> Scene:
    faults = (
        f"the box {list(own.bbox)} of annotation {own.id} lies outside its {image.width}×{image.height} pixels"
        for own in objects
        if not _inside(own.bbox, image)
    )
    own_labels = [labels[own.category_id] for own in objects]
    annotation = {
        "width": image.width,
        "height": image.height,
        "boxes": [own.bbox for own in objects],
        "labels": own_labels,
        "areas": [own.bbox[2] * own.bbox[3] if own.area is None else own.area for own in objects],
        "crowd": [own.iscrowd for own in objects],
    }
    path = str(folder / image.file_name)
    return Scene(path, next(iter(own_labels), 0), json.dumps(annotation).encode(), next(faults, None))


def _inside(box: tuple[float, float, float, float], image: Image) -> bool:
    left, top, width, height = box
    overshoot = max(-left, -top, left + width - image.width, top + height - image.height)
    return min(width, height) >= 0 and overshoot <= ROUNDING
