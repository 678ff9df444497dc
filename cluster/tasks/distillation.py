"""Distillation: from a small or degraded view, the model learns what a teacher makes of the clean crop."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cluster.config.training import Config
from pacfno.model import Model

TEMPERATURE = 2


class Distillation:
    """Losses are summed over the samples that the model has just seen."""

    def __init__(self, model: Model, teacher: Model, config: Config) -> None:
        self.teacher, self.head = teacher.eval().requires_grad_(False), teacher.get_submodule(teacher.head)
        rows = {name: row for row, name in enumerate(teacher.classes)}
        knows_classes = all(name in rows for name in model.classes)
        self.answer_weight, self.feature_weight = config.distill * knows_classes, config.distill_features
        # The starting weights' head can read the model's features, so all its classes teach, not the data's alone.
        self.features = None if config.teacher else _Tap(model.get_submodule(model.head), of_input=True)
        device = next(teacher.parameters()).device
        self.columns = torch.tensor([rows[name] for name in model.classes if knows_classes]).long().to(device)
        self.maps = [
            (_Tap(model.get_submodule(name)), _Tap(teacher.get_submodule(name)))
            for name in (stage_ends(teacher) if self.feature_weight else ())
        ]

    def loss(self, logits: Tensor, clean: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self.teacher(clean)
        loss = logits.new_zeros(())
        if self.answer_weight and self.features:
            logits = self.head(self.features.value)
            logits = logits.flatten(2).mean(dim=2) if logits.ndim > 2 else logits  # a head may be a convolution
            loss = self.answer_weight * divergence(logits, wanted)
        elif self.answer_weight:
            loss = self.answer_weight * divergence(logits, wanted[:, self.columns])
        for ours, theirs in self.maps:
            loss = loss + self.feature_weight / len(self.maps) * relative_error(ours.value, theirs.value)
        return loss


def divergence(logits: Tensor, wanted: Tensor) -> Tensor:
    given, wanted = ((own.float() / TEMPERATURE).log_softmax(dim=1) for own in (logits, wanted))
    return TEMPERATURE**2 * F.kl_div(given, wanted, reduction="sum", log_target=True)


def relative_error(maps: Tensor, wanted: Tensor) -> Tensor:
    """Squared, and over each sample's own energy, so that all stages count alike."""
    axes, wanted = tuple(range(1, maps.ndim)), wanted.float()
    return ((maps.float() - wanted).square().mean(axes) / (wanted.square().mean(axes) + 1e-6)).sum()


def stage_ends(model: Model) -> Sequence[str]:
    """For each size of feature map but the first, the last of the backbone's outer modules to give it."""
    last: dict[torch.Size, str] = {}

    def record(name: str, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim > 2 and output.shape[-2] > 1:
            last[output.shape[2:]] = f"backbone.{name}"

    hooks = [
        module.register_forward_hook(lambda module, inputs, output, name=name: record(name, output))
        for name, module in model.backbone.named_modules()
        if name and name.count(".") < 2
    ]
    with torch.no_grad():
        model(next(model.parameters()).new_zeros(1, *model.input_shape(model.size)))
    for hook in hooks:
        hook.remove()
    return list(last.values())[len(last) > 1 :]


class _Tap:
    """Holds a module's latest output, or input."""

    def __init__(self, module: nn.Module, of_input: bool = False) -> None:
        self.value, self.of_input = Tensor(), of_input
        module.register_forward_hook(self._keep)

    def _keep(self, module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        self.value = inputs[0] if self.of_input else output
