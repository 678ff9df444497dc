"""A sweep's own keys, beside those of training. The docstrings are what `--help` shows."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from pacfno.config import Section

TRIALS = 20


class SweepConfig(Section):
    space: str | None = None
    """Search space, as a YAML file; by default n, m, the wavelet, the learning rates, flip, crop and degradation."""
    trials: PositiveInt | None = None
    """Number of trials; by default 20, unless --minutes is given."""
    minutes: PositiveFloat | None = None
    """Time budget: no trial starts after this long. Waiting for nodes does not count."""
    objective: Literal["auto", "native", "resolutions"] = "auto"
    """Score the images at their own sizes, or at the recipe's resolutions; auto takes what the recipe trains for."""
    metric: Literal["brier", "top1"] = "brier"
    """Rank classifiers by 100 less their Brier score, which is smooth, or by top-1. Detectors are ranked by AP."""
    rank_on: Literal["auto", "holdout", "val"] = "auto"
    """Held-out training images, or half of val; auto takes val if the starting weights may have seen the former."""

    @property
    def max_trials(self) -> int | None:
        return self.trials or (None if self.minutes else TRIALS)


class CostConfig(Section):
    """The `cost` section of a space file."""

    measure: Literal["gflops", "parameters", "latency"] = "gflops"
    weight: NonNegativeFloat = 1
    """The points of score that a model of twice the cost must gain."""
