"""What a model's BatchNorms need when a worker's share of the batch is small."""

from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def synchronise_norms(model: nn.Module) -> None:
    """Make every BatchNorm a SyncBatchNorm, keeping the hooks by which a WaveCNet's low bands hang on them."""
    norms = {name: module for name, module in model.named_modules() if isinstance(module, _BatchNorm)}
    convert_sync_batchnorm(model)
    for name, old in norms.items():
        new = model.get_submodule(name)
        new._forward_pre_hooks, new._forward_hooks = old._forward_pre_hooks, old._forward_hooks


def allow_lone_samples(model: nn.Module) -> None:
    """One sample's 1×1 map has no variance, so a norm that is given one uses its stored statistics for that call."""
    paused: set[_BatchNorm] = set()

    def pause(norm: _BatchNorm, inputs: tuple[Tensor]) -> None:
        if norm.training and inputs[0].numel() == norm.num_features:
            paused.add(norm.eval())

    def restore(norm: _BatchNorm, *_: object) -> None:
        if norm in paused:
            paused.remove(norm.train())

    for module in model.modules():
        if isinstance(module, _BatchNorm):
            module.register_forward_pre_hook(pause)
            module.register_forward_hook(restore)
