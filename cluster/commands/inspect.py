"""Describe a data set, and draw a contact sheet of its views at each resolution."""

from pydantic import Field

from cluster import display, keys
from cluster.config import Resolution
from cluster.errors import plain_errors
from data_shards import storage
from data_shards.prepare import open_data
from pacfno.config import Section

CLASSES_SHOWN = 20
IMAGES_SHOWN = 8


class Options(Section):
    resolutions: tuple[Resolution, ...] = Field((32, 64, 128, 224), min_length=1)
    """The contact sheet's columns."""
    sheet: str | None = Field(None, pattern=r"\.png$")
    """The contact sheet's PNG file; by default under PACFNO_STORAGE."""
    verify: bool = False
    """Read every byte of every shard, and check it."""


def main(argv: list[str]) -> None:
    with plain_errors():
        parser = keys.Parser("inspect", __doc__, Options)
        parser.add_argument("data", metavar="DATA", help="a shard set, a source that `pacfno shard` reads, or demo")
        named, values = parser.parse(argv)
        options, shards = keys.build(Options, values), open_data(named.data, display.note)
        from cluster.report.pictures import views_grid  # these bring torch, which --help can do without
        from data_shards import ShardLoader, survey
        from pacfno.labels import readable

        if options.verify:
            display.note(f"All {survey.verify(shards):,} samples match their checksums.")
        manifest, classes = shards.manifest, shards.classes
        splits = {name: survey.describe(shards, name) for name in manifest.splits}
        display.show_table(
            f"{shards.location}: {len(classes):,} classes{', generated' * manifest.generated}",
            [
                "split",
                "images",
                "shards",
                "MB",
                "classes present",
                "images a class",
                "short side (px, sampled)",
            ],
            [
                [
                    name,
                    f"{own.by_class.sum():,}",
                    len(manifest.splits[name].shards),
                    own.size / 1e6,
                    (own.by_class > 0).sum(),
                    f"{own.by_class.min()}–{own.by_class.max()}",
                    "{}–{}, median {}".format(*own.short_sides),
                ]
                for name, own in splits.items()
            ],
        )
        if len(splits) <= 3:
            rows = [
                [
                    " ".join(dict.fromkeys([name, readable(name)])),
                    *(own.by_class[label] for own in splits.values()),
                ]
                for label, name in enumerate(classes[:CLASSES_SHOWN])
            ]
            display.show_table(
                f"The first {CLASSES_SHOWN} classes" if len(classes) > CLASSES_SHOWN else "Classes",
                ["class", *splits],
                rows,
            )
        if manifest.skipped:
            display.note(f"Images left out as unusable: {len(manifest.skipped)}. manifest.json lists them.")
        name, split = next(iter(manifest.splits.items()))
        batch = next(ShardLoader(shards, name, min(IMAGES_SHOWN, split.count), options.resolutions).epoch())
        sheet = storage.absolute(options.sheet or storage.home("sheets", f"{shards.identity}.png"))
        storage.write(sheet, views_grid(batch.views, [classes[label] for label in batch.targets.tolist()]).png)
        display.note(f"Contact sheet of the {name} split: {sheet}")
