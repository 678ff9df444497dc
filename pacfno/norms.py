"""Finding a network's BatchNorms."""

from torch import nn

BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm


def batch_norms(network: nn.Module) -> dict[str, BatchNorm]:
    return {name: module for name, module in network.named_modules() if isinstance(module, BatchNorm)}
