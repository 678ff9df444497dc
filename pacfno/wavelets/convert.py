"""Turns a CNN into a WaveCNet (Li et al., CVPR 2020) by editing it.

The network is traced only to learn what follows what. The edits keep its classes and its `state_dict`
keys: a pool is swapped, and elsewhere the low band is hooked before or after a layer that is already there.
"""

from functools import partial
from typing import Any, get_args

from timm.layers import BlurPool2d, Conv2dSame
from torch import Tensor, fx, nn

from pacfno.config import Mode
from pacfno.errors import ModelError
from pacfno.wavelets.alignment import SameAligned
from pacfno.wavelets.layers import WaveletDownsample
from pacfno.wavelets.tracing import CONVOLUTIONS, NORMS, ConversionError, Edit, Trace, each, function_name
from pacfno.wavelets.transform import crop
from pacfno.wavelets.widening import widenings

POOLS = {nn.MaxPool1d: 1, nn.MaxPool2d: 2, nn.MaxPool3d: 3, nn.AvgPool1d: 1, nn.AvgPool2d: 2, nn.AvgPool3d: 3}
ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish)
ACTIVATION_FUNCTIONS = {"relu", "relu_", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish"}


class CroppedPool(nn.Module):
    """Halves with `layer`, and crops to the size that the pool which it replaces would give."""

    def __init__(self, layer: nn.Module, size_offsets: list[int]) -> None:
        super().__init__()
        self.layer, self.size_offsets = layer, size_offsets

    def forward(self, x: Tensor) -> Tensor:
        sides = zip(x.shape[2:], self.size_offsets, strict=True)
        return crop(self.layer(x), [(length - offset + 1) // 2 for length, offset in sides])


def to_wavecnet[Network: nn.Module](model: Network, wavelet: str | None = "haar", mode: Mode = "low") -> Network:
    """Replace the stride-2 steps of a torchvision or timm CNN by a wavelet's low band, in place.

    | Original                                      | Becomes                                   |
    | Max or average pool                           | The low band                              |
    | Convolution, its norm, its activation         | The same with stride 1, then the low band |
    | 1×1 convolution on a shortcut                 | The low band, then the same with stride 1 |
    | The stem's convolution                        | Unchanged                                 |

    The other modes put the mean of all bands ("average") or their concatenation ("concat") in the low band's
    place. "blur" puts BlurPool there, after a max pool of stride 1 where there was one, and uses no wavelet.

    A network that cannot be converted correctly raises `ModelError` and is left as it was.
    """
    if mode not in get_args(Mode):
        raise ModelError(f"unknown mode {mode!r}; use {', '.join(get_args(Mode))}")
    try:
        edits = _Planner(model, wavelet, mode).plan()
    except ConversionError as error:
        raise ModelError(f"cannot make a WaveCNet of {type(model).__name__}: {error}") from None
    for edit in edits:
        edit()
    return model


class _Planner:
    """Lists the edits without making any."""

    def __init__(self, model: nn.Module, wavelet: str | None, mode: Mode) -> None:
        self.wavelet, self.mode, self.like = wavelet, mode, next(model.parameters(), Tensor())
        self.downsampler(2)  # refuses an unknown name
        if any(isinstance(module, (WaveletDownsample, BlurPool2d)) for module in model.modules()):
            raise ConversionError("it is one already")
        self.trace = Trace(model)

    def downsampler(self, dims: int) -> nn.Module:
        if self.mode != "blur":
            return WaveletDownsample(str(self.wavelet), dims, mode=self.mode)
        if dims != 2:
            raise ConversionError("BlurPool is for 2D networks only")
        return BlurPool2d(device=self.like.device, dtype=self.like.dtype)

    def widenings(self, source: fx.Node, users: list[fx.Node], dims: int) -> list[Edit]:
        return list(widenings(self.trace, source, users, dims)) if self.mode == "concat" else []

    def plan(self) -> list[Edit]:
        edits: list[Edit] = []
        past_stem: set[fx.Node] = set()
        for node in self.trace.nodes:
            module = self.trace.module(node)
            is_convolution = isinstance(module, tuple(CONVOLUTIONS))
            is_stem = not past_stem.intersection(node.all_input_nodes)
            if is_convolution or not is_stem:
                past_stem.add(node)
            if "pool" in function_name(node) and "adaptive" not in function_name(node):
                _check_pool_function(node)
            stride = each(getattr(module, "stride", 1), 1)
            if set(stride) == {1} or (is_convolution and is_stem):
                continue
            if set(stride) != {2} or type(module) not in (*CONVOLUTIONS, *POOLS):
                raise ConversionError(
                    f"there is no rule for {node.target}, a {type(module).__name__} of stride {stride[0]}"
                )
            edits += self.convolution(node) if is_convolution else self.pool(node)
        if not edits:
            raise ConversionError("it has no pool or convolution of stride 2 after its stem")
        return edits

    def pool(self, node: fx.Node) -> list[Edit]:
        pool = self.trace.module(node)
        dims = POOLS[type(pool)]
        settings = (each(getattr(pool, key, 1), dims) for key in ("kernel_size", "padding", "dilation"))
        sides = zip(*settings, strict=True)
        size_offsets = [dilation * (kernel - 1) - 2 * padding - pool.ceil_mode for kernel, padding, dilation in sides]
        if min(size_offsets) < 0:
            raise ConversionError(f"{node.target} gives more than half of its input's size")
        layer = self.downsampler(dims)
        if self.mode == "blur" and isinstance(pool, nn.MaxPool2d):
            if pool.ceil_mode:
                raise ConversionError(f"{node.target} rounds its size up, which BlurPool does not")
            layer = nn.Sequential(nn.MaxPool2d(pool.kernel_size, 1, pool.padding, pool.dilation), layer)
        swap = partial(self.trace.model.set_submodule, str(node.target), CroppedPool(layer, size_offsets))
        return [swap, *self.widenings(node, list(node.users), dims)]

    def convolution(self, node: fx.Node) -> list[Edit]:
        conv, calls = self.trace.module(node), self.trace.calls
        dims = CONVOLUTIONS[type(conv)]
        last, activated = self.end_of_unit(node)
        if set(conv.kernel_size) == {1} and not activated:
            places, widened = [(node, True)], self.widenings(node.all_input_nodes[0], [node], dims)
        else:  # a ResNet block calls one ReLU module twice, so there the hook goes before the next layer
            places = [(last, False)] + [(user, True) for user in last.users if len(last.users) == 1]
            widened = self.widenings(last, list(last.users), dims)
        low_band = self.downsampler(dims)
        if isinstance(conv, Conv2dSame):
            low_band = SameAligned(low_band, conv)
        for host, before in places:
            if calls[node.target] == calls[host.target] == 1 and len(host.args) == 1:
                return [partial(_attach, conv, self.trace.module(host), low_band, before), *widened]
        raise ConversionError(f"no layer of its own can hold the low band that follows {node.target}")

    def end_of_unit(self, convolution: fx.Node) -> tuple[fx.Node, bool]:
        """The last of a convolution, its norm and its activation, and whether it has an activation."""
        last, activated = convolution, False
        while len(last.users) == 1:
            following = next(iter(last.users))
            module = self.trace.module(following)
            activates = isinstance(module, ACTIVATIONS) or function_name(following) in ACTIVATION_FUNCTIONS
            if not activates and (not isinstance(module, NORMS) or (activated and not isinstance(module, nn.Identity))):
                break
            last = following
            activated |= activates or isinstance(getattr(module, "act", None), ACTIVATIONS)
        return last, activated


def _check_pool_function(node: fx.Node) -> None:
    arguments = dict(zip(("input", "kernel_size", "stride"), node.args, strict=False)) | dict(node.kwargs)
    if 2 in each(arguments.get("stride") or arguments.get("kernel_size"), 1):
        raise ConversionError(f"it pools with the function {function_name(node)}, where a layer is needed")


def _attach(conv: Any, host: nn.Module, low_band: nn.Module, before: bool) -> None:
    conv.stride = (1,) * len(conv.stride)
    side = "low_band_before" if before else "low_band_after"
    host.add_module(side, low_band)
    _hook(host, side)


def restore_hooks(host: nn.Module) -> None:
    """For a layer that has replaced one of a WaveCNet's, and taken over its children."""
    for side, _ in host.named_children():
        _hook(host, side)


def _hook(host: nn.Module, side: str) -> None:
    if side == "low_band_before":
        host.register_forward_pre_hook(_low_band_before)
    elif side == "low_band_after":
        host.register_forward_hook(_low_band_after)


# The hooks find the low band through their host, so a copy of the network uses its own.
def _low_band_before(host: Any, inputs: tuple[Tensor]) -> Tensor:
    return host.low_band_before(inputs[0])


def _low_band_after(host: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return host.low_band_after(output)
