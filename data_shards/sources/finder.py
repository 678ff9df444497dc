"""From the way in which a label file names an image to the file."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from data_shards.errors import DataError
from data_shards.images import SUFFIXES
from data_shards.sources.source import class_name, folder_of, is_number, stem, suffix
from data_shards.sources.splits import split_along


def has_image_suffix(value: str) -> bool:
    return suffix(value) in SUFFIXES


def key(value: str) -> str:
    """A file's name without its folders, its suffix, or the leading zeros that a spreadsheet drops."""
    name = value.replace("\\", "/").rpartition("/")[2]
    name = stem(name) if has_image_suffix(name) else name
    return name.lstrip("0") or "0" if is_number(name) else name if name.isascii() else class_name(name)


class Finder:
    def __init__(self, images: Sequence[str]) -> None:
        self.images = set(images)
        self.by_key: dict[str, list[str]] = defaultdict(list)
        self.by_folder: dict[tuple[str, str], list[str]] = defaultdict(list)
        for path in images:
            self.by_key[key(path)].append(path)
        for name, paths in self.by_key.items():  # every class folder may have its 1.jpg
            for path in paths if len(paths) > 1 else ():
                self.by_folder[_last_folder(path), name].append(path)

    def find(self, value: str, beside: str, split: str | None, where: str) -> str | None:
        """The image that `value` names in the label file `where`, which is in the folder `beside` and for `split`."""
        value = value.replace("\\", "/")
        while value.startswith(("./", "../")):
            value = value.partition("/")[2]
        if beside + value in self.images:
            return beside + value
        name, folder = key(value), class_name(folder_of(value))
        found = self.by_folder.get((_last_folder(value), name)) if folder else None
        found = found or self.by_key.get(name, [])
        # A path from its author's machine, or a URL, need not end as ours does.
        if folder and not (value.startswith("/") or ":" in folder):
            found = [path for path in found if _same_end(class_name(folder_of(path)), folder)]
        preferences: tuple[Callable[[str], bool], ...] = (
            lambda path: path.startswith(beside),
            lambda path: split_along(folder_of(path)) == (split or "train"),
            lambda path: split_along(folder_of(path)) is None,
            lambda path: stem(path) in (stem(value), value.rpartition("/")[2]),
            lambda path: suffix(path) == suffix(value),
        )
        for preferred in preferences if len(found) > 1 else ():
            found = list(filter(preferred, found)) or found
        if len(found) > 1:
            raise DataError(f"{value!r} in {where} fits both {found[0]} and {found[1]}; give its whole path there")
        return found[0] if found else None


def _last_folder(path: str) -> str:
    return class_name(folder_of(path)[:-1].rpartition("/")[2])


def _same_end(ours: str, theirs: str) -> bool:
    ours, theirs = f"/{ours.lower()}", f"/{theirs.lower()}"
    return ours.endswith(theirs) or theirs.endswith(ours)
