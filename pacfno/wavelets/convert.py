"""Turns a CNN into a WaveCNet (Li et al., CVPR 2020) by editing it.

The network is traced only to learn what follows what. The edits keep its classes and its `state_dict`
keys: a pool is swapped, and elsewhere the low band is hooked before or after a layer that is already there.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import Tensor, fx, nn
from torch.nn.modules.batchnorm import _BatchNorm

from pacfno.errors import ModelError
from pacfno.wavelets.layers import WaveletDownsample
from pacfno.wavelets.transform import crop

Network = TypeVar("Network", bound=nn.Module)

CONVOLUTIONS = {nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3}
POOLS = {nn.MaxPool1d: 1, nn.MaxPool2d: 2, nn.MaxPool3d: 3, nn.AvgPool1d: 1, nn.AvgPool2d: 2, nn.AvgPool3d: 3}
NORMS = (_BatchNorm, nn.GroupNorm, nn.Identity)
ACTIVATIONS = (nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Mish, nn.Hardswish)
ACTIVATION_FUNCTIONS = {"relu", "relu_", "relu6", "leaky_relu", "elu", "gelu", "silu", "mish", "hardswish"}


class WaveletPool(WaveletDownsample):
    """The low band, cropped to the size that the pool which it replaces would give."""

    def __init__(self, wavelet: str, dims: int, shrinkage: list[int]) -> None:
        super().__init__(wavelet, dims)
        self.shrinkage = shrinkage

    def forward(self, x: Tensor) -> Tensor:
        sides = zip(x.shape[2:], self.shrinkage, strict=True)
        return crop(super().forward(x), [(length - lost + 1) // 2 for length, lost in sides])


def to_wavecnet(model: Network, wavelet: str = "haar") -> Network:
    """Replace the stride-2 steps of a torchvision or timm CNN by a wavelet's low band, in place.

    | Original                                      | Becomes                                   |
    | Max or average pool                           | The low band                              |
    | Convolution, its norm, its activation         | The same with stride 1, then the low band |
    | 1×1 convolution on a shortcut                 | The low band, then the same with stride 1 |
    | The stem's convolution                        | Unchanged                                 |

    A network that cannot be converted rightly raises `ModelError` and is left as it was.
    """
    try:
        edits = _Planner(model, wavelet).plan()
    except _Refusal as refusal:
        raise ModelError(f"cannot make a WaveCNet of {type(model).__name__}: {refusal}") from None
    for edit in edits:
        edit()
    return model


class _Refusal(Exception):
    pass


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # timm's fused norm-and-activation layers subclass the norms, and count as one step.
        strided = hasattr(m, "stride") and not any(m.children())
        return isinstance(m, NORMS) or strided or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        try:
            return super().call_module(m, forward, args, kwargs)
        except fx.proxy.TraceError:  # such as the head of timm's VGG, which branches on its input's size
            if any(set(_each(getattr(inner, "stride", 1), 1)) != {1} for inner in m.modules()):
                raise
            return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)


class _Planner:
    """Lists the edits without making any."""

    def __init__(self, model: nn.Module, wavelet: str) -> None:
        self.model, self.wavelet = model, wavelet
        WaveletDownsample(wavelet)  # refuses an unknown name
        if any(isinstance(module, WaveletDownsample) for module in model.modules()):
            raise _Refusal("it is one already")
        try:
            self.nodes = list(_Tracer().trace(model).nodes)
        except Exception as error:
            raise _Refusal(f"torch.fx cannot trace it ({error})") from error
        self.calls = Counter(node.target for node in self.nodes if node.op == "call_module")

    def plan(self) -> list[Callable[[], None]]:
        edits: dict[Any, Callable[[], None]] = {}
        past_stem: set[fx.Node] = set()
        for node in self.nodes:
            module = self.module(node)
            is_convolution = isinstance(module, tuple(CONVOLUTIONS))
            is_stem = not past_stem.intersection(node.all_input_nodes)
            if is_convolution or not is_stem:
                past_stem.add(node)
            if "pool" in _function_name(node) and "adaptive" not in _function_name(node):
                _check_pool_function(node)
            stride = _each(getattr(module, "stride", 1), 1)
            if set(stride) == {1} or (is_convolution and is_stem):
                continue
            if set(stride) != {2} or type(module) not in (*CONVOLUTIONS, *POOLS):
                raise _Refusal(f"there is no rule for {node.target}, a {type(module).__name__} of stride {stride[0]}")
            edits[node.target] = self.convolution(node) if is_convolution else self.pool(node)
        if not edits:
            raise _Refusal("it has no pool or convolution of stride 2 after its stem")
        return list(edits.values())

    def module(self, node: fx.Node) -> Any:
        return self.model.get_submodule(str(node.target)) if node.op == "call_module" else None

    def pool(self, node: fx.Node) -> Callable[[], None]:
        pool = self.module(node)
        dims = POOLS[type(pool)]
        sides = zip(
            *(_each(getattr(pool, key, 1), dims) for key in ("kernel_size", "padding", "dilation")),
            strict=True,
        )
        shrinkage = [dilation * (kernel - 1) - 2 * padding - pool.ceil_mode for kernel, padding, dilation in sides]
        if min(shrinkage) < 0:
            raise _Refusal(f"{node.target} gives more than half of its input's size")
        return partial(self.model.set_submodule, str(node.target), WaveletPool(self.wavelet, dims, shrinkage))

    def convolution(self, node: fx.Node) -> Callable[[], None]:
        conv = self.module(node)
        low_band = WaveletDownsample(self.wavelet, CONVOLUTIONS[type(conv)])
        last, activated = node, False
        while len(last.users) == 1:
            following = next(iter(last.users))
            module = self.module(following)
            activates = isinstance(module, ACTIVATIONS) or _function_name(following) in ACTIVATION_FUNCTIONS
            if not activates and (not isinstance(module, NORMS) or (activated and not isinstance(module, nn.Identity))):
                break
            last = following
            activated |= activates or isinstance(getattr(module, "act", None), ACTIVATIONS)
        if set(conv.kernel_size) == {1} and not activated:
            places = [(node, True)]
        else:  # a ResNet block calls one ReLU module twice, so there the hook goes before the next layer
            places = [(last, False)] + [(user, True) for user in last.users if len(last.users) == 1]
        for host, before in places:
            if self.calls[node.target] == self.calls[host.target] == 1 and len(host.args) == 1:
                return partial(_attach, conv, self.module(host), low_band, before)
        raise _Refusal(f"no layer of its own can hold the low band that follows {node.target}")


def _each(value: Any, dims: int) -> list[int]:
    return list(value) if isinstance(value, (tuple, list)) else [value] * dims


def _function_name(node: fx.Node) -> str:
    called = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", str(node.target)) if called else ""


def _check_pool_function(node: fx.Node) -> None:
    arguments = dict(zip(("input", "kernel_size", "stride"), node.args, strict=False)) | dict(node.kwargs)
    if 2 in _each(arguments.get("stride") or arguments.get("kernel_size"), 1):
        raise _Refusal(f"it pools with the function {_function_name(node)}, where a layer is needed")


def _attach(conv: Any, host: nn.Module, low_band: nn.Module, before: bool) -> None:
    conv.stride = (1,) * len(conv.stride)
    if before:
        host.add_module("low_band_before", low_band)
        host.register_forward_pre_hook(_low_band_before)
    else:
        host.add_module("low_band_after", low_band)
        host.register_forward_hook(_low_band_after)


# The hooks find the low band through their host, so a copy of the network uses its own.
def _low_band_before(host: Any, inputs: tuple[Tensor]) -> Tensor:
    return host.low_band_before(inputs[0])


def _low_band_after(host: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return host.low_band_after(output)
