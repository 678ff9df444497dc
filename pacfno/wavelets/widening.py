"""Makes room, in the layers that follow, for all the bands that the concat mode passes on.

Each channel's bands lie together, the low one first. The new weights are 0, so the network starts as in the low mode.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.models.vgg import ConvMlp
from torch import Tensor, fx, nn

from pacfno.norms import BatchNorm
from pacfno.wavelets.tracing import CONVOLUTIONS, ConversionError, Edit, Trace, function_name

CHANNELWISE = (nn.Identity, nn.Dropout, nn.Flatten, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)
CHANNELWISE_FUNCTIONS = ("flatten", "adaptive_avg_pool2d")


class Split(NamedTuple):
    """Of `total` channels, the first `leading` each become `bands`. A DenseNet's later features follow them."""

    leading: int
    total: int
    bands: int


def widenings(trace: Trace, source: fx.Node, users: list[fx.Node], dims: int) -> Iterator[Edit]:
    """The edits that let `users` take the concatenated bands of `source`."""
    channels = _channels(trace, source)
    return _follow(trace, source, users, Split(channels, channels, 2**dims), dims)


def _follow(trace: Trace, source: fx.Node, users: list[fx.Node], split: Split, dims: int | None) -> Iterator[Edit]:
    """`dims` is given for as long as the bands are unchanged, and so may be a block's identity shortcut."""
    for user in users:
        module, function, onward = trace.module(user), function_name(user), list(user.users)
        layer = module.fc1 if isinstance(module, ConvMlp) else module
        alone, whole = trace.calls[user.target] == 1, split.leading == split.total
        if isinstance(module, CHANNELWISE) or function in CHANNELWISE_FUNCTIONS:
            yield from _follow(trace, user, onward, split, dims)
        elif isinstance(module, nn.ReLU) or function == "relu":
            yield from _follow(trace, user, onward, split, None)
        elif _joined(user)[:1] == [source] and source not in _joined(user)[1:]:
            yield from _follow(trace, user, onward, split._replace(total=_channels(trace, user)), None)
        elif isinstance(module, BatchNorm) and alone:
            yield partial(_widen_norm, module, split)
            yield from _follow(trace, user, onward, split, None)
        elif isinstance(layer, (*CONVOLUTIONS, nn.Linear)) and alone and (whole or getattr(layer, "groups", 1) == 1):
            yield partial(_widen, layer, split)
        elif dims and function in ("add", "iadd") and getattr(block := _owner(trace, user), "downsample", 0) is None:
            yield partial(_add_shortcut, block, split, dims)
        else:
            raise ConversionError(f"{user.target if module else user.name} cannot be widened for the concat mode")


def _joined(node: fx.Node) -> list[Any]:
    """What a node concatenates along the channels."""
    arguments: dict[str, Any] = dict(zip(("tensors", "dim"), node.args, strict=False)) | dict(node.kwargs)
    return list(arguments["tensors"]) if function_name(node) == "cat" and arguments.get("dim") == 1 else []


def _owner(trace: Trace, node: fx.Node) -> nn.Module:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return trace.model.get_submodule(paths[-1] if paths else "")


def _channels(trace: Trace, node: fx.Node) -> int:
    while type(trace.module(node)) not in CONVOLUTIONS:
        if parts := _joined(node):
            return sum(_channels(trace, part) for part in parts)
        if not node.all_input_nodes or "cat" in function_name(node):
            raise ConversionError(f"the concat mode cannot tell how many channels {node.name} has")
        node = node.all_input_nodes[0]
    return int(trace.module(node).out_channels)


def _spread(weight: Tensor, split: Split, fill: float = 0) -> Tensor:
    """(out, total × rest, ...) -> (out, (leading × bands + the other channels) × rest, ...)"""
    by_channel = weight.detach().reshape(len(weight), split.total, 1, -1)
    leading = F.pad(by_channel[:, : split.leading], (0, 0, 0, split.bands - 1), value=fill)
    joined = torch.cat([leading.flatten(1), by_channel[:, split.leading :].flatten(1)], dim=1)
    return joined.reshape(len(weight), -1, *weight.shape[2:])


def _widen(layer: Any, split: Split) -> None:
    groups = getattr(layer, "groups", 1)
    layer.weight = nn.Parameter(
        _spread(layer.weight, Split(split.leading // groups, split.total // groups, split.bands))
    )
    setattr(layer, "in_features" if isinstance(layer, nn.Linear) else "in_channels", layer.weight.shape[1] * groups)


def _widen_norm(norm: Any, split: Split) -> None:
    """The new channels start as in a new norm."""
    for name, fill in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
        if (old := getattr(norm, name)) is not None:
            new = _spread(old[None], split, fill)[0]
            setattr(norm, name, nn.Parameter(new) if isinstance(old, nn.Parameter) else new)
    norm.num_features += split.leading * (split.bands - 1)


def _add_shortcut(block: nn.Module, split: Split, dims: int) -> None:
    like = next(block.parameters())
    shortcut = list(CONVOLUTIONS)[dims - 1](split.total, split.total, 1, bias=False)
    shortcut.weight = nn.Parameter(torch.eye(split.total).to(like).view_as(shortcut.weight))
    _widen(shortcut, split)
    block.downsample = shortcut
