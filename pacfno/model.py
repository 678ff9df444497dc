"""The assembled model: normalise, front, backbone."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pacfno.backbones import create_backbone
from pacfno.config import ModelConfig
from pacfno.errors import ModelError
from pacfno.fronts import FRONTS
from pacfno.wavelets.convert import to_wavecnet


class Classifier(nn.Module):
    """Images in [0, 1], (B, 3, h, w) for any h and w -> logits, (B, len(classes)).

    It is made with random weights; see `pacfno.pretrained` and `pacfno.load` for trained ones.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, classes: Sequence[str]) -> None:
        super().__init__()
        backbone = create_backbone(config.backbone, len(classes), config.size)
        self.size, self.classes, self.head = backbone.size, tuple(classes), f"backbone.{backbone.head}"
        self.config = config.model_copy(update={"size": self.size})
        self.register_buffer("mean", torch.tensor(backbone.mean).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(backbone.std).view(3, 1, 1))
        self.front = FRONTS[config.front](self.size, config)
        self.backbone = to_wavecnet(backbone.network, config.wavelet) if config.wavelet else backbone.network
        for parameter in self.backbone.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

    def normalise(self, images: Tensor) -> Tensor:
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise ModelError(
                "a model takes floats in [0, 1] of shape (B, 3, h, w), "
                f"not {images.dtype} of shape {tuple(images.shape)}"
            )
        return (images - self.mean) / self.std

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone(self.front(self.normalise(images)).contiguous(memory_format=torch.channels_last))
