"""The `sr` front: a frozen super-resolution network for each scale."""

import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from pacfno.errors import ModelError

KEYS = "front.upscalers."  # followed, for a spandrel network, by "x4.network." and its own key


class SuperResolution(nn.Module):
    """Enlarges a normalised image with the least of `upscalers` that reaches the backbone's size, or else the greatest.

    `upscalers` maps a scale to any module from RGB in [0, 1] to the same. `resize` makes up the difference.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, upscalers: Mapping[int, nn.Module], resize: nn.Module, size: int, mean: Tensor, std: Tensor
    ) -> None:
        super().__init__()
        if not upscalers or min(upscalers) < 2:
            raise ModelError("the sr front needs a network for each scale, of 2 or more; list their files in model.sr")
        self.size, self.scales, self.resize = size, sorted(upscalers), resize
        self.upscalers = nn.ModuleDict({f"x{scale}": upscalers[scale] for scale in self.scales})
        self.register_buffer("mean", mean.clone(), persistent=False)
        self.register_buffer("std", std.clone(), persistent=False)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, x: Tensor) -> Tensor:
        side = min(x.shape[-2:])
        if side < self.size:
            scale = next((scale for scale in self.scales if scale * side >= self.size), self.scales[-1])
            x = (self.upscalers[f"x{scale}"](x * self.std + self.mean).clamp(0, 1) - self.mean) / self.std
        return self.resize(x)


class Spandrel(nn.Module):
    """The network that spandrel recognises in a `state_dict`."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.descriptor = _loader().load_from_state_dict(tensors)
        self.network = self.descriptor.model

    def forward(self, images: Tensor) -> Tensor:
        # The descriptor pads as the network needs. Its own call would turn off the gradients that attacks use.
        return inspect.unwrap(type(self.descriptor).__call__)(self.descriptor, images)


def read_upscalers(files: Mapping[str, Path]) -> dict[int, nn.Module]:
    """Scale -> network, from checkpoints keyed by what the user calls them."""
    loader, upscalers = _loader(), dict[int, nn.Module]()
    for name, file in files.items():
        if not file.is_file():
            raise ModelError(f"there is no super-resolution checkpoint at {name}")
        try:
            upscaler = Spandrel(loader.load_state_dict_from_file(file))
        except Exception as error:  # each format fails in its own way
            raise ModelError(
                f"spandrel cannot load {name}; give a .pth or .safetensors of one of its models"
            ) from error
        found = upscaler.descriptor
        if found.scale < 2 or (found.input_channels, found.output_channels) != (3, 3):
            raise ModelError(f"{name} does not enlarge RGB images; give a super-resolution network")
        if found.scale in upscalers:
            raise ModelError(f"{name} is a second network of scale {found.scale}; give one for each scale")
        upscalers[found.scale] = upscaler
    return upscalers


def stored_upscalers(tensors: Mapping[str, Tensor]) -> dict[int, nn.Module]:
    """The networks among a model's tensors, so that its file needs no other."""
    by_scale: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if found := re.fullmatch(rf"{re.escape(KEYS)}x(\d{{1,3}})\.\w+\.(.+)", key):
            by_scale[int(found[1])][found[2]] = tensor
    _loader()  # a missing extra is no fault of the file's
    try:
        return {scale: Spandrel(own) for scale, own in by_scale.items()}
    except Exception as error:  # each architecture fails in its own way
        raise ModelError("spandrel cannot rebuild the model's super-resolution networks; upgrade spandrel") from error


def _loader() -> Any:
    if not find_spec("spandrel"):
        raise ModelError("super-resolution needs an extra; run `pip install 'pacfno[sr]'`")
    from spandrel import ModelLoader

    return ModelLoader()
