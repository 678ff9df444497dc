"""A default sweep's first trials. Each changes one thing, and keeps the changes that have helped so far.

In nine dimensions, a dozen random points are nearly all worse than a recipe that someone has tuned.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tune.space import RATE_SPAN, Space

Values = dict[str, Any]

RATE_STEP = math.sqrt(RATE_SPAN)
WAVELET = "ch2.2"
MILD_CROP, STRONG_CROP = 0.85, 0.4


class Probe(NamedTuple):
    """One of these trials, as far as it has come."""

    move: int  # its place in MOVES; -1 for the recipe
    parent: int  # the number of the best trial when it began
    change: Values
    values: Values
    objective: float | None = None  # once it is complete


def _flip(recipe: Values, best: Values, tried: Sequence[Values]) -> Values:
    return {"augment.flip": not best["augment.flip"]} if "augment.flip" in best else {}


def _rates(recipe: Values, best: Values, tried: Sequence[Values]) -> Values:
    """All together, a step from the best so far to where no trial has been."""
    keys = [key for key in recipe if key.endswith("lr")]
    if not keys:
        return {}

    def steps(values: Values) -> int:
        return round(math.log(values[keys[0]] / recipe[keys[0]], RATE_STEP))

    free = [n for n in (steps(best) + 1, steps(best) - 1) if abs(n) <= 2 and n not in map(steps, tried)]
    return {key: recipe[key] * RATE_SPAN ** (free[0] / 2) for key in keys} if free else {}


def _wavelet(recipe: Values, best: Values, tried: Sequence[Values]) -> Values:
    return {"model.wavelet": None if best["model.wavelet"] else WAVELET} if "model.wavelet" in best else {}


def _crop(recipe: Values, best: Values, tried: Sequence[Values]) -> Values:
    key = "augment.smallest_crop"
    return {key: MILD_CROP if best[key] < (MILD_CROP + STRONG_CROP) / 2 else STRONG_CROP} if key in best else {}


def _strength(recipe: Values, best: Values, tried: Sequence[Values]) -> Values:
    return {"degrade.strength": best["degrade.strength"] / 2} if "degrade.strength" in best else {}


def _nothing(recipe: Values, best: Values, tried: Sequence[Values]) -> Values:
    """Changes that helped in trials which ran side by side have yet to be tried together."""
    return {}


MOVES: tuple[Callable[[Values, Values, Sequence[Values]], Values], ...] = (
    _flip, _rates, _rates, _wavelet, _crop, _rates, _strength, _nothing,
)  # fmt: skip


def next_probe(space: Space, probes: Sequence[Probe]) -> Probe | None:
    """`probes` go by trial number, from the recipe's. None once the moves are used up."""
    recipe, tried = probes[0].values, [probe.values for probe in probes]
    parent = max(range(len(probes)), key=lambda number: _objective(probes[number]))
    best = dict(probes[parent].values)
    for probe in sorted(probes, key=_objective, reverse=True):
        if _objective(probe) > _objective(probes[probe.parent]):
            best |= {key: value for key, value in probe.change.items() if best[key] == recipe[key]}
    for move in range(probes[-1].move + 1, len(MOVES)):
        change = space.clipped(MOVES[move](recipe, best, tried))
        if (change or MOVES[move] is _nothing) and best | change not in tried:
            return Probe(move, parent, change, best | change)
    return None


def _objective(probe: Probe) -> float:
    return -math.inf if probe.objective is None else probe.objective
