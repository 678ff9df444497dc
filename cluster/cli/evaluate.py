"""Measure models side by side. The same command carries on after an interruption, or adds what is new."""

from cluster.cli.parser import MODEL_HELP, Parser
from cluster.config import keys
from cluster.errors import plain_errors
from cluster.evaluation.config import EvaluationConfig


def main(argv: list[str]) -> None:
    with plain_errors("Interrupted. The finished rows are kept; run the same command again to carry on."):
        parser = Parser("evaluate", __doc__, EvaluationConfig)
        parser.add_argument("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
        named, values = parser.parse(argv)
        config = keys.build(EvaluationConfig, values)
        # These bring torch, which --help can do without.
        from cluster.evaluation.evaluating import evaluate
        from cluster.evaluation.plan import open_models

        evaluate(open_models(named.models, config), config)
