"""Fixed tensors (filter taps, resampling matrices), made once for each device and type.

They are not buffers: `model.to(bfloat16)` would round a buffer for good, and their shapes follow the input's.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


def constant(like: Tensor, make: Callable[..., np.ndarray], *args: Hashable) -> Tensor:
    """`make(*args)` on the device, and in the type, of `like`."""
    if torch.compiler.is_exporting():  # tensors made during an export hold no data, so must not be kept
        return torch.tensor(make(*args), dtype=like.dtype, device=like.device)
    return _lookup(make, args, like.dtype, like.device)


@torch.compiler.assume_constant_result
def _lookup(make: Callable[..., np.ndarray], args: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _made(make, args, dtype, device)


@lru_cache(maxsize=1024)
def _made(make: Callable[..., np.ndarray], args: tuple, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a tensor made in inference mode could never be used in training
        return torch.tensor(make(*args), dtype=dtype, device=device)
