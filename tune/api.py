"""`pacfno.sweep`, which the command of that name calls."""

import os
from dataclasses import dataclass, field
from typing import Any

from cluster.config import keys, recipes
from cluster.config.training import Config
from cluster.report.console import progress
from tune.config import SweepConfig


@dataclass(frozen=True)
class SweepResult:
    """Serves as the best trial's model wherever a model's path does."""

    folder: str
    best: dict[str, Any]  # one of `trials`
    trials: list[dict[str, Any]] = field(repr=False)  # `number`, `status`, `objective`, `values`, and more
    comparison: dict[str, Any] | None = field(default=None, repr=False)  # of the best with the recipe, on validation

    def __fspath__(self) -> str:
        return self.folder


def sweep(recipe: str | os.PathLike[str] | None = None, *, verbose: bool = False, **options: Any) -> SweepResult:
    """Search for a better configuration. It takes the options of `pacfno sweep`, such as `space` and `trials`.

    >>> pacfno.sweep(data="photos", trials=12).best["values"]
    """
    values = keys.from_keywords(options, SweepConfig, Config)
    own = keys.build(SweepConfig, {key: values.pop(key) for key in SweepConfig.model_fields if key in values})
    config = recipes.configure(os.fspath(recipe) if recipe else None, values)
    from tune.sweeping import sweep

    with progress(verbose) as on_event:
        folder, best, ended, comparison = sweep(config, own, on_event)
    return SweepResult(folder.location, best._asdict(), [outcome._asdict() for outcome in ended], comparison)
