"""`pacfno.train`, `pacfno.evaluate` and `pacfno.predict`. The commands of those names call them.

Each takes its command's options as keywords. A section is a dictionary: `model={"wavelet": "haar"}`.
Each checks its options before it imports torch, and prints only with `verbose=True`.
"""

import os
from collections.abc import Mapping
from typing import Any

from cluster.config import keys, recipes
from cluster.config.training import Config
from cluster.errors import RunError
from cluster.evaluation.config import EvaluationConfig
from cluster.inference.config import PredictionConfig
from cluster.report.console import progress
from cluster.runs.results import Result


def train(recipe: str | os.PathLike[str] | None = None, *, verbose: bool = False, **options: Any) -> Result:
    """Train a model, or resume or reopen the run that the same options began.

    >>> run = pacfno.train(data="photos", stage2={"epochs": 10})
    >>> run.rows[-1]["metrics"]["top1"]
    """
    config = recipes.configure(os.fspath(recipe) if recipe else None, keys.from_keywords(options, Config))
    from cluster.training.run import train

    with progress(verbose) as on_event:
        return train(config, on_event)


def evaluate(models: Any, *, verbose: bool = False, **options: Any) -> Result:
    """Measure models side by side: one, a list, or a dictionary from names to them.

    A model is a run, a path, a backbone's name, or what `pacfno.load` gives, which is left as it was.

    >>> pacfno.evaluate([run, "resnet18.tv_in1k"], data="photos", corruptions="fog").rows
    """
    config = keys.build(EvaluationConfig, keys.from_keywords(options, EvaluationConfig))
    from cluster.evaluation.evaluating import evaluate

    with progress(verbose) as on_event:
        return evaluate(_named(models), config, on_event)


def predict(model: Any, images: Any, **options: Any) -> list[dict[str, Any]]:
    """For each image, in order, its `predictions`, or the `error` that kept it from being read.

    `images` is one or many of: a file, a folder, a PIL image, an array (h, w, 3) or a tensor (3, h, w).
    Arrays and tensors are uint8, or floats in [0, 1].

    >>> pacfno.predict(run, "new.jpg")[0]["predictions"][0]["name"]
    """
    config = keys.build(PredictionConfig, keys.from_keywords(options, PredictionConfig))
    from cluster.inference.predict import predict
    from cluster.runs.models import open_model

    model = _model_or_name(model)
    return predict(open_model(model, config.trust_code) if isinstance(model, str) else model, images, config)


def _named(models: Any) -> dict[str, Any]:
    from cluster.evaluation.plan import short_names

    if not isinstance(models, (Mapping, list, tuple)):
        models = [models]
    if not models:
        raise RunError("there is no model to evaluate; give at least one")
    if isinstance(models, Mapping):
        return {str(name): _model_or_name(model) for name, model in models.items()}
    given = list(map(_model_or_name, models))
    names = [own if isinstance(own, str) else f"model{number}" for number, own in enumerate(given, 1)]
    return dict(zip(short_names(names), given, strict=True))


def _model_or_name(model: Any) -> Any:
    from pacfno.model import Model

    if not isinstance(model, (str, os.PathLike, Model)):
        raise RunError(
            f"a {type(model).__name__} is no pacfno model; give a run, a path, a backbone's name, or `pacfno.load`'s"
        )
    return model if isinstance(model, Model) else os.fspath(model)
