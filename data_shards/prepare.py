"""From what a user names to a shard set: an existing one, or one made from a source."""

import re
from collections.abc import Callable, Iterable

from filelock import FileLock

from data_shards import account, copies, earlier, storage
from data_shards.copies import ORIGIN, Origin
from data_shards.errors import DataError
from data_shards.indexing import Overlap
from data_shards.manifest import FORMAT, MANIFEST, Kind, ShardSet
from data_shards.options import NO_OPTIONS, Request, SourceOptions
from data_shards.sources import class_names, demo, foreign, layouts
from data_shards.sources.source import Source
from data_shards.sources.tree import Listing

WRITER_VERSION = 2  # raise it when the same source would be written otherwise, so that cached sets are made anew
OUR_FILES = re.compile(r".+-\d{6}\.tar(\.receipt)?|.+\.(index\.npy|sources\.npy|names\.txt)")

Announce = Callable[[str], None]

_kinds: dict[str, Kind] = {}  # by a source's fingerprint; a command asks twice, and archives are slow to open


def _silent(message: str) -> None:
    pass


def open_data(
    data: str,
    announce: Announce = _silent,
    options: SourceOptions = NO_OPTIONS,
    *,
    unlabelled: bool = False,
    progress: bool = True,
    was_used: Callable[[ShardSet], bool] | None = None,
) -> ShardSet:
    """`data` is a shard set, "demo", or a source, which is sharded into the cache unless it is there.

    `announce` gets an account of what was understood. `unlabelled` takes every image of a source, without labels.
    An earlier release may have misread the source, so its copy is taken only if `was_used` says so of it.
    """
    location = _locate(data)
    if _is_shard_set(location):
        return _told(data, _as_asked(ShardSet(location), options), announce)
    options = SourceOptions(**options.source_options())  # workers need not import a command's whole configuration
    listing, request = _list(location, options), Request(options, layouts.UNLABELLED if unlabelled else None)
    if (
        was_used
        and listing
        and not options.source_options()
        and (old := earlier.cached_copy(listing))
        and was_used(old)
    ):
        announce(f"This began on an earlier release's copy of {data}, and keeps it. For a new one, give another --out.")
        return _told(data, old, announce)
    origin = _origin(location, listing, request)
    out = copies.folder_for(location, origin.request)
    if MANIFEST in storage.sizes(out):
        return _told(data, ShardSet(out), announce)
    announce(f"Preparing {data} in {out}, once.")
    shards = _make(data, listing, out, origin, request, announce, progress)
    _say(copies.prune(location, origin), announce)
    return shards


def shard(
    source: str,
    out: str,
    short_side: int | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    layout: str | None = None,
    options: SourceOptions = NO_OPTIONS,
    announce: Announce = _silent,
    progress: bool = True,
) -> ShardSet:
    """Write `source` as a shard set in `out`. Others' WebDataset shards are indexed, not copied."""
    location, out = _locate(source), storage.absolute(out)
    if _is_shard_set(location):
        raise DataError(f"{location} is a shard set already; pass it to --data, or copy the folder")
    if out == location or out.startswith(location + "/"):
        raise DataError(f"{out} lies inside the source, which is never changed; choose a folder outside it")
    listing, request = _list(location, options), Request(options, layout, short_side, seed, skip_bad)
    stored = copies.read_origin(out) if MANIFEST in storage.sizes(out) else None
    if stored and listing and not options.source_options() and stored.request in earlier.origins(listing, request):
        announce(f"An earlier release wrote {out}, with fewer checks. To read {source} anew, choose a new folder.")
        return _told(source, ShardSet(out), announce)
    return _make(source, listing, out, _origin(location, listing, request), request, announce, progress)


def data_kind(data: str) -> Kind:
    """What `open_data` would give, found without sharding anything."""
    location = _locate(data)
    if _is_shard_set(location):
        return ShardSet(location).kind
    if (listing := _list(location, NO_OPTIONS)) is None:
        return "images"
    files = listing.fingerprint()
    for folder in copies.of_name(location):
        if (origin := copies.read_origin(folder)) and origin.files == files and MANIFEST in storage.sizes(folder):
            return ShardSet(folder).kind
    if files not in _kinds:
        with listing.opened() as tree:
            _kinds[files] = layouts.kind_of(tree)
    return _kinds[files]


def _locate(data: str) -> str:
    return data if data == demo.NAME else storage.absolute(data)


def _list(location: str, options: SourceOptions) -> Listing | None:
    """None for the demo."""
    if location == demo.NAME and (given := options.source_options()):
        raise DataError(f"--{min(given)} says how to read a source, and the demo is generated; give --data too")
    return None if location == demo.NAME else Listing(location)


def _is_shard_set(location: str) -> bool:
    names = {} if location == demo.NAME else storage.sizes(location)
    if ORIGIN in names and MANIFEST not in names and any(name.endswith(".tar") for name in names):
        raise DataError(f"the shard set in {location} is unfinished; run the same `pacfno shard` command again")
    # A source may hold a manifest.json of its own.
    ours = MANIFEST in names and FORMAT.encode() in storage.read(storage.join(location, MANIFEST), 0, 4096)
    return ours or (MANIFEST in names and any(name.endswith(".index.npy") for name in names))


def _as_asked(shards: ShardSet, options: SourceOptions) -> ShardSet:
    for name, value in options.recorded().items():
        if shards.manifest.options.get(name) != value:
            raise DataError(
                f"{shards.location} is a shard set, made without --{name} {value}; leave that out, or give the source"
            )
    return shards


def _origin(location: str, listing: Listing | None, request: Request) -> Origin:
    files, options = listing.fingerprint() if listing else demo.VERSION, request.options.source_options()
    # The names may lie outside the source.
    beside = (
        listing
        and location.endswith((".tar", "}"))
        and foreign.class_list(next(iter(listing.entries.values()))[0].location)
    )
    if (names := request.options.classes or beside) and names != class_names.IMAGENET:
        options["classes"] = class_names.content(names)
    whole = copies.hexdigest(WRITER_VERSION, files, options, request.short_side, request.seed, request.layout)
    return Origin(whole, copies.hexdigest(location), files)


def _make(
    data: str, listing: Listing | None, out: str, origin: Origin, request: Request, announce: Announce, progress: bool
) -> ShardSet:
    def start() -> None:
        if copies.read_origin(out) != origin:
            _discard_attempt(out)
            copies.write_origin(out, origin)

    def write(source: Source) -> ShardSet:
        from data_shards import writer  # webdataset imports torch, which finding a finished set can do without

        _say(account.of_reading(data, source), announce)
        start()
        _say(account.of_samples(shards := writer.write_shards(source, out, request, progress)), announce)
        return shards

    # Two runs that start together on the same new data take turns. The system frees the lock of a dead process.
    with FileLock(storage.node_folder("locks") / copies.hexdigest(out)[:16]):
        if _is_finished(out, origin):
            return _told(data, ShardSet(out), announce)
        if listing is None:
            return write(demo.read())
        with listing.opened() as listed:
            tree, layout = layouts.recognise(listed, request.layout or (foreign.LAYOUT if listing.is_pattern else None))
            try:
                if layout != foreign.LAYOUT:
                    return write(layouts.read(tree, layout, request.options))
                layouts.check_options(layout, request.options)
                start()
                return _told(data, foreign.index_shards(tree, out, request, progress), announce)
            except Overlap:  # nothing of this attempt can be of use
                _discard_attempt(out)
                raise


def _is_finished(out: str, origin: Origin) -> bool:
    """Refuses a folder that holds anything but this set, or an attempt at one."""
    files = {name for name in storage.sizes(out) if not name.startswith(".")}
    stored = copies.read_origin(out) if ORIGIN in files else None
    if MANIFEST in files and stored == origin:
        return True
    is_attempt = stored and re.fullmatch("[0-9a-f]{64}", stored.request)
    others = {name for name in files if not (is_attempt and (name == ORIGIN or OUR_FILES.fullmatch(name)))}
    others |= {name for name in storage.folders(out) if not name.startswith(".") and name != "lost+found"}
    if others:
        held = "another shard set" if MANIFEST in others else f"other data, such as {min(others)!r}"
        raise DataError(f"{out} holds {held}, which is never overwritten; choose a new folder")
    return False


def _discard_attempt(folder: str) -> None:
    for name in filter(OUR_FILES.fullmatch, storage.sizes(folder)):
        storage.remove(storage.join(folder, name))


def _told(data: str, shards: ShardSet, announce: Announce) -> ShardSet:
    _say([*account.of_reading(data, shards.manifest), *account.of_samples(shards)], announce)
    return shards


def _say(lines: Iterable[str], announce: Announce) -> None:
    for line in lines:
        announce(line)
