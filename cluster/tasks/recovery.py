"""Recovery of a converted backbone: classification in which only the teacher teaches."""

import torch
from torch import Tensor

from cluster.tasks.classification import Classification
from data_shards.batches import Batch
from data_shards.manifest import NO_LABEL


class Recovery(Classification):
    def examples(self, batch: Batch, resolution: int, step: int) -> list[Tensor]:
        unlabelled = Batch(batch.views, torch.full_like(batch.targets, NO_LABEL), batch.indices)
        return super().examples(unlabelled, resolution, step)
