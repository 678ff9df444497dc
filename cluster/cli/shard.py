"""Write a data set as WebDataset shards. The same command carries on after an interruption."""

from typing import Annotated

from pydantic import Field

from cluster.cli.parser import Parser
from cluster.config import keys
from cluster.config.training import Seed
from cluster.errors import plain_errors
from cluster.report import console
from data_shards import prepare
from data_shards.options import SourceOptions
from data_shards.sources import foreign
from data_shards.sources.layouts import LAYOUTS
from pacfno.config import Section


class Options(Section, SourceOptions):
    short_side: Annotated[int, Field(ge=8)] | None = None
    """Shrink training images to this short side; 320 suits 224-px models."""
    seed: Seed = 0
    """Decides the order of the samples, and which are held out where there is no validation split."""
    skip_bad: bool = False
    """Leave out unusable images, and list them in the manifest."""


def main(argv: list[str]) -> None:
    with plain_errors("Interrupted. Run the same command again to carry on."):
        parser = Parser("shard", __doc__, Options, example="imagenet/ s3://bucket/imagenet --short_side 320")
        parser.add_argument(
            "source", metavar="SOURCE", help="a data set's folder or archive as downloaded, or demo; never changed"
        )
        parser.add_argument("out", metavar="OUT", help="a new folder, local or s3://")
        parser.add_argument(
            "--layout", choices=[*LAYOUTS, foreign.LAYOUT], help="needed only where two fit, or for unlabelled images"
        )
        named, values = parser.parse(argv)
        options = keys.build(Options, values)
        shards = prepare.shard(
            named.source,
            named.out,
            options.short_side,
            options.seed,
            options.skip_bad,
            named.layout,
            options,
            console.note,
        )
        console.note(f"Shards: {shards.location}")
