"""Images whose labels, splits or groups are in tables, alone or together with class folders."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from data_shards.errors import DataError
from data_shards.options import SourceOptions
from data_shards.sources import columns, folders, tables
from data_shards.sources.columns import same_class
from data_shards.sources.finder import Finder, key
from data_shards.sources.folders import Place
from data_shards.sources.source import Item, Source, counted, folder_of, is_number, label_numbers, stem, suffix
from data_shards.sources.splits import SPLITS, is_container, split_along, split_in, words
from data_shards.sources.tables import Table
from data_shards.sources.tree import Tree

LAYOUT = "table"
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".jsonl")
NOT_LABELS = frozenset({"submission", "submissions", "readme", "license", "licence", "wnids", "words", "synset"})
BY_FOLDERS = "`pacfno shard SOURCE OUT --layout folders`"


@dataclass
class _Facts:
    """What the tables say, by image."""

    labels: dict[str, str] = field(default_factory=dict)
    splits: dict[str, set[str]] = field(default_factory=dict)  # an image that is in two is found out as a repeat
    groups: dict[str, str] = field(default_factory=dict)
    label_column: str | None = None
    unused: list[str] = field(default_factory=list)


def read(tree: Tree, options: SourceOptions) -> Source:
    if source := by_tables(tree, options):
        return source
    raise DataError(f"no CSV or TSV file in {tree.location} labels its images; add one, or check --image_column")


def by_tables(tree: Tree, options: SourceOptions) -> Source | None:
    """None if no table says anything of the images."""
    paths = [path for path in tree.ending(SUFFIXES) if NOT_LABELS.isdisjoint(words(stem(path)))]
    if not paths or not tree.images:
        return None
    places, finder, facts = _class_folders(tree), Finder(tree.images), _Facts()
    found = sorted(_tables(tree, paths, places, finder, options), key=lambda own: SPLITS.index(own.split or "train"))
    for option in ("label_column", "group_column"):
        wanted = getattr(options, option)
        if found and wanted and not any(columns.lookup(wanted, table.header) for table in found):
            columns.named(option, wanted, found[0].header, found[0].name)
    listed = {table.path: _add(facts, table, finder, places, options) for table in found}
    if not any(listed.values()):
        return None
    _add_folders(facts, places, tree, options)
    source = _source(facts, tree)
    kept = {item.name for items in source.splits.values() for item in items}
    tree.used |= {table: None for table, images in listed.items() if not kept.isdisjoint(images)}
    return source if tree.used else None


def _class_folders(tree: Tree) -> dict[str, Place]:
    """The images that are in what look like class folders."""
    with suppress(DataError):  # it comes again if no table gives the labels
        found = folders.places(tree.images, tree)
        names: dict[str, set[str]] = {}
        for place in set(found.values()):
            names.setdefault(place.folder, set()).update(filter(None, [place.label]))
        good = {folder for folder, own in names.items() if len(own) > 1 and 2 * sum(map(is_container, own)) < len(own)}
        return {path: place for path, place in found.items() if place.label and place.folder in good}
    return {}


def _tables(
    tree: Tree, paths: list[str], places: dict[str, Place], finder: Finder, options: SourceOptions
) -> Iterator[Table]:
    class_folders = {f"{place.folder}{place.label}/" for place in set(places.values())}
    for path in paths:
        is_text = suffix(path) == ".txt"
        if folder_of(path) in class_folders or (is_text and key(stem(path)) in finder.by_key):  # one image's notes
            continue
        try:
            if table := tables.parse(tree.peek(path), path, tree.name(path), finder, options):
                yield table
        except DataError:
            if not is_text or split_in(stem(path)):  # a text file may be any prose
                raise


def _add(facts: _Facts, table: Table, finder: Finder, places: dict[str, Place], options: SourceOptions) -> list[str]:
    """Gives the images of which the table says anything."""
    others = dict(table.columns)
    group = columns.lookup(options.group_column, table.header) if options.group_column else None
    groups = others.pop(group or "", [""] * len(table.ids))
    free = {
        name: cells
        for name, cells in others.items()
        if name != columns.lookup(options.label_column or "", table.header)
    }
    column, splits = columns.split_column(free, table.name) or ("", [table.split] * len(table.ids))
    others.pop(column, None)
    beside = folder_of(table.path)
    paths = [
        finder.find(id, beside, split, table.name) if id else None for id, split in zip(table.ids, splits, strict=True)
    ]
    if not any(paths):
        return []
    in_folders = all(path in places for path in paths if path)
    labels = _labels(
        facts,
        table,
        others,
        [places[path].label if path in places else None for path in paths] if in_folders else None,
        options,
    )
    if labels is None and not any(splits) and not group:
        return []
    for row, (id, path, split) in enumerate(zip(table.ids, paths, splits, strict=True)):
        label = labels[row] if labels else None
        if path is None and (in_folders or not id or not label):
            continue
        path = path or beside + id  # it is then named as unusable
        if label and facts.labels.setdefault(path, label) != label:
            raise DataError(
                f"{table.name} labels {id!r} {label!r}, and it is also labelled {facts.labels[path]!r}; an image has "
                "one class, so keep one row or one table (boxes are read from COCO's JSON)"
            )
        if split:
            facts.splits.setdefault(path, set()).add(split)
        if groups[row]:
            facts.groups[path] = groups[row]
    if in_folders and (missing := sum(path is None for path in paths)):
        facts.unused.append(f"{counted(missing, 'row')} of {table.path} for images that are not there")
    if not group and table.split in (None, "train") and not column:
        facts.unused += columns.group_hint(list(others), table.path)
    return list(filter(None, paths))


def _labels(
    facts: _Facts,
    table: Table,
    others: dict[str, list[str]],
    by_folder: list[str | None] | None,
    options: SourceOptions,
) -> list[str | None] | None:
    """Each row's label, or None if the table has none. `by_folder` are the class folders of its images, if any."""
    if options.label_column:
        column = columns.lookup(options.label_column, table.header)
    elif by_folder and (agreeing := [name for name, cells in others.items() if _agree(cells, by_folder)]):
        column = agreeing[0]
    elif table.has_header and facts.label_column in others:
        column = facts.label_column
    else:
        column = columns.label_column(others, table.name)
    if column is None and not (
        options.label_column or by_folder or (table.split == "test" and table.has_header and facts.label_column)
    ):
        if one_hot := _one_hot(others, table):
            return one_hot
        column = _only_candidate(others, table)
    if column is None and by_folder and not options.label_column:
        _check_folders_are_classes(others, by_folder, table)
    if column not in others:
        return None
    assert column is not None
    labels = columns.labels(others[column])
    if table.split == "test" and len(labels) > 1 and len(set(labels)) == 1 < len(set(facts.labels.values())):
        return None  # a competition's placeholder
    if not options.label_column:
        _check_are_classes(labels, column, table)
    facts.label_column = facts.label_column or column
    return labels


def _agree(cells: list[str], by_folder: list[str | None]) -> bool:
    pairs = set(zip(columns.labels(cells), by_folder, strict=True))
    return all(folder is None or same_class(label) == same_class(folder) for label, folder in pairs)


def _check_folders_are_classes(others: dict[str, list[str]], by_folder: list[str | None], table: Table) -> None:
    """Folders like p1 and p2 may be patients, whose labels are in a column that is not named like one."""
    kinds = {tuple(words(name)) for name in set(by_folder) if name}
    repeating = [name for name, cells in others.items() if 1 < len(set(cells)) <= len(cells) / 2]
    if table.has_header and repeating and len(kinds) == 1 and kinds.isdisjoint([(), ("n",), ("class",)]):
        raise DataError(
            f"{columns.in_doubt(repeating, table.name)}, or, if the folders are the classes, run {BY_FOLDERS}"
        )


def _one_hot(others: dict[str, list[str]], table: Table) -> list[str | None] | None:
    marks = {name: columns.labels(cells) for name, cells in others.items()}
    if not table.has_header or len(marks) < 2 or any(set(own) - {"0", "1"} for own in marks.values()):
        return None
    rows, names = list(zip(*marks.values(), strict=True)), list(marks)
    return [names[row.index("1")] for row in rows] if all(row.count("1") == 1 for row in rows) else None


def _only_candidate(others: dict[str, list[str]], table: Table) -> str | None:
    """Where no column is named like labels. Without a header, a name is taken before numbers, such as a box's."""
    numbering = [list(map(str, range(first, first + len(table.ids)))) for first in (0, 1)]
    found = [name for name, cells in others.items() if cells not in numbering or len(others) == 1]
    if not table.has_header:
        found = [name for name in found if not all(map(is_number, set(others[name])))] or found
    if len(found) > 1:
        raise columns.in_doubt(found, table.name)
    return found[0] if found else None


def _check_are_classes(labels: list[str | None], column: str, table: Table) -> None:
    names = set(filter(None, labels))
    spellings = {name.casefold(): name for name in sorted(names)}
    if twins := sorted(names.difference(spellings.values())):
        raise DataError(
            f"{table.name} spells a class both {twins[0]!r} and {spellings[twins[0].casefold()]!r}; keep one spelling "
            f"or, if they are two classes, give --label_column {column}"
        )
    several = [name for name in names if len(parts := columns.split_labels(name)) > 1 and names.issuperset(parts)]
    if several or (len(names) > 20 and len(names) > 0.9 * len(labels) and table.split in (None, "train")):
        cause = f"gives an image several labels, as in {min(several)!r}" if several else "differs in nearly every row"
        raise DataError(
            f"the column {column!r} of {table.name} {cause}, so it does not look like classes; name the one that "
            "does, or this one all the same, with --label_column"
        )


def _add_folders(facts: _Facts, places: dict[str, Place], tree: Tree, options: SourceOptions) -> None:
    """Class folders label what the tables leave out, if both mean the same classes."""
    pairs = {(label, places[path].label or ""): path for path, label in facts.labels.items() if path in places}
    names = {same_class(place.label): place.label or "" for place in places.values()}
    differing = [pair for pair in pairs if same_class(pair[0]) != same_class(pair[1])]
    if clashes := [pair for pair in differing if same_class(pair[0]) in names]:
        if options.label_column:
            return
        raise DataError(
            f"{tree.name(pairs[clashes[0]])} is labelled {clashes[0][0]!r} in a table, and lies in the folder of "
            f"another class; choose the table with --label_column, or the folders with {BY_FOLDERS}"
        )
    numbered = dict(pairs.keys())
    if differing and not (all(map(is_number, numbered)) and len(pairs) == len(numbered) == len(set(numbered.values()))):
        return  # the folders are patients, say
    for path, label in facts.labels.items():
        facts.labels[path] = numbered.get(label) or names.get(same_class(label), label)
    for path, place in places.items():
        facts.labels.setdefault(path, place.label or "")
        if place.split:
            facts.splits.setdefault(path, {place.split})


def _source(facts: _Facts, tree: Tree) -> Source:
    sides: dict[str, Collection[str | None]] = {
        path: facts.splits.get(path) or [split_along(folder_of(path))] for path in facts.labels
    }
    # Beside a list of the training images, one that no list names is in no split.
    has_training_list = any("train" in own for own in facts.splits.values())
    kept = {path: facts.labels[path] for path, own in sides.items() if any(own) or not has_training_list}
    names = set(kept.values())
    classes = tuple(sorted(names, key=(lambda name: (int(name), name)) if all(map(is_number, names)) else None))
    labels = label_numbers(classes)
    splits: dict[str, list[Item]] = {}
    for path in sorted(kept):
        for split in sides[path]:
            splits.setdefault(split or "train", []).append(
                tree.item(path, labels[kept[path]], facts.groups.get(path, ""))
            )
    hints = [line for line in facts.unused if "--group_column" not in line or len(splits) == 1]
    return Source(classes, splits, layout=LAYOUT, unused=tuple(hints))
