"""Distillation: the model learns, from a crop at low resolution, the original network's answer at full size."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pacfno.model import Model

TEMPERATURE = 2


class Distillation:
    """The teacher's own head reads the model's features, so that all its classes teach, and not the data's alone."""

    def __init__(self, model: Model, teacher: Model, weight: float) -> None:
        self.teacher, self.weight = teacher.eval().requires_grad_(False), weight
        self.head = teacher.get_submodule(teacher.head)
        self.features = Tensor()
        model.get_submodule(model.head).register_forward_pre_hook(self._keep)

    def _keep(self, head: nn.Module, inputs: tuple[Tensor]) -> None:
        (self.features,) = inputs

    def loss(self, full_size: Tensor) -> Tensor:
        """The divergence, summed over the samples that the model has just seen."""
        with torch.no_grad():
            wanted = (self.teacher(full_size).float() / TEMPERATURE).log_softmax(dim=1)
        logits = self.head(self.features).float()
        logits = logits.flatten(2).mean(dim=2) if logits.ndim > 2 else logits  # a head may be a convolution
        given = (logits / TEMPERATURE).log_softmax(dim=1)
        return self.weight * TEMPERATURE**2 * F.kl_div(given, wanted, reduction="sum", log_target=True)
