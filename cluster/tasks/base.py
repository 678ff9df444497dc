"""What a task provides: a loss, a score, predictions, figures, and the options that it takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from PIL.Image import Image
from torch import Tensor

from cluster.config.recipes import DEFAULTS
from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.runs.predictions import Spool
from cluster.runs.results import Score
from data_shards import images
from data_shards.batches import Batch
from data_shards.manifest import Kind, ShardSet
from data_shards.native import Resolution
from pacfno.labels import readable
from pacfno.model import Model

if TYPE_CHECKING:
    from cluster.report.document import Figure, Part  # matplotlib is slow to import, so tasks do that when they draw

Prediction = dict[str, Any]

# Keys of training and of evaluation that only make sense for classifying images.
IMAGE_OPTIONS = (
    "distill", "distill_features", "teacher", "unlabelled", "fit_size", "degrade.probability",
    "augment.policy", "augment.erasing", "augment.mixup", "augment.cutmix", "augment.transform",
    "corruptions", "attacks", "denoise", "interpolation", "sr",
)  # fmt: skip


class Scorer(Protocol):
    def add(self, outputs: Any, batch: Batch) -> None:
        """`batch` has the one view that the model was given."""

    def score(self) -> Score:
        """Over all ranks' batches. Every rank must ask at once."""


class Input(NamedTuple):
    """One file as a model takes it."""

    pixels: Tensor  # uint8
    resolution: int  # the side that the model is given, or the file's own if that is less
    original: tuple[int, int] = (0, 0)  # the upright image's width and height


class Task(ABC):
    """An instance trains one model. Scoring and predicting need only the class."""

    kind: ClassVar[Kind]  # of the data; `data_shards.kinds` decodes and collates it
    samples: ClassVar[str] = "images"
    suffixes: ClassVar[frozenset[str]] = images.SUFFIXES
    unsupported: ClassVar[tuple[str, ...]] = ()  # keys that must be left unset
    min_classes: ClassVar[int] = 2
    fixed_shapes: ClassVar[bool] = True  # so that cuDNN's search for the best kernels pays
    multi_resolution: ClassVar[bool] = True
    eval_resolutions: ClassVar[tuple[int, ...]] = ()  # by default, beside the model's own size
    varies_in_size: ClassVar[bool] = False  # files differ in the size of their input, so `native` says something new
    eval_batch_sizes: ClassVar[dict[str, int]] = {"cpu": 8, "cuda": 128}
    draws_predictions: ClassVar[bool] = False

    def __init__(self, model: Model, teacher: Model | None, config: Config, context: Context) -> None:
        self.context = context

    def needs(self, resolution: int) -> list[int]:
        """The views that a step at `resolution` uses."""
        return [resolution]

    def inputs(self, batch: Batch, resolution: int, step: int) -> Any:
        """What the model is given at a step, on the device, but for mixup."""
        return self.context.images(batch.views[resolution])

    @abstractmethod
    def examples(self, batch: Batch, resolution: int, step: int) -> Sequence[Any]:
        """The arguments of `loss`, on the device. Each has an entry for every sample, so that it can be sliced."""

    @abstractmethod
    def loss(self, model: Callable[..., Any], *examples: Any) -> Tensor:
        """Summed over the samples, since ranks' shares of a batch may differ."""

    @classmethod
    def check(cls, name: str, data: str, kind: str, options: Mapping[str, Any]) -> None:
        """Refuse another `kind` of data than the model `name` takes, and options that would do nothing."""
        if kind != cls.kind:
            raise RunError(
                f"{name} is a model for {cls.kind}, and {data} holds {kind}; "
                f"use one from a recipe like {DEFAULTS[kind]}"
            )
        if asked := [key for key in cls.unsupported if options.get(key)]:
            raise RunError(f"{asked[0]} is for image classification, and {data} holds {kind}; leave it out")

    @staticmethod
    @abstractmethod
    def scorer(context: Context, spool: Spool) -> Scorer: ...

    @staticmethod
    def native(model: Model) -> Resolution:
        """What a loader must be asked for, to give each sample as `read` does."""
        return model.size

    @staticmethod
    @abstractmethod
    def select_classes(outputs: Any, columns: Tensor) -> Any:
        """The outputs as if the model knew only its classes number `columns`, in that order."""

    @staticmethod
    @abstractmethod
    def read(content: bytes, name: str, model: Model) -> Input: ...

    @staticmethod
    @abstractmethod
    def predictions(model: Model, output: Any, given: Input, top: int, least_score: float) -> list[Prediction]:
        """From the output for one input."""

    @staticmethod
    @abstractmethod
    def csv_lines(predictions: list[Prediction]) -> list[dict[str, Any]]:
        """One file's predictions, for `predict --csv`."""

    @staticmethod
    def draw(content: bytes, predictions: list[Prediction], model: Model) -> Image:
        """The file's picture with its predictions on it, if `draws_predictions`."""
        raise NotImplementedError

    @staticmethod
    @abstractmethod
    def contact_sheet(batch: Batch, classes: Sequence[str], resolutions: Sequence[int]) -> "Figure": ...

    @staticmethod
    def figures(name: str, model: Model, batch: Batch, classes: Sequence[str]) -> list["Figure | None"]:
        """What a report shows of a model at work."""
        return []

    @classmethod
    def failures(cls, name: str, analysis: dict[str, Any], shards: ShardSet, split: str) -> list["Part"]:
        """What a report shows of an analysis of the outcomes that the task's scorer gave."""
        return []

    @staticmethod
    def mirror_pairs(analysis: dict[str, Any], shards: ShardSet, split: str) -> list[tuple[str, str]]:
        """Classes that the model confuses, and that a flip turns into each other."""
        return []


def prediction(model: Model, label: int, probability: float) -> Prediction:
    return {"class": model.classes[label], "name": readable(model.classes[label]), "probability": probability}


def csv_cells(found: Prediction, suffix: str = "") -> dict[str, Any]:
    cells = {"predicted": found["class"], "name": found["name"], "probability": round(found["probability"], 4)}
    return {column + suffix: value for column, value in cells.items()}
