"""Measure models side by side. The same command carries on after an interruption, or adds what is new."""

from cluster import api
from cluster.cli.parser import MODEL_HELP, Parser
from cluster.errors import plain_errors
from cluster.evaluation.config import EvaluationConfig

EXAMPLE = "runs/a runs/b --data photos/ --corruptions fog noise"
COMMON = ("data", "out", "split", "resolutions", "corruptions", "attacks")


def main(argv: list[str]) -> None:
    with plain_errors("Interrupted. The finished rows are kept; run the same command again to carry on."):
        parser = Parser("evaluate", __doc__, EvaluationConfig, example=EXAMPLE, common=COMMON)
        parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
        named, values = parser.parse(argv)
        api.evaluate(named.models, verbose=True, **values)
