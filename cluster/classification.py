"""The classification task: how a batch becomes a loss, and logits become accuracy."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import v2

from cluster.config import AugmentConfig


class Classification:
    def __init__(self, classes: int, augment: AugmentConfig) -> None:
        self.smoothing = augment.label_smoothing
        kinds = ((v2.MixUp, augment.mixup), (v2.CutMix, augment.cutmix))
        mixers = [kind(alpha=alpha, num_classes=classes) for kind, alpha in kinds if alpha]
        self.mix = v2.RandomChoice(mixers) if mixers else None

    def examples(self, images: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.mix(images, targets) if self.mix else (images, targets)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Summed over the samples, since ranks' shares of a batch may differ."""
        return F.cross_entropy(logits.float(), targets, reduction="sum", label_smoothing=self.smoothing)


def tally(logits: Tensor, targets: Tensor) -> Tensor:
    """(samples, top-1 hits, top-5 hits). Logits that are not finite hit nothing."""
    hits = logits.topk(min(5, logits.shape[1])).indices == targets[:, None]
    hits &= logits.isfinite().all(dim=1, keepdim=True)
    return torch.stack([torch.ones_like(targets).sum(), hits[:, 0].sum(), hits.sum()])
