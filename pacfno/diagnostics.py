"""The measurements behind the two papers' diagnostic figures."""

import torch
from torch import Tensor, nn

from pacfno.fourier.pacfno import PACFNO, Blocks
from pacfno.model import Model


@torch.no_grad()
def spectral_response(front: PACFNO) -> Tensor:
    """(m, T // 2 + 1): the gain of each branch's first block, R + W, by cycles across the image.

    It is the root mean square over colours and directions, and 1 everywhere before training.
    """
    block, size = front.blocks[0], front.size
    assert isinstance(block, Blocks)
    matrices = torch.view_as_complex(block.spectral.float()) + block.pointwise[..., None, None]
    power = matrices.abs().square().sum(dim=(1, 2)) / 3
    rings = (torch.hypot(torch.fft.fftfreq(size)[:, None], torch.fft.rfftfreq(size)) * size).round()
    return torch.stack([power[:, rings == ring].mean(dim=1) for ring in range(size // 2 + 1)], dim=1).sqrt()


@torch.no_grad()
def feature_maps(model: Model, images: Tensor) -> Tensor | None:
    """(B, C, h, w): the last activations at a quarter of the backbone's size, or None if it has none."""
    found: list[Tensor] = []

    def keep(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        square = isinstance(output, Tensor) and output.ndim == 4 and output.shape[2] == output.shape[3]
        if square and model.size // 5 < output.shape[2] <= -(-model.size // 4):
            found[:] = [output.clone()]

    hooks = [module.register_forward_hook(keep) for module in model.backbone.modules()]
    try:
        model(images)
    finally:
        for hook in hooks:
            hook.remove()
    return found[0] if found else None
