"""A classifier's loss on the labels: cross-entropy or the user's own, on logits that may be adjusted."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cluster.config.training import Config
from data_shards.manifest import NO_LABEL
from pacfno.parts import callable_part


class LabelLoss:
    """Logits (B, classes), and labels (B,) or mixed ones (B, classes) -> the sum over the labelled samples."""

    def __init__(self, config: Config, device: torch.device) -> None:
        self.smoothing, self.some_unlabelled, self.device = config.augment.label_smoothing, config.unlabelled, device
        self.own = callable_part(config.loss) if config.loss else None
        if isinstance(self.own, nn.Module):
            self.own.to(device)
        self.log_priors: Tensor | None = None

    def adjust_logits(self, counts: np.ndarray) -> None:
        """With the log of each class's frequency added in the loss, the model's own logits come out without it."""
        self.log_priors = torch.tensor(np.log(counts.clip(min=1) / counts.max()), device=self.device).float()

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits if self.log_priors is None else logits + self.log_priors
        if self.own is None:
            return F.cross_entropy(
                logits, targets, reduction="sum", label_smoothing=self.smoothing, ignore_index=NO_LABEL
            )
        if self.some_unlabelled:
            labelled = targets != NO_LABEL if targets.ndim == 1 else targets.any(dim=1)
            logits, targets = logits[labelled], targets[labelled]
        return len(logits) * self.own(logits, targets).mean() if len(logits) else logits.sum()
