"""Search for a better configuration. The same command resumes a sweep, and a larger budget extends it."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Run as a file, Python puts this folder on the path where the project's root belongs.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from pydantic import PositiveFloat, PositiveInt

from cluster.cli.parser import Parser
from cluster.config import keys, recipes
from cluster.config.training import Config
from cluster.errors import plain_errors
from cluster.report import console
from pacfno.cli import tune_gc
from pacfno.config import Section

TRIALS = 20


class SweepOptions(Section):
    space: str | None = None
    """A YAML file of keys to search; by default n, m, the wavelet and the learning rates."""
    trials: PositiveInt | None = None
    """How many trials; 20 unless --minutes is given."""
    minutes: PositiveFloat | None = None
    """Start no trial after this long."""


def main(argv: list[str]) -> None:
    with plain_errors("Interrupted. Run the same command again to resume."):
        parser = Parser(
            "sweep", f"{__doc__} --workers counts for each trial, and is 1 by default.", SweepOptions, Config
        )
        parser.add_argument("--recipe", metavar="NAME", help=recipes.HELP)
        named, values = parser.parse(argv)
        options = keys.build(SweepOptions, {key: values.pop(key) for key in SweepOptions.model_fields if key in values})
        config, shards = recipes.configure_with_data(named.recipe, values, console.note)
        from tune.sweeping import sweep  # brings torch and Ray, which --help can do without

        sweep(config, shards, options.space, options.trials or (None if options.minutes else TRIALS), options.minutes)


if __name__ == "__main__":
    tune_gc()
    main(sys.argv[1:])
