"""Image classification."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.runs.results import Score, accuracy
from cluster.tasks.base import Input, Prediction, Task, decoded_for, prediction
from cluster.tasks.distillation import Distillation
from data_shards.batches import Batch
from data_shards.images import Picture
from data_shards.manifest import Kind
from data_shards.views import CROP_FRACTION, centre_crop, centre_view
from pacfno.fourier.resample import reduce_to
from pacfno.model import Model

if TYPE_CHECKING:
    from cluster.report.document import Figure


class Classification(Task):
    kind: ClassVar[Kind] = "images"
    eval_resolutions: ClassVar[tuple[int, ...]] = (28, 32, 56, 64, 112, 128)  # the PAC-FNO paper's

    def __init__(self, model: Model, teacher: Model | None, config: Config, context: Context) -> None:
        self.context, self.size, self.smoothing = context, model.size, config.augment.label_smoothing
        kinds = ((v2.MixUp, config.augment.mixup), (v2.CutMix, config.augment.cutmix))
        mixers = [kind(alpha=alpha, num_classes=len(model.classes)) for kind, alpha in kinds if alpha]
        self.mix = v2.RandomChoice(mixers) if mixers else None
        self.distillation = Distillation(model, teacher.to(context.device), config.distill) if teacher else None

    def needs(self, resolution: int) -> list[int]:
        return sorted({resolution, self.size}) if self.distillation else [resolution]

    def examples(self, batch: Batch, resolution: int) -> list[Tensor]:
        """Targets, images and, for a teacher, the same crops at full size."""
        targets = batch.targets.to(self.context.device, non_blocking=True)
        views = [self.context.images(batch.views[r]) for r in [resolution, self.size][: 2 if self.distillation else 1]]
        if self.mix:  # the largest view is mixed, so that teacher and model see the same mixture
            largest, targets = self.mix(views[-1], targets)
            views = [reduce_to(largest, view.shape[-1]) for view in views]
        return [targets, *views]

    def loss(self, model: Callable[..., Any], *examples: Tensor) -> Tensor:
        targets, images, *full_size = examples
        loss = F.cross_entropy(model(images).float(), targets, reduction="sum", label_smoothing=self.smoothing)
        return loss + self.distillation.loss(*full_size) if self.distillation else loss

    @staticmethod
    def scorer(context: Context) -> "Accuracy":
        return Accuracy(context)

    @staticmethod
    def select_classes(outputs: Tensor, columns: Tensor) -> Tensor:
        return outputs[:, columns]

    @staticmethod
    def read(content: bytes, name: str, model: Model) -> Input:
        """A large image is cropped as in evaluation. A small one keeps its resolution."""
        picture, size = Picture(content, model.white_level, strict=True), model.size
        shortest, image = min(picture.height, picture.width), decoded_for(picture, size)
        large = shortest > size / CROP_FRACTION
        return Input(centre_view(image, size) if large else centre_crop(image, min(shortest, size)))

    @staticmethod
    def predictions(model: Model, output: Tensor, given: Input, top: int, least_score: float) -> list[Prediction]:
        best = output.softmax(dim=0).topk(min(top, len(model.classes)))
        return list(map(partial(prediction, model), best.indices.tolist(), best.values.tolist()))

    @staticmethod
    def contact_sheet(batch: Batch, classes: Sequence[str], resolutions: Sequence[int]) -> "Figure":
        from cluster.report.pictures import INPUTS, image_grid

        columns = {f"{r} px": batch.views[r] for r in resolutions}
        return image_grid(INPUTS, "Each image at each resolution, before any front.", columns, labels(batch, classes))

    @staticmethod
    def figures(name: str, model: Model, batch: Batch, classes: Sequence[str]) -> list["Figure | None"]:
        from cluster.report.pictures import branch_responses, noise_in_features

        view = batch.views[model.size]
        return [branch_responses(name, model), noise_in_features(name, model, view, labels(batch, classes))]


def labels(batch: Batch, classes: Sequence[str]) -> list[str]:
    return [classes[label] if classes else "" for label in batch.targets.tolist()]


class Accuracy:
    """Counts stay on the device until the end. Logits that are not finite hit nothing."""

    def __init__(self, context: Context) -> None:
        self.context, self.tally = context, torch.zeros(3, dtype=torch.int64, device=context.device)

    def add(self, outputs: Tensor, batch: Batch) -> None:
        targets = batch.targets.to(self.context.device, non_blocking=True)
        hits = outputs.topk(min(5, outputs.shape[1])).indices == targets[:, None]
        hits &= outputs.isfinite().all(dim=1, keepdim=True)
        self.tally += torch.stack([torch.ones_like(targets).sum(), hits[:, 0].sum(), hits.sum()])

    def score(self) -> Score:
        return accuracy(*self.context.sum(self.tally).tolist())
