"""The assembled model: normalise, front, backbone."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from pacfno.backbones import create_backbone
from pacfno.config import Interpolation, ModelConfig
from pacfno.errors import ModelError
from pacfno.fourier.resample import reduce_to
from pacfno.fronts import create_front, find_front
from pacfno.preprocessing import Preprocessing
from pacfno.resize import Resize
from pacfno.super_resolution import SuperResolution
from pacfno.wavelets.convert import to_wavecnet

Group = Literal["frozen", "front", "spectral", "head", "backbone"]


class Model(nn.Module):
    """What training and the model file need of classifiers and detectors alike.

    It is made with random weights; see `pacfno.pretrained` and `pacfno.load` for trained ones.
    """

    front: nn.Module
    backbone: nn.Module
    has_class_names = True  # a weights file from elsewhere may have none, and `classes` then number its outputs

    def __init__(self, config: ModelConfig, classes: Sequence[str], size: int, head: str) -> None:
        """`head` names the module that depends on the classes."""
        super().__init__()
        self.config, self.classes = config.model_copy(update={"size": size}), tuple(classes)
        self.size, self.head = size, head
        self.preprocessing = Preprocessing()  # of a classifier's images
        self.white_level: float | None = None  # of the deep images that it was trained on
        self.seen_corruptions: tuple[str, ...] = ()  # ImageNet-C's, of the kinds that it was trained on
        self.trained_on: np.ndarray | None = np.empty(0, np.uint64)  # those files' digests; None if they are not known

    def convert(self, config: ModelConfig) -> None:
        """Give the backbone, which is as published, the downsampling of `config`."""
        self.config = self.config.model_copy(update={"wavelet": config.wavelet, "mode": config.mode})
        if config.down_sampling:
            to_wavecnet(self.backbone, *config.down_sampling)
        for parameter in self.backbone.parameters():
            if parameter.ndim in (4, 5):
                parameter.data = channels_last(parameter.data)

    @property
    def trains_front(self) -> bool:
        return find_front(self.config.front).trainable

    def parameter_groups(self) -> dict[nn.Parameter, Group]:
        """Every parameter's group, in the order of `parameters()`."""
        front: Any = self.front
        groups: dict[nn.Parameter, Group] = dict.fromkeys(self.parameters(), "backbone")
        groups |= dict.fromkeys(self.get_submodule(self.head).parameters(), "head")
        groups |= dict.fromkeys(front.parameters(), "front" if self.trains_front else "frozen")
        if find_front(self.config.front).spectral:
            groups |= dict.fromkeys(front.spectral_weights(), "spectral")
        return groups

    def adapt_head(self, tensors: dict[str, Tensor], classes: Sequence[str]) -> dict[str, Tensor] | None:
        """The weights of a head that was trained on `classes`, for this model's; None if they do not carry over."""
        return tensors if tuple(classes) == self.classes else None

    def omits(self, key: str) -> bool:
        """Whether a pretrained weight belongs to a layer that is never built, such as Inception's auxiliary head."""
        return "aux" in key.lower()

    def compilable(self) -> list[tuple[nn.Module, str]]:
        """The methods that are worth compiling for training: those that see only a few shapes."""
        return []

    def backbone_input(self, images: Any) -> Tensor:
        raise NotImplementedError

    def input_shape(self, resolution: int) -> tuple[int, ...]:
        """Of one sample."""
        return (1, *[resolution] * 3) if self.config.kind == "voxels" else (3, resolution, resolution)


class Classifier(Model):
    """Images in [0, 1], (B, 3, h, w) for any h and w -> logits, (B, len(classes)).

    It also takes a list of images (3, h, w) of different sizes.
    With a 3D backbone it takes occupancy grids, (B, 1, 32, 32, 32).
    """

    mean: Tensor
    std: Tensor

    def __init__(self, config: ModelConfig, classes: Sequence[str]) -> None:
        backbone = create_backbone(config.backbone, len(classes), config.size)
        super().__init__(config, classes, backbone.size, f"backbone.{backbone.head}")
        self.register_buffer("mean", torch.tensor(backbone.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(backbone.std).view(-1, 1, 1))
        self.front = create_front(self.size, config) if config.kind == "images" else nn.Identity()
        self.backbone = backbone.network
        self.convert(config)

    def adapt_head(self, tensors: dict[str, Tensor], classes: Sequence[str]) -> dict[str, Tensor] | None:
        rows = {name: row for row, name in enumerate(classes)}
        if not all(name in rows for name in self.classes):
            return None
        return {key: tensor[[rows[name] for name in self.classes]] for key, tensor in tensors.items()}

    def interpolate(self, interpolation: Interpolation) -> Self:
        """Change how the resize front enlarges."""
        self._require_resize("another interpolation")
        self.config = self.config.model_copy(update={"interpolation": interpolation})
        self.front = Resize(self.size, interpolation)
        return self

    def super_resolve(self, upscalers: Mapping[int, nn.Module]) -> Self:
        """Put frozen networks before the resize front. Each enlarges RGB in [0, 1] by the scale that is its key."""
        self._require_resize("super-resolution")
        self.front = SuperResolution(upscalers, self.front, self.size, self.mean, self.std)
        self.config = self.config.model_copy(update={"front": "sr", "sr": tuple(self.front.upscalers)})
        return self

    def _require_resize(self, purpose: str) -> None:
        if not isinstance(self.front, Resize):
            raise ModelError(f"{purpose} is for image classifiers with the resize front, such as a backbone's name")

    def normalise(self, images: Tensor) -> Tensor:
        shape = self.input_shape(self.size)
        if images.ndim != 1 + len(shape) or images.shape[1] != shape[0] or not images.is_floating_point():
            raise ModelError(
                f"a model takes floats in [0, 1] of shape {'(B, 3, h, w)' if shape[0] == 3 else '(B, 1, d, h, w)'}, "
                f"not {images.dtype} of shape {tuple(images.shape)}"
            )
        if images.ndim == 4 and min(images.shape[2:]) >= self.size:
            images = reduce_to(images, self.size)  # as every front would next, after far more arithmetic
        return (images - self.mean) / self.std

    def compilable(self) -> list[tuple[nn.Module, str]]:
        # Apart, so that only the front is compiled again for each resolution.
        return [(self, "backbone_input"), (self.backbone, "forward")]

    def backbone_input(self, images: Tensor) -> Tensor:
        return channels_last(self.front(self.normalise(images)))

    def forward(self, images: Tensor | list[Tensor]) -> Tensor:
        if not isinstance(images, list):
            return self.backbone(self.backbone_input(images))
        # Only the front sees the sizes, so the backbone still gets one batch.
        enlarged = map_by_shape(lambda alike, _: self.backbone_input(alike), images)
        return self.backbone(channels_last(torch.stack(enlarged)))


def map_by_shape(function: Callable[[Tensor, list[int]], Tensor], images: list[Tensor]) -> list[Tensor]:
    """`function` gets the images of each shape as a batch, with their places in the list."""
    places: dict[torch.Size, list[int]] = defaultdict(list)
    for place, image in enumerate(images):
        places[image.shape].append(place)
    done: dict[int, Tensor] = {}
    for own in places.values():
        done |= zip(own, function(torch.stack([images[place] for place in own]), own), strict=True)
    return [done[place] for place in range(len(images))]


def channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last if x.ndim == 4 else torch.channels_last_3d)
