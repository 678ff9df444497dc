"""Starting a model from trained weights: published ones, a weights file or an earlier run.

Fetching and applying are apart, so that one process can fetch for a whole cluster or sweep.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from timm.models import load_state_dict
from torch import Tensor

from pacfno import saving
from pacfno.backbones import create_backbone, imagenet_synsets
from pacfno.config import ModelConfig
from pacfno.errors import ModelError
from pacfno.model import Classifier


@dataclass(frozen=True)
class Weights:
    """Tensors under a `Classifier`'s keys. `classes` names the head's rows, where they are known."""

    tensors: dict[str, Tensor]
    classes: tuple[str, ...] | None
    wavelet: str | None = None


class Start(NamedTuple):
    model: Classifier
    new_head: bool  # the head did not come with the backbone's weights, so it has more to learn
    stale_statistics: bool  # the weights were trained with other down-sampling


def fetch_weights(config: ModelConfig) -> Weights | None:
    """The weights that `config.pretrained` names."""
    if config.pretrained is False:
        return None
    head = create_backbone(config.backbone, size=config.size).head  # refuses an unknown name before any download
    if config.pretrained is True:
        tensors = _published(config)
    else:
        file = saving.model_file(config.pretrained)
        if stored := saving.read(file):
            return Weights(stored.tensors, stored.classes, stored.config.wavelet)
        tensors = _from_file(file)
    synsets = imagenet_synsets(len(tensors.get(f"{head}.weight", ())))
    return Weights({f"backbone.{key}": tensor for key, tensor in tensors.items()}, synsets)


def start_model(config: ModelConfig, classes: Sequence[str], weights: Weights | None) -> Start:
    """A model for `classes`. The head keeps its trained rows if it has one for every class."""
    model = Classifier(config, classes)
    if weights is None:
        return Start(model, new_head=False, stale_statistics=False)
    own, given = model.state_dict(), dict(weights.tensors)
    rows = {name: row for row, name in enumerate(weights.classes or ())}
    new_head = not all(name in rows for name in classes)
    for key in _under(own, model.head):
        given[key] = own[key] if new_head else given[key][[rows[name] for name in classes]]
    wanted = _under(own, "backbone")
    given = {key: tensor for key, tensor in own.items() if key.endswith("num_batches_tracked")} | given
    misfits = [key for key in wanted if key not in given or given[key].shape != own[key].shape]
    misfits += [key for key in _under(given, "backbone") if key not in own and "aux" not in key.lower()]
    if misfits:
        raise ModelError(
            f"the weights in {config.pretrained} do not fit {config.backbone} at {model.size} px "
            f"({misfits[0]} differs); set model.backbone and model.size to theirs"
        )
    # An earlier run's front comes along if it has the same shape. Any other starts as Resize.
    if _shapes(given, "front") == _shapes(own, "front"):
        wanted += _under(own, "front")
    model.load_state_dict({key: given[key] for key in wanted}, strict=False)
    return Start(model, new_head, stale_statistics=weights.wavelet != config.wavelet)


def resize_baseline(backbone: str) -> Classifier:
    """A published backbone behind bicubic enlargement, in eval mode."""
    config = ModelConfig(backbone=backbone, front="resize")
    weights = fetch_weights(config)
    if weights is None or weights.classes is None:
        raise ModelError(f"{backbone} has no ImageNet head; train it on your classes first")
    return start_model(config, weights.classes, weights).model.eval()


def _published(config: ModelConfig) -> dict[str, Tensor]:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its retries would bury the one-line error
    try:
        return create_backbone(config.backbone, size=config.size, pretrained=True).network.state_dict()
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"cannot fetch the published weights of {config.backbone} ({str(error).splitlines()[0]}); "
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
