"""A sweep's own keys, beside those of training. The docstrings are what `--help` shows."""

from pydantic import PositiveFloat, PositiveInt

from pacfno.config import Section

TRIALS = 20


class SweepConfig(Section):
    space: str | None = None
    """Search space, as a YAML file; by default n, m, the wavelet and the learning rates."""
    trials: PositiveInt | None = None
    """Number of trials; by default 20, unless --minutes is given."""
    minutes: PositiveFloat | None = None
    """Time budget: no trial starts after this long."""

    @property
    def max_trials(self) -> int | None:
        return self.trials or (None if self.minutes else TRIALS)
