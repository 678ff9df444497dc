"""Finds a backbone's weights among a file's tensors, and says why where they do not fit."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from pacfno.backbones import create_backbone
from pacfno.errors import ModelError

Shapes = Mapping[str, torch.Size]

# Tried where a file does not name its network. Those that share their shapes are both here, so neither is assumed.
COMMON_BACKBONES = (
    "resnet18.tv_in1k", "resnet34.tv_in1k", "resnet50.tv_in1k", "resnet101.tv_in1k", "resnet152.tv_in1k",
    "resnext50_32x4d.tv_in1k", "wide_resnet50_2.tv_in1k", "densenet121.tv_in1k", "efficientnet_b0",
    "tf_efficientnet_b0", "mobilenetv3_large_100", "tf_mobilenetv3_large_100", "convnext_tiny.fb_in1k",
    "torchvision/efficientnet_b0", "torchvision/mobilenet_v2", "torchvision/mobilenet_v3_large",
    "torchvision/convnext_tiny", "torchvision/vgg16", "torchvision/vgg16_bn",
)  # fmt: skip
# Of several copies of a network in one file, the one whose prefix has the earliest of these is taken.
PREFERRED = (r"(?<![a-z])ema(?![a-z])", "student", r"^(?!.*teacher)", r"^state_dict\.", r"^model\.")
HEADS = "(fc|head|classifier|linear)"
BYSTANDERS = rf"\w*(loss|criterion|metric|acc)\w*\.|{HEADS}\."  # beside a network that has no prefix of its own
COUNTER = "num_batches_tracked"


class Layout(NamedTuple):
    shapes: Shapes
    head: str
    normalisation: dict[str, tuple[float, ...]]

    def body(self, shapes: Shapes) -> Shapes:
        """Without the head, counters, and auxiliary heads that the backbone is built without."""
        kept = (key for key in shapes if key in self.shapes or "aux" not in key.lower())
        return {key: shapes[key] for key in kept if not key.startswith(f"{self.head}.") and COUNTER not in key}

    def misfit(self, tensors: Mapping[str, Tensor]) -> str | None:
        return misfit(self.body({key: tensor.shape for key, tensor in tensors.items()}), self.body(self.shapes))


def layout_of(backbone: str, size: int | None = None) -> Layout:
    with torch.random.fork_rng(devices=[]):
        built = create_backbone(backbone, size=size)
    shapes = {key: tensor.shape for key, tensor in built.network.state_dict().items()}
    return Layout(shapes, built.head, {"mean": built.mean, "std": built.std})


def is_authors_wavecnet(tensors: Mapping[str, Tensor]) -> bool:
    """Their ResNets have the low band as a layer, first in a Sequential with the convolution that follows it."""
    return any(re.search(r"layer2\.0\.conv[23]\.1\.weight$", key) for key in tensors)


def backbone_tensors(tensors: Mapping[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """Under the backbone's own keys. It has the head only if that is one linear layer. The rest may still misfit."""
    tensors = _from_authors(tensors) if is_authors_wavecnet(tensors) else tensors
    prefix = _prefix(tensors, layout.body(layout.shapes))
    own = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
    modules = {key.partition(".")[0] for key in layout.shapes}
    body = {
        key: tensor
        for key, tensor in own.items()
        if not key.startswith(f"{layout.head}.")
        and (key.partition(".")[0] in modules or (tensor.ndim and not re.match(BYSTANDERS, key)))
    }
    head = {key: tensor for key, tensor in own.items() if key.startswith(f"{layout.head}.")}
    parent = re.sub(r"[^.]*\.$", "", prefix)
    beside = {key: tensor for key, tensor in tensors.items() if key.startswith(parent) and not key.startswith(prefix)}
    # A wrapper may have put an Identity in the head's place, and its own head beside the backbone.
    places = (head, _named_as_head(_without(own, body)), _named_as_head(beside))
    return body | _head(next(filter(None, places), {}), layout)


def misfit(given: Shapes, wanted: Shapes) -> str | None:
    """In what ways the keys differ, with the first few of each."""
    resized = [key for key in wanted if key in given and given[key] != wanted[key]]
    groups = {
        "missing": [key for key in wanted if key not in given and COUNTER not in key],
        "unexpected": [key for key in given if key not in wanted and COUNTER not in key],
        "of another shape": [f"{key} is {list(given[key])}, not {list(wanted[key])}" for key in resized],
    }
    listed = {kind: ", ".join(own[:2] + ["..."] * (len(own) > 2)) for kind, own in groups.items() if own}
    return ", ".join(f"{len(groups[kind])} {kind} ({keys})" for kind, keys in listed.items()) or None


def fitting_backbones(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    for name in COMMON_BACKBONES:
        layout = _common_layout(name)
        if not layout.misfit(backbone_tensors(tensors, layout)):
            yield name


@cache
def _common_layout(name: str) -> Layout:
    with torch.device("meta"):
        return layout_of(name)


def _from_authors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def renamed(key: str) -> str:
        shortcut = re.fullmatch(r"(.*\.downsample\.)([12])(\.\w+)", key)
        if shortcut and f"{shortcut[1]}2.weight" in tensors:  # a shortcut of stride 1 has no low band
            return f"{shortcut[1]}{int(shortcut[2]) - 1}{shortcut[3]}"
        return re.sub(r"(\.conv[23])\.1\.", r"\1.", key)

    return {renamed(key): tensor for key, tensor in tensors.items()}


def _prefix(tensors: Mapping[str, Tensor], body: Shapes) -> str:
    """The one under which most of the keys are found."""
    found: dict[str, list[str]] = defaultdict(list)
    for key in tensors:
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            if key[start:] in body:
                found[key[:start]].append(key[start:])

    def rank(prefix: str) -> tuple[int, ...]:
        fitting = Counter(tensors[prefix + key].shape == body[key] for key in found[prefix])
        return fitting[True], fitting[False], *(bool(re.search(word, prefix.lower())) for word in PREFERRED)

    best = max(found, key=rank, default="")
    if len(found[best]) == len(body):
        for other in (other for other in found if rank(other) == rank(best)):
            if not all(torch.equal(tensors[best + key], tensors[other + key]) for key in body):
                raise ModelError(f"it holds the network twice, as {best}* and as {other}*; save the one that you want")
    return best


def _head(tensors: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
    """A layer alone, or wrapped with others that have no weights, such as dropout."""
    named = {f"{layout.head}.{key.rpartition('.')[2]}": tensor for key, tensor in tensors.items()}
    wanted = {key: shape for key, shape in layout.shapes.items() if key.startswith(f"{layout.head}.")}
    weight, bias = f"{layout.head}.weight", f"{layout.head}.bias"
    if len(named) != len(tensors) or weight not in named.keys() & wanted.keys():
        return {}
    if bias in wanted:
        named.setdefault(bias, named[weight].new_zeros(len(named[weight])))
    fits = named.keys() == wanted.keys() and named[weight].shape[1:] == wanted[weight][1:]
    return named if fits else {}


def _named_as_head(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: own for key, own in tensors.items() if re.search(rf"(^|\.){HEADS}\.", key)}


def _without(tensors: dict[str, Tensor], others: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in tensors.items() if key not in others}
