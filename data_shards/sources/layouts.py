"""Recognises a source's layout, reads it, and checks the outcome."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from data_shards import voxels
from data_shards.errors import DataError
from data_shards.manifest import Kind
from data_shards.options import SourceOptions
from data_shards.sources import (
    archives,
    checks,
    class_names,
    coco,
    fine_grained,
    folders,
    foreign,
    imagenet,
    imagenet_c,
    labelled,
)
from data_shards.sources.source import Source
from data_shards.sources.splits import with_validation
from data_shards.sources.tree import Tree

UNLABELLED = "unlabelled"
MOST_NESTED = 3  # archives within archives


class Layout(NamedTuple):
    read: Callable[[Tree, SourceOptions], Source]
    fits: Callable[[Tree], object] = lambda tree: False  # by marker files
    kind: Kind = "images"


def _parquet(tree: Tree, options: SourceOptions) -> Source:
    from data_shards.sources import parquet  # slow to import

    return parquet.read(tree, options)


LAYOUTS = {
    "folders": Layout(folders.read),
    labelled.LAYOUT: Layout(labelled.read),
    "parquet": Layout(_parquet, lambda tree: _bulk(tree, (".parquet",))),
    "imagenet": Layout(imagenet.read, imagenet.fits),
    "imagenet-c": Layout(imagenet_c.read, imagenet_c.fits),
    **{name: Layout(getattr(fine_grained, name), partial(fine_grained.fits, name)) for name in fine_grained.MARKERS},
    "modelnet": Layout(folders.read_meshes, folders.has_meshes, "voxels"),
    "coco": Layout(coco.read, coco.annotation_files, "boxes"),
    UNLABELLED: Layout(folders.read_unlabelled),
}


def kind_of(tree: Tree) -> Kind:
    return LAYOUTS[name].kind if (name := recognise(tree)[1] or "") in LAYOUTS else "images"


def recognise(tree: Tree, layout: str | None = None) -> tuple[Tree, str | None]:
    """The tree with its archives open, and its layout. None is for tables and class folders, which have no marker."""
    for depth in range(MOST_NESTED):
        if layout in (None, "imagenet") and tree.root(imagenet.MARKERS) is not None:
            tree = imagenet.unpacked(tree)
            if imagenet.fits(tree):  # an archive that was given alone leaves no marker
                break
        if not (packed := _bulk(tree, archives.SUFFIXES)):
            break
        if layout == foreign.LAYOUT or (not layout and not depth and foreign.fits(tree)):
            return tree, foreign.LAYOUT
        tree = tree.unpacked(packed)
    fitting = [layout] if layout else [name for name, own in LAYOUTS.items() if own.fits(tree)]
    if len(fitting) > 1:
        raise DataError(
            f"{tree.location} fits the layouts {' and '.join(fitting)}; choose with `pacfno shard SOURCE OUT "
            f"--layout {fitting[0]}`"
        )
    return tree, next(iter(fitting), None)


def read(tree: Tree, layout: str | None, options: SourceOptions) -> Source:
    """`tree` and `layout` are as `recognise` gives them."""
    if layout is None and (options.image_column or options.label_column or options.group_column):
        layout = labelled.LAYOUT
    check_options(layout, options)
    source = LAYOUTS[layout].read(tree, options) if layout else _unmarked(tree, options)
    source = replace(source, kind=LAYOUTS[layout or "folders"].kind)
    if options.classes:
        source = _named(source, options.classes)
        tree.note_read(options.classes)
    if source.kind != "boxes" and source.classes:
        checks.check_names(source.classes if not source.declared else (), tree)
        labels = {split: np.array([item.label for item in items]) for split, items in source.splits.items()}
        checks.check_classes(source.classes, labels, source.declared, tree.location)
    splits, validation = with_validation(source.splits)
    return replace(
        source,
        splits=splits,
        validation=validation if source.classes else "given",
        layout=layout or source.layout or "folders",
        labels_from=() if source.streamed else tuple(tree.used),
        unused=(*checks.unused(tree, [item.name for items in splits.values() for item in items]), *source.unused),
    )


def check_options(layout: str | None, options: SourceOptions) -> None:
    given = [name for name in options.source_options() if name.endswith("_column")]
    if given and layout not in (labelled.LAYOUT, "parquet"):
        raise DataError(f"--{given[0]} is for a label table or parquet, and the layout is {layout}; leave it out")


def _unmarked(tree: Tree, options: SourceOptions) -> Source:
    if source := labelled.by_tables(tree, options):
        return source
    checks.check_label_files(tree)
    checks.check_class_folders(source := folders.read(tree, options), tree)
    return source


def _named(source: Source, given: str) -> Source:
    if source.kind == "boxes" or not source.classes:
        raise DataError("--classes names a classifier's numbered classes, and this data has none; leave it out")
    classes, labels = class_names.rename(source.classes, given)
    splits = {split: [own._replace(label=labels[own.label]) for own in items] for split, items in source.splits.items()}
    return replace(source, classes=classes, splits=splits)


def _bulk(tree: Tree, suffixes: tuple[str, ...]) -> list[str]:
    """Such files, if they hold the data. An archive that was unpacked where it lies is no larger than its content."""
    paths = tree.ending(suffixes)
    loose = [*tree.images, *tree.ending(voxels.SUFFIXES)] if paths else []
    size, loose_size = (sum(tree.files[path].size for path in own) for own in (paths, loose))
    return paths if size > 4 * loose_size and len(loose) < 100 else []
