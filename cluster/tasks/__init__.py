"""A task says how a batch becomes a loss, and how a model's answers become metrics. The loop knows no more of it."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.runs.results import Score
from cluster.tasks.classification import Accuracy, Classification
from cluster.tasks.detection import AveragePrecision, Detection
from data_shards.batches import Batch
from pacfno.model import Model


class Task(Protocol):
    def needs(self, resolution: int) -> list[int]:
        """The views that a step at `resolution` uses."""

    def examples(self, batch: Batch, resolution: int) -> Sequence[Any]:
        """The arguments of `loss`, on the device. Each has an entry for every sample, so that it can be sliced."""

    def loss(self, model: Callable[..., Any], *examples: Any) -> Tensor:
        """Summed over the samples, since ranks' shares of a batch may differ."""


class Scorer(Protocol):
    def add(self, answers: Any, batch: Batch) -> None: ...

    def score(self) -> Score:
        """Over all ranks' batches. Every rank must ask at once."""


def create_task(model: Model, teacher: Model | None, config: Config, context: Context) -> Task:
    return Detection(context) if model.config.detector else Classification(model, teacher, config, context)


def create_scorer(model: Model, context: Context) -> Scorer:
    return AveragePrecision(context) if model.config.detector else Accuracy(context)
