"""Backbones by name, from timm and torchvision, and our own for voxels."""

from typing import Any, NamedTuple

import timm
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, ImageNetInfo, infer_imagenet_subset
from torch import nn

from pacfno import voxel_networks
from pacfno.errors import ModelError, suggestion
from pacfno.preprocessing import Preprocessing

TORCHVISION = "torchvision/"


class Backbone(NamedTuple):
    network: nn.Module
    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    head: str  # the name of the layer that gives the logits


def create_backbone(
    name: str, classes: int | None = None, size: int | None = None, pretrained: bool = False
) -> Backbone:
    """The network called `name`. Without `classes` and `size`, it has those that it was published with."""
    create = _from_torchvision if name.startswith(TORCHVISION) else _from_timm
    if name in voxel_networks.NETWORKS:
        create = _for_voxels
    return create(name, classes, size, pretrained)


def published_preprocessing(name: str) -> Preprocessing:
    """The crop and the interpolation with which a backbone's weights were evaluated."""
    if name.startswith(TORCHVISION):
        preset = next(iter(torchvision.models.get_model_weights(name.removeprefix(TORCHVISION)))).transforms()
        # A hair less, so that the division gives the published side again and is not rounded down to one below.
        fraction, mode, squash = preset.crop_size[0] / preset.resize_size[0] - 1e-9, preset.interpolation.value, False
    else:
        published = timm.get_pretrained_cfg(name)
        assert published is not None
        fraction, mode, squash = min(published.crop_pct, 1), published.interpolation, published.crop_mode == "squash"
    interpolation: Any = "bilinear" if mode == "bilinear" else "bicubic"
    return Preprocessing(crop_fraction=fraction, interpolation=interpolation, small="enlarge", squash=squash)


def imagenet_synsets(outputs: int) -> tuple[str, ...] | None:
    """The synsets of a published head, in its order, where its size is that of an ImageNet."""
    subset = infer_imagenet_subset({"num_classes": outputs})
    return tuple(ImageNetInfo(subset).label_names()) if subset else None


def _for_voxels(name: str, classes: int | None, size: int | None, pretrained: bool) -> Backbone:
    if pretrained:
        raise ModelError(f"{name} has no published weights; set model.pretrained to false, or to an earlier run")
    if size not in (None, voxel_networks.SIDE):
        raise ModelError(f"{name} takes grids of side {voxel_networks.SIDE}, not {size}; set model.size to null")
    return Backbone(voxel_networks.NETWORKS[name](classes or 1), voxel_networks.SIDE, (0.0,), (1.0,), "fc")


def _from_timm(name: str, classes: int | None, size: int | None, pretrained: bool) -> Backbone:
    try:
        published = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # a known architecture with an unknown tag
        published = None
    if published is None:
        known = timm.list_pretrained() + timm.list_models() + list(voxel_networks.NETWORKS)
        raise ModelError(f"unknown backbone {name!r}{suggestion(name, known)}; use a timm name or torchvision/NAME")
    options: dict[str, Any] = {"img_size": size} if size and published.fixed_input_size else {}
    network = timm.create_model(name, pretrained=pretrained, num_classes=classes, **options)
    if not isinstance(published.classifier, str):
        raise ModelError(f"{name} has more than one classifier; choose a backbone with one")
    size = size or published.input_size[-1]
    return Backbone(network, size, tuple(published.mean), tuple(published.std), published.classifier)


def _from_torchvision(name: str, classes: int | None, size: int | None, pretrained: bool) -> Backbone:
    short, known = name.removeprefix(TORCHVISION), torchvision.models.list_models(torchvision.models)
    if short not in known:
        raise ModelError(f"unknown backbone {name!r}{suggestion(name, [TORCHVISION + k for k in known])}")
    # The first weights are the ones that both papers used.
    weights = next(iter(torchvision.models.get_model_weights(short)))
    size = size or weights.transforms().crop_size[0]
    options: dict[str, Any] = {"num_classes": classes} if classes else {}
    if short in ("inception_v3", "googlenet"):
        options |= {"aux_logits": False, "init_weights": False, "transform_input": True}
    if short.startswith("vit_"):
        options["image_size"] = size
    if pretrained:
        network = torchvision.models.get_model(short, weights=weights)
    else:
        network = torchvision.models.get_model(short, **options)
    layers = [(key, layer) for key, layer in network.named_modules() if isinstance(layer, (nn.Linear, nn.Conv2d))]
    return Backbone(network, size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, layers[-1][0])
