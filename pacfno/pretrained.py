"""Starting a model from trained weights: published ones, a weights file or an earlier run.

Fetching and applying are apart, so that one process can fetch for a whole cluster or sweep.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from timm.models import load_state_dict
from torch import Tensor, nn

from pacfno import saving, super_resolution
from pacfno.backbones import create_backbone, imagenet_synsets, published_preprocessing
from pacfno.config import ModelConfig
from pacfno.creation import create_model
from pacfno.errors import ModelError
from pacfno.model import Classifier, Model

AS_PUBLISHED = {"wavelet": None, "mode": "low"}


@dataclass(frozen=True)
class Weights:
    """Tensors under a model's keys, and the configuration that they were trained in."""

    tensors: dict[str, Tensor]
    classes: tuple[str, ...] | None  # the head's rows, where they are known
    config: ModelConfig
    upscalers: dict[str, Tensor] = field(default_factory=dict)  # for a new sr front

    def with_upscalers(self, upscalers: Mapping[int, nn.Module]) -> "Weights":
        tensors = nn.ModuleDict({f"x{scale}": network for scale, network in upscalers.items()})
        return Weights(self.tensors, self.classes, self.config, tensors.state_dict(prefix=super_resolution.KEYS))


class Start(NamedTuple):
    model: Model
    new_head: bool  # it did not come with the backbone's weights, or is a detector's, so it has a rate of its own
    stale_statistics: bool  # the weights were trained with other downsampling


def fetch_weights(config: ModelConfig) -> Weights | None:
    """The weights that `config.pretrained` names."""
    if config.pretrained is False:
        return None
    size = config.backbone_size
    head = create_backbone(config.backbone, size=size).head  # refuses an unknown name before any download
    if config.pretrained is True:
        tensors = _published(config.backbone, size)
    else:
        file = saving.model_file(config.pretrained)
        if stored := saving.read(file):
            return Weights(stored.tensors, stored.classes, stored.config)
        tensors = _from_file(file)
    synsets = imagenet_synsets(len(tensors.get(f"{head}.weight", ())))
    bare = ModelConfig(backbone=config.backbone, size=size, front="resize")
    return Weights({f"backbone.{key}": tensor for key, tensor in tensors.items()}, synsets, bare)


def start_model(config: ModelConfig, classes: Sequence[str], weights: Weights | None) -> Start:
    """A model for `classes`. The head keeps its trained rows if it has one for every class."""
    if weights is None:
        return Start(create_model(config, classes), new_head=False, stale_statistics=False)
    # Concatenation widens layers, so weights of the usual widths have to be in place before it.
    widens = config.mode == "concat" != weights.config.mode
    model = create_model(config.model_copy(update=AS_PUBLISHED) if widens else config, classes, weights.upscalers)
    own, head = model.state_dict(), _trained_head(model, weights)
    given = {key: tensor for key, tensor in own.items() if key.endswith("num_batches_tracked")} | weights.tensors
    given |= head or {key: own[key] for key in _under(own, model.head)}
    wanted = [*_under(own, "backbone"), *_under(own, model.head)]
    mismatched = [key for key in wanted if key not in given or given[key].shape != own[key].shape]
    mismatched += [key for key in _under(given, "backbone") if key not in own and not model.omits(key)]
    if mismatched:
        raise ModelError(
            f"the weights in {config.pretrained} do not fit {config.backbone} at {model.size} px "
            f"({mismatched[0]} differs); set model.backbone, model.size and model.mode to theirs"
        )
    # An earlier run's front comes along if it has the same shape. Any other starts as Resize.
    if model.trains_front and _shapes(given, "front") == _shapes(own, "front"):
        wanted += _under(own, "front")
    model.load_state_dict({key: given[key] for key in wanted}, strict=False)
    if widens:
        model.convert(config)
    new_head = head is None or not model.head.startswith("backbone.")
    return Start(model, new_head, stale_statistics=weights.config.down_sampling != config.down_sampling)


def original_model(weights: Weights) -> Classifier:
    """The classifier that `weights` were trained as, with its own head, in eval mode."""
    model = create_model(weights.config, weights.classes or (), weights.tensors)
    model.load_state_dict(weights.tensors, strict=False)
    assert isinstance(model, Classifier)
    return model.eval()


def resize_baseline(backbone: str) -> Classifier:
    """A published backbone behind bicubic enlargement, with its published preprocessing, in eval mode."""
    weights = fetch_weights(ModelConfig(backbone=backbone, front="resize"))
    if weights is None or weights.classes is None:
        raise ModelError(f"{backbone} has no ImageNet head; train it on your classes first")
    model = original_model(weights)
    model.preprocessing = published_preprocessing(backbone)
    return model


def _trained_head(model: Model, weights: Weights) -> dict[str, Tensor] | None:
    if weights.config.detector != model.config.detector:
        return None
    tensors = {key: weights.tensors[key] for key in _under(weights.tensors, model.head)}
    return model.adapt_head(tensors, weights.classes or ())


def _published(backbone: str, size: int | None) -> dict[str, Tensor]:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its retries would bury the one-line error
    try:
        return create_backbone(backbone, size=size, pretrained=True).network.state_dict()
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"cannot fetch the published weights of {backbone} ({str(error).splitlines()[0]}); "
            "check the network, or set model.pretrained to a weights file or to false"
        ) from error


def _from_file(file: Path) -> dict[str, Tensor]:
    logging.getLogger("timm").setLevel(logging.CRITICAL)
    try:
        return {key: torch.as_tensor(value) for key, value in load_state_dict(str(file), weights_only=True).items()}
    except Exception as error:  # each format fails in its own way
        raise ModelError(f"{file} is not a weights file; give a state_dict as .safetensors or .pth") from error


def _under(tensors: dict[str, Tensor], module: str) -> list[str]:
    return [key for key in tensors if key.startswith(f"{module}.")]


def _shapes(tensors: dict[str, Tensor], module: str) -> dict[str, torch.Size]:
    return {key: tensors[key].shape for key in _under(tensors, module)}
