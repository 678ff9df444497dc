"""Image classification."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.runs.predictions import Spool
from cluster.runs.results import DEGRADED
from cluster.tasks import mirroring
from cluster.tasks.accuracy import Accuracy
from cluster.tasks.base import Input, Prediction, Task, csv_cells, prediction
from cluster.tasks.camera import Camera
from cluster.tasks.distillation import Distillation
from cluster.tasks.distortions import distort
from cluster.tasks.label_loss import LabelLoss
from data_shards import survey
from data_shards.batches import Batch
from data_shards.images import Picture
from data_shards.manifest import NO_LABEL, Kind, ShardSet
from data_shards.native import NativeView, Resolution
from pacfno.fourier.resample import reduce_to
from pacfno.model import Model

if TYPE_CHECKING:
    from cluster.report.document import Figure, Part


class Classification(Task):
    kind: ClassVar[Kind] = "images"
    eval_resolutions: ClassVar[tuple[int, ...]] = (28, 32, 56, 64, 112, 128)  # the PAC-FNO paper's
    varies_in_size = True

    def __init__(self, model: Model, teacher: Model | None, config: Config, context: Context) -> None:
        self.context, self.size, self.label_loss = context, model.size, LabelLoss(config, context.device)
        kinds = ((v2.MixUp, config.augment.mixup), (v2.CutMix, config.augment.cutmix))
        mixers = [kind(alpha=alpha, num_classes=len(model.classes)) for kind, alpha in kinds if alpha]
        self.mix = v2.RandomChoice(mixers) if mixers else None
        self.camera = Camera(config.degrade, config.seed) if config.degrade.probability else None
        self.distillation = Distillation(model, teacher.to(context.device), config) if teacher else None
        self.clean_size = max(model.size, teacher.size if teacher else 0)
        self.classes = len(model.classes)

    def needs(self, resolution: int) -> list[int]:
        if self.camera:
            return [self.clean_size]
        return sorted({resolution, self.clean_size}) if self.distillation else [resolution]

    def inputs(self, batch: Batch, resolution: int, step: int) -> Tensor:
        images = self.context.images(batch.views[self.needs(resolution)[0]])
        return self.degraded(self.camera, images, resolution, step, batch.indices) if self.camera else images

    def degraded(self, camera: Camera, clean: Tensor, resolution: int, step: int, positions: Tensor) -> Tensor:
        if resolution == self.size:
            camera = Camera(camera.config.at_full_size(), camera.seed)
            clean = distort(clean, camera.config, camera.seed, step, positions)
        return camera(clean, resolution, step, positions)

    def examples(self, batch: Batch, resolution: int, step: int) -> list[Tensor]:
        """Targets, the model's images, and the clean crops at the largest size that the step has."""
        targets = batch.targets.to(self.context.device, non_blocking=True)
        clean = self.context.images(batch.views[self.needs(resolution)[-1]])
        if self.mix:  # the largest view is mixed, so that teacher and model see the same mixture
            clean, targets = self.mix(clean, F.one_hot(targets - NO_LABEL, 1 + self.classes)[:, 1:].float())
        if self.camera:
            return [targets, self.degraded(self.camera, clean, resolution, step, batch.indices), clean]
        whole = self.mix or clean.shape[-1] == resolution
        return [targets, reduce_to(clean, resolution) if whole else self.inputs(batch, resolution, step), clean]

    def loss(self, model: Callable[..., Any], *examples: Tensor) -> Tensor:
        targets, images, clean = examples
        logits = model(images).float()
        loss = self.label_loss(logits, targets)
        return loss + self.distillation.loss(logits, clean) if self.distillation else loss

    @staticmethod
    def scorer(context: Context, spool: Spool) -> Accuracy:
        return Accuracy(context, spool)

    @staticmethod
    def native(model: Model) -> Resolution:
        return native_view(model)

    @staticmethod
    def select_classes(outputs: Tensor, columns: Tensor) -> Tensor:
        return outputs[:, columns]

    @staticmethod
    def read(content: bytes, name: str, model: Model) -> Input:
        picture = Picture(content, model.white_level, strict=True)
        return Input(native_view(model)(picture), min(picture.height, picture.width, model.size))

    @staticmethod
    def predictions(model: Model, output: Tensor, given: Input, top: int, least_score: float) -> list[Prediction]:
        best = output.softmax(dim=0).topk(min(top, len(model.classes)))
        return list(map(partial(prediction, model), best.indices.tolist(), best.values.tolist()))

    @staticmethod
    def csv_lines(predictions: list[Prediction]) -> list[dict[str, Any]]:
        ranked = (csv_cells(own, f"_{rank}" * (rank > 1)) for rank, own in enumerate(predictions, 1))
        return [{column: value for cells in ranked for column, value in cells.items()}]

    @staticmethod
    def contact_sheet(batch: Batch, classes: Sequence[str], resolutions: Sequence[int]) -> "Figure":
        from cluster.report.pictures import INPUTS, image_grid

        columns = {f"{r} px": batch.views[r] for r in resolutions}
        columns |= {f"{r} px, degraded": batch.views[DEGRADED, r] for r in resolutions if (DEGRADED, r) in batch.views}
        return image_grid(INPUTS, "Each image at each resolution, before any front.", columns, labels(batch, classes))

    @staticmethod
    def figures(name: str, model: Model, batch: Batch, classes: Sequence[str]) -> list["Figure | None"]:
        from cluster.report.pictures import branch_responses, noise_in_features

        view = batch.views[model.size]
        return [branch_responses(name, model), noise_in_features(name, model, view, labels(batch, classes))]

    @classmethod
    def failures(cls, name: str, analysis: dict[str, Any], shards: ShardSet, split: str) -> list["Part"]:
        from cluster.report import failures

        mistaken = survey.contents(shards, split, np.array([own["position"] for own in analysis["mistakes"]]))
        return [
            failures.size_table(name, analysis),
            *failures.class_tables(name, analysis),
            failures.confusions(name, analysis, len(shards.classes)),
            failures.gallery(name, analysis, map(cls.shown, mistaken)),
        ]

    @staticmethod
    def shown(content: memoryview) -> Image.Image:
        """A stored sample, for people."""
        return Image.fromarray(Picture(content).pixels())

    @staticmethod
    def mirror_pairs(analysis: dict[str, Any], shards: ShardSet, split: str) -> list[tuple[str, str]]:
        return mirroring.mirror_pairs(analysis["confusions"], shards, split)


def native_view(model: Model) -> NativeView:
    """The one way from an image to a classifier's input, for validation, evaluation, prediction and export."""
    return NativeView(model.size, **model.preprocessing.model_dump())


def labels(batch: Batch, classes: Sequence[str]) -> list[str]:
    return [classes[label] if classes else "" for label in batch.targets.tolist()]
