"""What follows what in a network, as torch.fx sees it."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from timm.layers import Conv2dSame
from timm.models.vgg import ConvMlp
from torch import fx, nn

from pacfno.norms import BatchNorm

CONVOLUTIONS = {nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3, Conv2dSame: 2}
NORMS = BatchNorm | nn.GroupNorm | nn.Identity

Edit = Callable[[], None]


class ConversionError(Exception):
    """Says why a network cannot be converted correctly."""


class Trace:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        try:
            self.nodes = list(_Tracer().trace(model).nodes)
        except Exception as error:
            raise ConversionError(f"torch.fx cannot trace it ({error})") from error
        self.calls = Counter(node.target for node in self.nodes if node.op == "call_module")

    def module(self, node: fx.Node) -> Any:
        return self.model.get_submodule(str(node.target)) if node.op == "call_module" else None


def function_name(node: fx.Node) -> str:
    called = node.op in ("call_function", "call_method")
    return getattr(node.target, "__name__", str(node.target)) if called else ""


def each(value: Any, dims: int) -> list[int]:
    """A layer's setting for each axis."""
    return list(value) if isinstance(value, (tuple, list)) else [value] * dims


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        # timm's fused norm-and-activation layers subclass the norms, and count as one step.
        strided = hasattr(m, "stride") and not any(m.children())
        return isinstance(m, NORMS | ConvMlp) or strided or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict) -> Any:
        try:
            return super().call_module(m, forward, args, kwargs)
        except fx.proxy.TraceError:  # such as a head that branches on its input's size
            if any(set(each(getattr(inner, "stride", 1), 1)) != {1} for inner in m.modules()):
                raise
            return self.create_proxy("call_module", self.path_of_module(m), args, kwargs)
