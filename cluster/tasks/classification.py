"""Classification of images and of voxel grids."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.runs.results import Score, accuracy
from cluster.tasks.distillation import Distillation
from data_shards.batches import Batch
from pacfno.fourier.resample import reduce_to
from pacfno.model import Model


class Classification:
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


class Accuracy:
    """Counts stay on the device until the end. Logits that are not finite hit nothing."""

    def __init__(self, context: Context) -> None:
        self.context, self.tally = context, torch.zeros(3, dtype=torch.int64, device=context.device)

    def add(self, answers: Tensor, batch: Batch) -> None:
        targets = batch.targets.to(self.context.device, non_blocking=True)
        hits = answers.topk(min(5, answers.shape[1])).indices == targets[:, None]
        hits &= answers.isfinite().all(dim=1, keepdim=True)
        self.tally += torch.stack([torch.ones_like(targets).sum(), hits[:, 0].sum(), hits.sum()])

    def score(self) -> Score:
        return accuracy(*self.context.sum(self.tally).tolist())
