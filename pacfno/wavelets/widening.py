"""Makes room, in the layers that follow, for all the bands that the concat mode passes on.

Each channel's bands lie together, the low one first. The new weights are 0, so the network starts as in the low mode.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from pacfno.wavelets.tracing import CONVOLUTIONS, ConversionError, Edit, Trace, function_name

CHANNELWISE = (nn.Identity, nn.Dropout, nn.Flatten, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d, nn.AdaptiveAvgPool3d)


def widenings(trace: Trace, source: fx.Node, users: list[fx.Node], dims: int) -> Iterator[Edit]:
    """The edits that let `users` take the concatenated bands of `source`."""
    for user in users:
        module = trace.module(user)
        if isinstance(module, CHANNELWISE) or function_name(user) == "flatten":
            yield from widenings(trace, source, list(user.users), dims)
        elif isinstance(module, (*CONVOLUTIONS, nn.Linear)) and trace.calls[user.target] == 1:
            yield partial(_widen, module, _channels(trace, source), 2**dims)
        elif function_name(user) in ("add", "iadd") and getattr(block := _owner(trace, user), "downsample", 0) is None:
            yield partial(_add_shortcut, block, _channels(trace, source), dims)
        else:
            raise ConversionError(f"{user.target if module else user.name} cannot be widened for the concat mode")


def _owner(trace: Trace, node: fx.Node) -> nn.Module:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return trace.model.get_submodule(paths[-1] if paths else "")


def _channels(trace: Trace, node: fx.Node) -> int:
    while type(trace.module(node)) not in CONVOLUTIONS:
        if not node.all_input_nodes or "cat" in function_name(node):
            raise ConversionError(f"the concat mode cannot tell how many channels {node.name} has")
        node = node.all_input_nodes[0]
    return int(trace.module(node).out_channels)


def _spread(weight: Tensor, channels: int, bands: int) -> Tensor:
    """(out, channels × rest, ...) -> (out, channels × bands × rest, ...)"""
    by_channel = weight.detach().reshape(len(weight), channels, 1, -1)
    return F.pad(by_channel, (0, 0, 0, bands - 1)).reshape(len(weight), -1, *weight.shape[2:])


def _widen(layer: Any, channels: int, bands: int) -> None:
    layer.weight = nn.Parameter(_spread(layer.weight, channels // getattr(layer, "groups", 1), bands))
    inputs = "in_features" if isinstance(layer, nn.Linear) else "in_channels"
    setattr(layer, inputs, getattr(layer, inputs) * bands)


def _add_shortcut(block: nn.Module, channels: int, dims: int) -> None:
    like = next(block.parameters())
    shortcut = list(CONVOLUTIONS)[dims - 1](channels, channels, 1, bias=False)
    shortcut.weight = nn.Parameter(torch.eye(channels).to(like).view_as(shortcut.weight))
    _widen(shortcut, channels, 2**dims)
    block.downsample = shortcut
