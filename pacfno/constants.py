"""Fixed tensors (filter taps, resampling matrices), made once for each device and type.

They are not buffers: `model.to(bfloat16)` would round a buffer for good, and their shapes follow the input's.
"""

import operator
from collections.abc import Callable, Hashable
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

Maker = Callable[..., np.ndarray]


class _GraphInputs:
    """Compiled graphs read their constants from these attributes, as they read weights from a module's."""


_graph_inputs = _GraphInputs()


def constant(like: Tensor, make: Maker, *args: Hashable) -> Tensor:
    """`make(*args)` on the device, and in the type, of `like`."""
    if torch.compiler.is_dynamo_compiling():  # asked first, since torch 2.11's Dynamo also claims to be exporting
        # `index` makes the graph specialise on a size that it would otherwise keep symbolic.
        args = tuple(operator.index(arg) if isinstance(arg, int) else arg for arg in args)
        return getattr(_graph_inputs, _attribute(make, args, like.dtype, like.device))
    if torch.compiler.is_exporting():  # tensors made during an export hold no data, so must not be kept
        return torch.tensor(make(*args), dtype=like.dtype, device=like.device)
    return _made(make, args, like.dtype, like.device)


@torch.compiler.assume_constant_result
def _attribute(make: Maker, args: tuple, dtype: torch.dtype, device: torch.device) -> str:
    """A name and not the tensor, since Dynamo cannot tell apart several tensors from one such function."""
    return _registered(make, args, dtype, device)


@cache
def _registered(make: Maker, args: tuple, dtype: torch.dtype, device: torch.device) -> str:
    name = f"constant{len(vars(_graph_inputs))}"
    setattr(_graph_inputs, name, _made(make, args, dtype, device))
    return name


@lru_cache(maxsize=1024)
def _made(make: Maker, args: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a tensor made in inference mode could never be used in training
        return torch.tensor(make(*args), dtype=dtype, device=device)
