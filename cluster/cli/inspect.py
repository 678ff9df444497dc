"""Describe a data set, and draw a contact sheet of its views at each resolution, clean and degraded."""

from pydantic import Field

from cluster.cli.parser import Parser
from cluster.config import keys
from cluster.config.training import DegradeConfig, Resolution
from cluster.errors import plain_errors
from cluster.report import console
from data_shards import storage, survey
from data_shards.manifest import ShardSet
from data_shards.options import SourceOptions
from data_shards.prepare import open_data
from pacfno.config import Section

CLASSES_SHOWN = 20
IMAGES_SHOWN = 8


class Options(Section, SourceOptions):
    resolutions: tuple[Resolution, ...] = Field((32, 64, 128, 224), min_length=1)
    """The contact sheet's columns."""
    sheet: str | None = Field(None, pattern=r"\.png$")
    """The contact sheet's PNG file; by default under PACFNO_STORAGE."""
    verify: bool = False
    """Read every byte of every shard, and check it."""
    degrade: DegradeConfig = DegradeConfig(probability=1)


def main(argv: list[str]) -> None:
    with plain_errors():
        parser = Parser("inspect", __doc__, Options, example="photos/ --verify")
        parser.add_argument("data", metavar="DATA", help="a shard set, a source that `pacfno shard` reads, or demo")
        named, values = parser.parse(argv)
        options = keys.build(Options, values)
        shards = open_data(named.data, console.note, options)
        if options.verify:
            console.note(f"All {survey.verify(shards):,} samples match their checksums.")
        _describe(shards)
        _draw_sheet(shards, options)


def _describe(shards: ShardSet) -> None:
    from pacfno.labels import readable  # brings torch, which --help can do without

    manifest, classes, labelled = shards.manifest, shards.classes, shards.kind != "boxes" and bool(shards.classes)
    splits = {name: survey.describe(shards, name) for name in manifest.splits}
    header = ["split", "samples", "shards", "MB", "short side (px)"]
    rows = [
        [name, f"{manifest.splits[name].count:,}", len(manifest.splits[name].shards), own.size / 1e6]
        + [f"{own.short_sides.least}–{own.short_sides.most}, median {own.short_sides.median}"]
        + ([(own.by_class > 0).sum(), f"{own.by_class.min()}–{own.by_class.max()}"] if labelled else [])
        for name, own in splits.items()
    ]
    title = f"{shards.location}: {shards.kind}, {len(classes):,} classes{', generated' * manifest.generated}"
    console.show_table(title, header + ["classes present", "samples a class"] * labelled, rows)
    if labelled and len(splits) <= 3:
        rows = [
            [" ".join(dict.fromkeys([name, readable(name)])), *(own.by_class[label] for own in splits.values())]
            for label, name in enumerate(classes[:CLASSES_SHOWN])
        ]
        title = f"The first {CLASSES_SHOWN} classes" if len(classes) > CLASSES_SHOWN else "Classes"
        console.show_table(title, ["class", *splits], rows)


def _draw_sheet(shards: ShardSet, options: Options) -> None:
    from cluster.tasks.samples import sample_figures

    name = next(iter(shards.manifest.splits))
    (figure,) = sample_figures(shards, name, options.resolutions, {}, IMAGES_SHOWN, options.degrade)
    assert figure is not None
    sheet = storage.absolute(options.sheet or storage.home("sheets", f"{shards.identity}.png"))
    storage.write(sheet, figure.png)
    console.note(f"Contact sheet of the {name} split: {sheet}")
