"""Train a model. The same command resumes a run that was stopped."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # Run as a file, Python puts this folder on the path where the project's root belongs.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from cluster.cli.parser import Parser
from cluster.config import recipes
from cluster.config.training import Config
from cluster.errors import plain_errors
from cluster.report import console
from pacfno.cli import tune_gc


def main(argv: list[str]) -> None:
    with plain_errors("Interrupted. Run the same command again to resume from the last checkpoint."):
        parser = Parser("train", __doc__, Config)
        parser.add_argument("--recipe", metavar="NAME", help=recipes.HELP)
        options, overrides = parser.parse(argv)
        config, shards = recipes.configure_with_data(options.recipe, overrides, console.note)
        from cluster.training.run import train  # brings torch, which --help and a mistake can do without

        train(config, shards)


if __name__ == "__main__":
    tune_gc()
    main(sys.argv[1:])
