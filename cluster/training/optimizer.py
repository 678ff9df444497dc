"""Which parameters learn in a stage, how fast, and under which optimiser."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from cluster.config.training import OptimizerConfig, StageConfig
from pacfno.model import Group, Model


def peak_rates(model: Model, new_head: bool, stage: StageConfig, config: OptimizerConfig) -> dict[nn.Parameter, float]:
    """Each parameter's peak learning rate. A head that came with the backbone's weights learns at their rate."""
    backbone, front = stage.lr if stage.backbone_lr is None else stage.backbone_lr, stage.lr * config.front_lr_scale
    backbone *= config.new_head_lr_scale if new_head else 1
    rates: dict[Group, float] = {
        "frozen": 0,
        "front": front,
        "spectral": front * config.spectral_lr_scale,
        "head": stage.lr if new_head else backbone,
        "backbone": backbone,
    }
    return {parameter: rates[group] for parameter, group in model.parameter_groups().items()}


def create_optimizer(
    model: Model, new_head: bool, stage: StageConfig, config: OptimizerConfig
) -> torch.optim.Optimizer:
    """Each group's `peak_lr` is what the schedule scales. Parameters with a rate of 0 are frozen."""
    groups: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    rates = peak_rates(model, new_head, stage, config)
    for parameter, kind in model.parameter_groups().items():
        rate = rates[parameter]
        parameter.requires_grad_(rate > 0)
        parameter.grad = None
        # Apart from its spectral weights, the front starts as the identity, which decay would wear away.
        decays = kind != "front" and (parameter.ndim > 1 or config.decay_norms)
        if rate > 0:
            groups[rate, config.weight_decay * decays].append(parameter)
    listed = [{"params": group, "peak_lr": rate, "weight_decay": decay} for (rate, decay), group in groups.items()]
    if config.name == "adamw":
        return torch.optim.AdamW(listed, betas=(config.momentum, 0.999), fused=True)
    optimizer = torch.optim.SGD(listed, momentum=config.momentum, fused=True)
    if config.momentum:  # fused SGD would leave these uninitialised if fp16's scaler skips the first step
        for parameter in (parameter for group in groups.values() for parameter in group):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def optimizer_tensors(optimizer: torch.optim.Optimizer, model: nn.Module) -> dict[str, Tensor]:
    """The optimiser's state under keys like "front.mix/exp_avg"."""
    return {
        f"{name}/{key}": value
        for name, parameter in model.named_parameters()
        for key, value in optimizer.state.get(parameter, {}).items()
        if value is not None
    }


def restore_optimizer(optimizer: torch.optim.Optimizer, model: nn.Module, tensors: dict[str, Tensor]) -> None:
    for path, value in tensors.items():
        name, _, key = path.partition("/")
        parameter = model.get_parameter(name)
        # Fused kernels walk memory, so a moment needs its parameter's layout, and files hold them contiguous.
        moment = key != "step"
        optimizer.state[parameter][key] = (
            torch.empty_like(parameter).copy_(value) if moment else value.to(parameter.device)
        )
