"""From a configuration to a model of the right class."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pacfno.config import Kind, ModelConfig
from pacfno.detector import Detector
from pacfno.model import Classifier, Model
from pacfno.super_resolution import stored_upscalers

MODELS: dict[Kind, type[Classifier | Detector]] = {"images": Classifier, "voxels": Classifier, "boxes": Detector}


def create_model(config: ModelConfig, classes: Sequence[str], tensors: Mapping[str, Tensor] = {}) -> Model:
    """A model with random weights. Only the sr front needs `tensors`, since its networks are recognised by theirs."""
    model = MODELS[config.kind](config, classes)
    return model.super_resolve(stored_upscalers(tensors)) if config.sr and isinstance(model, Classifier) else model


def weight_shapes(config: ModelConfig, classes: Sequence[str]) -> dict[str, torch.Size]:
    """The shapes in a model's `state_dict`, apart from an sr front's, found without allocating them."""
    with torch.random.fork_rng(devices=[]):
        try:
            with torch.device("meta"):
                model = MODELS[config.kind](config, classes)
        except RuntimeError:  # some architectures, such as torchvision's RegNet, compute their widths with tensors
            with _MetaWeights():
                model = MODELS[config.kind](config, classes)
    return {key: tensor.shape for key, tensor in model.state_dict().items()}


class _MetaWeights(TorchFunctionMode):
    """Puts on the meta device only what is made as layers make their weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        placement = {"device": "meta"} if func in (torch.empty, torch.zeros) else {}
        return func(*args, **(kwargs or {}) | placement)
