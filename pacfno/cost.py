"""What a model costs to run on one image."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode


def _real_fft(shape: Sequence[int], dims: Sequence[int]) -> int:
    return int(2.5 * math.prod(shape) * math.log2(math.prod(shape[dim] for dim in dims)))


def _forward_fft(shape: Sequence[int], dims: Sequence[int], *_: Any, **__: Any) -> int:
    return _real_fft(shape, dims)


def _inverse_fft(shape: Sequence[int], dims: Sequence[int], *_: Any, out_shape: Sequence[int], **__: Any) -> int:
    return _real_fft(out_shape, dims)


def _attention(query: Sequence[int], key: Sequence[int], *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * key[-2]


def operations(model: Callable[[Tensor], Tensor], image: Tensor) -> int:
    """Floating-point operations in convolutions, matrix products and FFTs. A multiply-add counts as two."""
    aten = torch.ops.aten
    uncounted = {
        aten._fft_r2c: _forward_fft,
        aten._fft_c2r: _inverse_fft,
        aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    }
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=uncounted) as counter:
        model(image)
    return counter.get_total_flops()


@torch.no_grad()
def latency(model: Callable[[Tensor], Tensor], image: Tensor, repeats: int = 5) -> float:
    """The median time, in seconds, from an image on the device to the output, after one warm-up."""
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        model(image)
        if image.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])
