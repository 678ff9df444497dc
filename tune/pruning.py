"""Asynchronous successive halving (ASHA), among trials that are alike."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from optuna.trial import FrozenTrial

from tune.space import WEIGHT_KEYS, Space

# A rung counts quarters of the last stage. Trials are compared after one and after two.
PRUNING_RUNGS = (1, 2)
LAST_RUNG = 4
LIKE_COST = 1.25  # a model that costs more than this times another's is no rival to it


def should_prune(trial: FrozenTrial, result: dict[str, Any], trials: Sequence[FrozenTrial], space: Space) -> bool:
    """Whether `result` is below the median of the trial's rivals at its rung. The first of a kind has none."""
    if trial.number == 0:  # the recipe's own trial is what the others are measured against
        return False
    rung, most = result["rung"], LIKE_COST * result.get("cost", 0)
    rivals = [
        other.intermediate_values[rung]
        for other in trials
        if other.number != trial.number and rung in other.intermediate_values
        if _kind(other, space) == _kind(trial, space) and other.user_attrs.get("cost", 0) <= most
    ]
    return bool(rivals) and result["objective"] < median(rivals)


def _kind(trial: FrozenTrial, space: Space) -> tuple[Any, ...]:
    """Trials that start from other weights, or from converted ones, learn at another pace."""
    values = space.base | trial.user_attrs["values"]
    return bool(values["model.wavelet"]), values["model.mode"], *(values[key] for key in WEIGHT_KEYS)
