"""Backbones by name: timm's, torchvision's, ours for voxels, and users' own."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import timm
import torchvision
from timm.data import DEFAULT_CROP_PCT, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, ImageNetInfo, infer_imagenet_subset
from torch import nn

from pacfno import voxel_networks
from pacfno.errors import ModelError, suggestion
from pacfno.parts import build_module, import_part, is_part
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
    elif is_part(name):
        create = _from_user
    return create(name, classes, size, pretrained)


def is_published(name: str) -> bool:
    """Whether timm or torchvision has a network of this name."""
    if name.startswith(TORCHVISION):
        return name.removeprefix(TORCHVISION) in torchvision.models.list_models(torchvision.models)
    try:
        return timm.is_model(name) and timm.get_pretrained_cfg(name) is not None
    except RuntimeError:  # a known architecture with an unknown tag
        return False


def published_preprocessing(name: str) -> Preprocessing:
    """The crop and the interpolation with which a backbone's weights were evaluated."""
    if not name.startswith(TORCHVISION):
        return timm_preprocessing(vars(timm.get_pretrained_cfg(name)))
    preset = next(iter(torchvision.models.get_model_weights(name.removeprefix(TORCHVISION)))).transforms()
    # A hair less, so that the division gives the published side again and is not rounded down to one below.
    fraction = preset.crop_size[0] / preset.resize_size[0] - 1e-9
    return timm_preprocessing({"crop_pct": fraction, "interpolation": preset.interpolation.value})


def timm_preprocessing(published: Mapping[str, Any]) -> Preprocessing:
    """From a `pretrained_cfg`."""
    return Preprocessing(
        crop_fraction=min(published.get("crop_pct") or DEFAULT_CROP_PCT, 1),
        interpolation="bilinear" if published.get("interpolation") == "bilinear" else "bicubic",
        small="enlarge",
        squash=published.get("crop_mode") == "squash",
    )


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
    published = timm.get_pretrained_cfg(name) if is_published(name) else None
    if published is None:
        known = timm.list_pretrained() + timm.list_models() + list(voxel_networks.NETWORKS)
        raise ModelError(
            f"unknown backbone {name!r}{suggestion(name, known)}; use a timm name, torchvision/NAME or module:function"
        )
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
    return Backbone(network, size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, _last_layer(name, network))


def _from_user(name: str, classes: int | None, size: int | None, pretrained: bool) -> Backbone:
    """`factory(num_classes=)`, as in timm and torchvision. A `pretrained_cfg` on the network is read as timm's is."""
    options = {"num_classes": classes or 1000}
    if "pretrained" in inspect.signature(import_part(name)).parameters:
        options["pretrained"] = pretrained
    elif pretrained:
        raise ModelError(f"{name} has no argument `pretrained`; set model.pretrained to a weights file, or to false")
    network = build_module(name, **options)
    published = getattr(network, "pretrained_cfg", {})
    return Backbone(
        network,
        size or published.get("input_size", [224])[-1],
        tuple(published.get("mean", IMAGENET_DEFAULT_MEAN)),
        tuple(published.get("std", IMAGENET_DEFAULT_STD)),
        _last_layer(name, network, options["num_classes"]),
    )


def _last_layer(name: str, network: nn.Module, outputs: int | None = None) -> str:
    layers = [(key, layer) for key, layer in network.named_modules() if isinstance(layer, (nn.Linear, nn.Conv2d))]
    fitting = [key for key, layer in layers if outputs in (None, len(layer.weight))]
    if not fitting:
        raise ModelError(f"{name} has no linear layer with num_classes outputs; end it with one")
    return fitting[-1]
