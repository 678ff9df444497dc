"""WebDataset shards made by others, local or on S3. They are indexed where they lie."""

import json
import re
from itertools import groupby
from pathlib import Path, PurePosixPath
from tarfile import TarInfo
from typing import IO

import numpy as np
from braceexpand import braceexpand

from data_shards import storage
from data_shards.errors import DataError
from data_shards.images import Picture
from data_shards.manifest import Manifest, Shard, ShardSet, Span, index_rows, write_manifest, write_split
from data_shards.parallel import in_parallel
from data_shards.sources.archives import members
from data_shards.sources.folders import SPLIT_NAMES, validation_mask
from data_shards.sources.label_files import matching_lines
from data_shards.sources.source import is_hidden, is_image, refuse_unusable

LAYOUT = "webdataset"
CLASS_LIST = "classes.txt"

Parts = list[tuple[Shard, np.ndarray]]


def shards_in(folder: str) -> list[str]:
    """The tars in a folder, and in split folders under it."""
    places = [folder, *(storage.join(folder, name) for name in SPLIT_NAMES)]
    return [
        storage.join(place, name)
        for place in places
        for name in sorted(storage.sizes(place))
        if name.endswith(".tar") and not is_hidden(name)
    ]


def find_shards(location: str) -> list[str]:
    """The shards that a folder, a tar's name or a brace pattern stands for."""
    if location.endswith((".tar", "}")):
        try:
            return list(braceexpand(location))
        except ValueError:
            raise DataError(f"the braces in {location} do not match; write them like train-{{000..127}}.tar") from None
    if shards := shards_in(location):
        return shards
    if storage.is_remote(location):
        raise DataError(f"there is no shard set, and no WebDataset shard, at {location}; write one with `pacfno shard`")
    if Path(location).exists():
        raise DataError(f"{location} is not a folder of images or shards; if it is an archive, unpack it")
    raise DataError(f"{location} does not exist; give a shard set, a folder of images, or demo")


def fingerprint(shards: list[str]) -> str:
    return repr([(location, storage.stamp(location)) for location in (*shards, *_class_lists(shards))])


def index_shards(shards: list[str], out: str, seed: int, skip_bad: bool) -> ShardSet:
    """Read each shard once, and write in `out` a manifest that points to them."""
    splits: dict[str, Parts] = {}
    bad: dict[str, str] = {}
    for shard, rows, unusable in in_parallel(_index, shards, "Indexing"):
        splits.setdefault(_split_of(shard.path), []).append((shard, rows))
        bad |= unusable
    refuse_unusable(bad, skip_bad)
    if "val" not in splits:
        splits |= {"val": splits.pop("test")} if "test" in splits else _divided(splits["train"], seed)
    labels = {name: np.concatenate([rows["label"] for _, rows in parts]) for name, parts in splits.items()}
    classes = _classes(shards, 1 + max(int(found.max()) for found in labels.values()))
    written = {name: write_split(out, name, parts, _looks_shuffled(labels[name])) for name, parts in splits.items()}
    return write_manifest(out, Manifest(classes=classes, splits=written, skipped=bad))


def _index(location: str) -> tuple[Shard, np.ndarray, dict[str, str]]:
    spans, bad = [], {}
    with storage.fetched(location) as path, path.open("rb") as file:
        listed = [member for member in members(file, location) if not is_hidden(PurePosixPath(member.name).name)]
        for key, group in groupby(listed, _key):
            fields = {member.name[len(key) + 1 :].lower(): member for member in group}
            start = min(member.offset for member in fields.values())
            image = next((member for member in fields.values() if is_image(member.name)), None)
            if image is None:
                continue
            label = _label(file, fields, f"{location}:{key}")
            try:
                Picture(_content(file, image)).pixels(spare=8)
                spans.append(Span(start, image.offset_data - start, image.size, label))
            except DataError as error:
                bad[f"{location}:{image.name}"] = str(error)
        if not spans and not bad:
            raise DataError(f"{location} holds no WebDataset samples, such as KEY.jpg with KEY.cls")
        return Shard(path=location, count=len(spans), size=path.stat().st_size), index_rows(file, spans), bad


def _key(member: TarInfo) -> str:
    """WebDataset's rule: a key ends at the first dot of the file's name."""
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _content(file: IO[bytes], member: TarInfo) -> bytes:
    file.seek(member.offset_data)
    return file.read(member.size)


def _label(file: IO[bytes], fields: dict[str, TarInfo], sample: str) -> int:
    try:
        label = int(
            _content(file, fields["cls"]) if "cls" in fields else json.loads(_content(file, fields["json"]))["label"]
        )
    except (KeyError, ValueError, TypeError):
        label = -1
    if label < 0:
        raise DataError(
            f'{sample} has no label; each sample needs a class number in KEY.cls, or as "label" in KEY.json'
        )
    return label


def _split_of(location: str) -> str:
    """The last word, of the shard's name or else its folder's, that names a split."""
    folder, name = location.lower().split("/")[-2:]
    named = [SPLIT_NAMES[word] for word in [folder, *re.findall("[a-z]+", name)] if word in SPLIT_NAMES]
    return named[-1] if named else "train"


def _divided(parts: Parts, seed: int) -> dict[str, Parts]:
    held = validation_mask(np.concatenate([rows["label"] for _, rows in parts]), seed)
    masks = np.split(held, np.cumsum([len(rows) for _, rows in parts])[:-1])
    return {
        name: [
            (shard.model_copy(update={"count": int((mask == side).sum())}), rows[mask == side])
            for (shard, rows), mask in zip(parts, masks, strict=True)
        ]
        for name, side in (("train", False), ("val", True))
    }


def _looks_shuffled(labels: np.ndarray) -> bool:
    by_chance = np.square(np.bincount(labels) / len(labels)).sum()
    return len(labels) < 2 or bool((labels[1:] == labels[:-1]).mean() < (1 + 3 * by_chance) / 4)


def _class_lists(shards: list[str]) -> list[str]:
    folder = shards[0].rpartition("/")[0]
    above, _, name = folder.rpartition("/")
    places = [folder, above] if name in SPLIT_NAMES else [folder]
    return [storage.join(place, CLASS_LIST) for place in places if CLASS_LIST in storage.sizes(place)]


def _classes(shards: list[str], count: int) -> tuple[str, ...]:
    if lists := _class_lists(shards):
        names = tuple(name for (name,) in matching_lines(lists[0], "(.+)", "tench"))
        if len(names) < count or len(set(names)) < len(names):
            raise DataError(f"{lists[0]} should name {count} different classes, one a line, in the labels' order")
        return names
    if count <= 1000 and re.search(r"imagenet[-_]?1k" if count < 1000 else "imagenet|ilsvrc", shards[0].lower()):
        from timm.data import ImageNetInfo  # slow to import

        return tuple(ImageNetInfo().label_names())
    return tuple(map(str, range(count)))
