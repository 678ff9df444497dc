"""Train a model. The same command resumes a run that was stopped."""

from pydantic import BaseModel

from cluster import api
from cluster.cli.parser import Parser
from cluster.config import keys, recipes
from cluster.config.training import Config
from cluster.errors import plain_errors

COMMON = (
    "data", "out", "model.backbone", "model.front", "model.wavelet", "stage2.epochs", "batch_size", "resolutions",
    "workers", "device",
)  # fmt: skip


def training_parser(command: str, description: str, example: str, *own: type[BaseModel]) -> Parser:
    """For the commands that take a recipe and its keys, beside their `own`."""
    default = recipes.DEFAULTS["images"]
    parser = Parser(
        command,
        f"{description} The defaults shown are those of {default}, the recipe for images.",
        *own,
        Config,
        example=example,
        common=[*(key for schema in own for key in schema.model_fields), *COMMON],
        shown=keys.values_of(recipes.configure(default, {})),
    )
    parser.add_argument("--recipe", metavar="NAME", help=recipes.HELP)
    return parser


def main(argv: list[str]) -> None:
    with plain_errors("Interrupted. Run the same command again to resume."):
        named, values = training_parser("train", __doc__, "--data photos/ --out runs/a --stage2.epochs 10").parse(argv)
        api.train(named.recipe, verbose=True, **values)
