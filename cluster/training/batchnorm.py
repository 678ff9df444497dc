"""What a model's BatchNorms need when a worker's share of the batch is small."""

from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from pacfno.norms import BatchNorm, batch_norms
from pacfno.wavelets.convert import restore_hooks


def synchronise_norms(model: nn.Module) -> None:
    """Make every BatchNorm a SyncBatchNorm, keeping a WaveCNet's low bands on them."""
    for norm in batch_norms(convert_sync_batchnorm(model)).values():
        restore_hooks(norm)


def allow_lone_samples(model: nn.Module) -> None:
    """One sample's 1×1 map has no variance, so a norm that is given one uses its stored statistics for that call."""
    paused: set[BatchNorm] = set()

    def pause(norm: BatchNorm, inputs: tuple[Tensor]) -> None:
        if norm.training and inputs[0].numel() == norm.num_features:
            paused.add(norm.eval())

    def restore(norm: BatchNorm, *_: object) -> None:
        if norm in paused:
            paused.remove(norm.train())

    for norm in batch_norms(model).values():
        norm.register_forward_pre_hook(pause)
        norm.register_forward_hook(restore)
