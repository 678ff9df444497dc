"""Search for a better configuration. The same command resumes a sweep, and a larger budget extends it."""

from cluster.cli.train import training_parser
from cluster.errors import plain_errors
from tune import api
from tune.config import SweepConfig


def main(argv: list[str]) -> None:
    with plain_errors("Interrupted. Run the same command again to resume."):
        description = f"{__doc__} --workers counts for each trial, and is 1 by default."
        named, values = training_parser("sweep", description, "--data photos/ --trials 12", SweepConfig).parse(argv)
        api.sweep(named.recipe, verbose=True, **values)
