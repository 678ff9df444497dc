"""WebDataset shards made by others, local or on S3. They are indexed where they lie."""

import json
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from tarfile import TarInfo
from typing import IO

import numpy as np

from data_shards import indexing, leaks, storage
from data_shards.errors import DataError, UnknownWhiteLevel
from data_shards.images import SUFFIXES, Picture
from data_shards.indexing import Part, Span
from data_shards.manifest import MOST_CLASSES, NO_LABEL, Manifest, ShardSet, write_manifest
from data_shards.options import Request
from data_shards.parallel import in_parallel
from data_shards.sources import archives, checks, class_names
from data_shards.sources.source import folder_of, printable, refuse_unusable, stem, suffix
from data_shards.sources.splits import split_along, split_in, with_validation, words
from data_shards.sources.tree import Tree

LAYOUT = "webdataset"
CLASS_LIST = "classes.txt"
MEMBERS_TRIED = 64
MOST_LABEL_BYTES = 1 << 20
NO_LABEL_CURE = 'each sample needs a class number in KEY.cls, or as "label" in KEY.json'


def fits(tree: Tree) -> bool:
    """Whether the first tar starts with labelled samples, and not with the files of some other layout."""
    for path in sorted(tree.ending(archives.SUFFIXES[1:]), key=lambda path: _split_of(path) == "test")[:1]:
        with suppress(*archives.DAMAGE, OSError), tarfile.open(fileobj=tree.files[path].open()) as tar:
            for member in islice(tar, MEMBERS_TRIED):
                file = tar.extractfile(member) if member.isfile() and suffix(member.name) == ".json" else None
                if suffix(member.name) == ".cls" or (file and "label" in _json(file.read(MOST_LABEL_BYTES))):
                    return True
    return False


def class_list(shard: str) -> str | None:
    """The file of names beside a shard, or beside its split's folder."""
    folder = shard.rpartition("/")[0]
    above, _, name = folder.rpartition("/")
    places = [folder, above] if split_in(name) else [folder]
    return next((storage.join(place, CLASS_LIST) for place in places if CLASS_LIST in storage.sizes(place)), None)


def index_shards(tree: Tree, out: str, request: Request, progress: bool) -> ShardSet:
    """Read each shard once, and write in `out` a manifest that points to them."""
    paths = _shards(tree, request)
    locations = [tree.plain(path).location for path in paths]
    found: dict[str, list[Part]] = {}
    bad: dict[str, str] = {}
    for path, (part, unusable) in zip(
        paths, in_parallel(_index, locations, "Indexing" if progress else None), strict=True
    ):
        split, unlabelled = _split_of(path), np.flatnonzero(part.rows["label"] == NO_LABEL)
        if split == "test" and len(unlabelled) == len(part.rows):
            tree.unlabelled[path] = len(part.rows)
            continue
        bad |= unusable
        if len(unlabelled):
            raise DataError(f"{folder_of(part.path)}{part.names[unlabelled[0]]} has no label; {NO_LABEL_CURE}")
        found.setdefault(split, []).append(part)
    skipped = refuse_unusable(bad, request.skip_bad)
    if not found or not all(len(indexing.labels_of(parts)) for parts in found.values()):
        raise DataError(f"a split of {tree.location} has no usable sample with a label; {NO_LABEL_CURE}")
    listed = request.options.classes or class_list(locations[0])
    classes = _classes(found, listed, tree.location)
    splits, validation = with_validation(found)
    splits = _divided(splits["train"], request.seed) if validation == "held out" else splits
    dropped = indexing.drop_repeats(splits)
    if listed:
        tree.note_read(listed)
    manifest = Manifest(
        classes=classes,
        splits={
            name: indexing.write_split(out, name, own, indexing.looks_shuffled(own)) for name, own in splits.items()
        },
        skipped=skipped,
        layout=LAYOUT,
        labels_from=tuple(tree.used),
        options=request.options.recorded(),
        validation=validation,
        unused=tuple(checks.unused(tree, paths)),
        dropped=dropped,
    )
    return write_manifest(out, manifest)


def _shards(tree: Tree, request: Request) -> list[str]:
    if request.short_side or request.options.white_level:
        option = "--short_side cannot shrink" if request.short_side else "--white_level cannot change"
        raise DataError(f"WebDataset shards are indexed where they lie, so {option} them")
    paths = tree.ending([".tar"])
    packed = [path for path in tree.ending(archives.DECOMPRESSORS) if path.rpartition(".")[0] not in tree.files]
    if packed:
        raise DataError(f"{tree.name(packed[0])} is compressed, and shards are read in place; gunzip them")
    if not paths:
        raise DataError(f"there are no .tar files in {tree.location}; give the folder of the shards")
    return paths


def _index(location: str) -> tuple[Part, dict[str, str]]:
    spans, bad = [], {}
    with storage.fetched(location) as path, path.open("rb") as file:
        for key, fields, image in _samples(archives.members(file, location), location):
            start, name = min(member.offset for member in fields.values()), f"{location.rpartition('/')[2]}:{key}"
            label = _label(file, fields, f"{location}:{key}")
            try:
                content = archives.File(str(path), image.size, image.offset_data).read()
                (picture := Picture(content, strict=True)).pixels(spare=8)
            except UnknownWhiteLevel as error:
                cause = str(error).partition(";")[0]
                raise DataError(
                    f"{printable(name)}: {cause}; unpack the shards into class folders, and give --white_level"
                ) from None
            except DataError as error:
                bad[printable(f"{location}:{image.name}")] = str(error)
                continue
            place = (start, image.offset_data - start, image.size)
            spans.append(Span(*place, label, name, leaks.digest(content), 0, picture.width, picture.height))
        if not spans and not bad:
            raise DataError(f"{location} holds no WebDataset samples, such as KEY.jpg with KEY.cls")
        return indexing.index_shard(location, file, spans), bad


def _samples(members: list[TarInfo], location: str) -> Iterator[tuple[str, dict[str, TarInfo], TarInfo]]:
    """Each sample's key, its files by their suffixes, and its image."""
    visible = [member for member in members if archives.visible(member.name)]
    groups = [(key, list(files)) for key, files in groupby(visible, _key)]
    lone = {key for key, files in groups if not any(suffix(own.name) in SUFFIXES for own in files)}
    for key, files in groups:
        fields = {member.name[len(key) + 1 :].lower(): member for member in files}
        if not (images := [member for member in files if suffix(member.name) in SUFFIXES]):
            continue
        sample = printable(f"{location}:{key}")
        if len(fields) < len(files):
            raise DataError(f"{sample} is the key of more than one sample; give each sample a key of its own")
        if fields.keys().isdisjoint(("cls", "json")) and any(suffix(name) in (".cls", ".json") for name in fields):
            raise DataError(
                f"a key ends at the first dot of a name, so {images[0].name!r} in {location} has the key {key!r}; "
                "write the keys without dots"
            )
        if key in lone:
            raise DataError(f"the files of {sample} are not together in the tar; pack it with `tar --sort=name`")
        if any(member.islnk() for member in files):
            raise DataError(f"{sample} has a link for a file; pack it with `tar --hard-dereference`")
        yield key, fields, min(images, key=lambda member: member.name.count("."))  # KEY.jpg, before KEY.mask.png


def _key(member: TarInfo) -> str:
    """WebDataset's rule: a key ends at the first dot of the file's name."""
    folder, slash, name = member.name.rpartition("/")
    return folder + slash + name.partition(".")[0]


def _json(content: bytes) -> dict:
    with suppress(ValueError, RecursionError):
        return found if isinstance(found := json.loads(content), dict) else {}
    return {}


def _label(file: IO[bytes], fields: dict[str, TarInfo], sample: str) -> int:
    if not (member := fields.get("cls") or fields.get("json")):
        return NO_LABEL
    file.seek(member.offset_data)
    content = file.read(min(member.size, MOST_LABEL_BYTES))
    try:
        label = int(content if "cls" in fields else _json(content)["label"])
    except (KeyError, ValueError, TypeError, OverflowError):
        return NO_LABEL
    if label >= MOST_CLASSES:
        class_names.numbered(label, printable(sample))  # which refuses it
    return max(label, NO_LABEL)


def _split_of(path: str) -> str:
    """The last word, of the shard's name or else its folders', that names a split."""
    # A pattern's shards go by their full locations, of which only the last folder is the set's own.
    folder = (
        folder_of(path)[:-1].rpartition("/")[2] if path.startswith("/") or storage.is_remote(path) else folder_of(path)
    )
    return next(filter(None, map(split_in, reversed(words(stem(path))))), None) or split_along(folder) or "train"


def _classes(splits: dict[str, list[Part]], listed: str | None, where: str) -> tuple[str, ...]:
    """Gives the parts' labels the numbers of the classes, too."""
    parts = [part for own in splits.values() for part in own]
    present = np.unique(indexing.labels_of(parts))
    classes = class_names.numbered(int(present[-1]), where)
    if listed:
        classes, labels = class_names.rename(list(map(str, present)), listed)
        for part in parts:
            part.rows["label"] = np.array(labels)[np.searchsorted(present, part.rows["label"])]
    checks.check_classes(classes, {name: indexing.labels_of(own) for name, own in splits.items()}, True, where)
    return classes


def _divided(parts: list[Part], seed: int) -> dict[str, list[Part]]:
    held = [np.array([leaks.held_out(own, 0, seed) for own in part.sources["digest"].tolist()], bool) for part in parts]
    sides = {
        name: [part.only(mask == side) for part, mask in zip(parts, held, strict=True)]
        for name, side in (("train", False), ("val", True))
    }
    return {name: own for name, own in sides.items() if len(indexing.labels_of(own))}
