"""Measure models side by side. The same command carries on after an interruption, or adds what is new."""

from cluster import display, keys
from cluster.errors import plain_errors
from cluster.evaluation.config import EvaluationConfig
from data_shards.prepare import open_data


def main(argv: list[str]) -> None:
    with plain_errors("Interrupted. The finished rows are kept; run the same command again to carry on."):
        parser = keys.Parser("evaluate", __doc__, EvaluationConfig)
        parser.add_argument("models", nargs="+", metavar="MODEL", help=keys.MODEL_HELP)
        named, values = parser.parse(argv)
        config = keys.build(EvaluationConfig, values)
        shards = open_data(config.data, display.note)
        from cluster.evaluation.evaluating import evaluate  # brings torch, which --help can do without

        evaluate(named.models, config, shards)
