"""Starting a model from trained weights: published ones, a weights file or an earlier run.

Fetching and applying are apart, so that one process can fetch for a whole cluster or sweep.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pacfno import hub, saving, super_resolution
from pacfno.backbones import (
    create_backbone,
    imagenet_synsets,
    is_published,
    published_preprocessing,
    timm_preprocessing,
)
from pacfno.config import ModelConfig
from pacfno.creation import create_model
from pacfno.errors import ModelError
from pacfno.model import Classifier, Model
from pacfno.parts import import_part, is_part
from pacfno.weight_files import WeightsFile, read_weights
from pacfno.weight_keys import Layout, backbone_tensors, fitting_backbones, is_authors_wavecnet, layout_of, misfit

AS_PUBLISHED = {"wavelet": None, "mode": "low"}


@dataclass(frozen=True)
class Weights:
    """Tensors under a model's keys, and the configuration that they were trained in."""

    tensors: dict[str, Tensor]
    classes: tuple[str, ...] | None  # the head's rows, where they are known
    config: ModelConfig
    upscalers: dict[str, Tensor] = field(default_factory=dict)  # for a new sr front
    seen_corruptions: tuple[str, ...] = ()

    def with_upscalers(self, upscalers: Mapping[int, nn.Module]) -> "Weights":
        tensors = nn.ModuleDict({f"x{scale}": network for scale, network in upscalers.items()})
        return replace(self, upscalers=tensors.state_dict(prefix=super_resolution.KEYS))


class Start(NamedTuple):
    model: Model
    new_head: bool  # it did not come with the backbone's weights, or is a detector's, so it has a rate of its own
    stale_statistics: bool  # the weights were trained with other downsampling


def fetch_weights(config: ModelConfig, trust_code: bool = False) -> Weights | None:
    """The weights that `config.pretrained` names."""
    for name in config.parts:  # the caller named these, so an earlier run may too
        import_part(name)
    if config.pretrained is False:
        return None
    layout = layout_of(config.backbone, config.backbone_size)  # refuses an unknown name before any download
    if config.pretrained is True:
        tensors = _published(config.backbone, config.backbone_size)
        rows = 0 if is_part(config.backbone) else len(tensors.get(f"{layout.head}.weight", ()))
        return Weights(_as_backbone(tensors), imagenet_synsets(rows), _bare(config))
    file = saving.model_file(config.pretrained)
    if stored := saving.read(file, trust_code):
        return Weights(stored.tensors, stored.classes, stored.config, seen_corruptions=stored.seen_corruptions)
    return _fitted(read_weights(file), config, layout)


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
    shapes = {key: shape for key, shape in _shapes(given, "backbone").items() if key in own or not model.omits(key)}
    if differences := misfit(shapes | _shapes(given, model.head), {key: own[key].shape for key in wanted}):
        theirs = {key: getattr(weights.config, key) for key in ("backbone", "size", "mode")}
        changed = [f"model.{key} to {value}" for key, value in theirs.items() if value != getattr(model.config, key)]
        raise ModelError(
            f"the weights in {config.pretrained} do not fit {config.backbone} at {model.size} px: {differences}; "
            f"set {' and '.join(changed) or 'model.backbone to theirs'}"
        )
    wanted += [key for key in ("mean", "std") if key in own and key in given]  # as the weights were trained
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


def from_weights(
    path: str | PathLike[str],
    backbone: str | None = None,
    classes: Sequence[str] | None = None,
    size: int | None = None,
    wavelet: str | None = None,
) -> Classifier:
    """A classifier that was trained elsewhere, behind bicubic enlargement, in eval mode.

    `path` is a weights file, or an `hf-hub:` name. The other arguments say what it does not.
    Classes that nothing names are numbered from 0.
    """
    file = read_weights(hub.download(str(path)) if hub.is_hub(str(path)) else saving.model_file(path))
    backbone = backbone or backbone_of(file)
    size = size or file.size
    config = ModelConfig(backbone=backbone, size=size, wavelet=wavelet, front="resize")
    layout = layout_of(backbone, size)
    weights = _fitted(file, config, layout)
    rows = len(weights.tensors.get(f"backbone.{layout.head}.weight", ()))
    if not rows:
        raise ModelError(f"{file.path} has no head of one linear layer; train one, with the file as model.pretrained")
    if classes is not None and len(classes) != rows:
        raise ModelError(f"{file.path} has {rows} outputs, and {len(classes)} classes are named; name one for each")
    named = classes or weights.classes
    model = original_model(Weights(weights.tensors, tuple(named or map(str, range(rows))), config))
    model.has_class_names = bool(named)
    if file.published:
        model.preprocessing = timm_preprocessing(file.published)
    elif not is_part(backbone):
        model.preprocessing = published_preprocessing(backbone)
    return model


def backbone_of(file: WeightsFile) -> str:
    """The published network that the file names, or else the one common network that has its keys and shapes."""
    found = _candidates(file)
    if len(found) != 1:
        known = f"fits {' and '.join(found)} alike" if found else "does not name its network"
        raise ModelError(f"{file.path} {known}; say which, as in {file.path},backbone={[*found, 'NAME'][0]}")
    return found[0]


def _candidates(file: WeightsFile) -> list[str]:
    named = [name for name in file.backbones if is_published(name)][:1]
    return named or list(fitting_backbones(file.tensors))


def _fitted(file: WeightsFile, config: ModelConfig, layout: Layout) -> Weights:
    try:
        tensors = backbone_tensors(file.tensors, layout)
    except ModelError as error:
        raise ModelError(f"cannot choose the weights in {file.path}: {error}") from None
    if differences := layout.misfit(tensors):
        raise ModelError(
            f"the weights in {file.path} do not fit {config.backbone}: {differences}; {_cure(file, tensors, layout)}"
        )
    trained_as = _bare(config)
    if is_authors_wavecnet(file.tensors):
        if not config.wavelet:
            raise ModelError(
                f"{file.path} is a WaveCNet; name its wavelet, in model.wavelet or as {file.path},wavelet=NAME"
            )
        trained_as = trained_as.model_copy(update={"wavelet": config.wavelet})
    rows = len(tensors.get(f"{layout.head}.weight", ()))
    classes = file.classes if file.classes and len(file.classes) == rows else imagenet_synsets(rows)
    normalisation = {
        key: torch.tensor(file.published[key]).view(-1, 1, 1)
        for key, usual in layout.normalisation.items()
        if tuple(file.published.get(key, usual)) != usual
    }
    return Weights(_as_backbone(tensors) | normalisation, classes, trained_as)


def _cure(file: WeightsFile, given: Mapping[str, Tensor], layout: Layout) -> str:
    resized = [key for key, shape in layout.body(layout.shapes).items() if key in given and given[key].shape != shape]
    if (
        len(resized) == 1
        and len(shape := given[resized[0]].shape) == 4
        and layout.shapes[resized[0]][1] == 3 != shape[1]
    ):
        return f"they are for images of {shape[1]} channels, and models here take RGB"
    if resized and all(re.search("pos_emb|relative_pos", key) for key in resized):
        return "they are for another input size, so set model.size to that"
    fitting = list(fitting_backbones(file.tensors)) or _candidates(file)
    return f"set model.backbone to {' or '.join(fitting) or 'the network that they were trained in'}"


def _bare(config: ModelConfig) -> ModelConfig:
    return ModelConfig(backbone=config.backbone, size=config.backbone_size, front="resize")


def _as_backbone(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"backbone.{key}": tensor for key, tensor in tensors.items()}


def _trained_head(model: Model, weights: Weights) -> dict[str, Tensor] | None:
    if weights.config.detector != model.config.detector:
        return None
    tensors = {key: weights.tensors[key] for key in _under(weights.tensors, model.head)}
    return model.adapt_head(tensors, weights.classes or ())


def _published(backbone: str, size: int | None) -> dict[str, Tensor]:
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its retries would bury the one-line error
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # a user's network may have new layers, and these name the run
            return create_backbone(backbone, size=size, pretrained=True).network.state_dict()
    except (OSError, RuntimeError) as error:
        raise ModelError(
            f"cannot fetch the published weights of {backbone} ({str(error).splitlines()[0]}); "
            "check the network, or set model.pretrained to a weights file or to false"
        ) from error


def _under(tensors: dict[str, Tensor], module: str) -> list[str]:
    return [key for key in tensors if key.startswith(f"{module}.")]


def _shapes(tensors: dict[str, Tensor], module: str) -> dict[str, torch.Size]:
    return {key: tensors[key].shape for key in _under(tensors, module)}
