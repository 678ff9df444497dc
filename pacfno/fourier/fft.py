"""Real 2D FFTs and complex products, on tensors whose last axis holds the real and the imaginary part.

Inductor has no complex numbers. Under torch.compile they stay inside two opaque operators, and all around them fuses.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling


def rfft2(x: Tensor) -> Tensor:
    """(..., h, w) -> (..., h, w // 2 + 1, 2), divided by h·w."""
    return _rfft2_operator(x) if is_dynamo_compiling() else _rfft2(x)


def irfft2(bins: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `rfft2`. Of bins that are no real image's spectrum, it takes the Hermitian part."""
    if is_dynamo_compiling():
        return _irfft2_operator(hermitian(bins, shape[1]), shape[1])
    # A CPU's FFT does that by itself. cuFFT's result for such bins depends on the size.
    return _irfft2(bins if bins.is_cpu else hermitian(bins, shape[1]), shape[1])


def multiply(a: Tensor, b: Tensor) -> Tensor:
    if not is_dynamo_compiling():
        return torch.view_as_real(torch.view_as_complex(a) * torch.view_as_complex(b))
    (a_real, a_imaginary), (b_real, b_imaginary) = a.unbind(-1), b.unbind(-1)
    real, imaginary = a_real * b_real - a_imaginary * b_imaginary, a_real * b_imaginary + a_imaginary * b_real
    return torch.stack([real, imaginary], dim=-1)


def multiply_add(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """total + a·b, in one pass. The ONNX exporter has no complex `addcmul`."""
    if torch.compiler.is_compiling():
        return total + multiply(a, b)
    return torch.view_as_real(torch.addcmul(*map(torch.view_as_complex, (total, a, b))))


def hermitian(bins: Tensor, width: int) -> Tensor:
    """Symmetrise the columns that hold their own conjugates: the first and, for an even `width`, the Nyquist one."""
    first, inner, nyquist = bins.split([1, (width - 1) // 2, 1 - width % 2], dim=-2)
    return torch.cat([_symmetrised(first), inner, *([] if width % 2 else [_symmetrised(nyquist)])], dim=-2)


def without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """Half-precision FFTs exist only on CUDA, and only for powers of two."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def _symmetrised(column: Tensor) -> Tensor:
    real, imaginary = column.flip(-3).roll(1, -3).unbind(-1)
    return (column + torch.stack([real, -imaginary], dim=-1)) / 2


def _rfft2(x: Tensor) -> Tensor:
    return torch.view_as_real(torch.fft.rfft2(x, norm="forward"))


def _irfft2(bins: Tensor, width: int) -> Tensor:
    return torch.fft.irfft2(torch.view_as_complex(bins), s=(bins.shape[-3], width), norm="forward")


# Their results are contiguous, since the compiler must know the layout and each FFT library has its own.
@torch.library.custom_op("pacfno::rfft2", mutates_args=())
def _rfft2_operator(x: Tensor) -> Tensor:
    return _rfft2(x).contiguous()


@torch.library.custom_op("pacfno::irfft2", mutates_args=())
def _irfft2_operator(bins: Tensor, width: int) -> Tensor:
    return _irfft2(bins.contiguous(), width).contiguous()


def _multiplicity(bins: Tensor, width: int) -> Tensor:
    """(w // 2 + 1, 1): how many columns of the whole spectrum each of these stands for."""
    columns = torch.arange(bins.shape[-2], device=bins.device)[:, None]
    return 1 + (2 * columns % width != 0).to(bins.dtype)


def _keep_input_width(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.width = inputs[0].shape[-1]


def _rfft2_backward(ctx: Any, gradient: Tensor) -> Tensor:
    scaled = gradient / (_multiplicity(gradient, ctx.width) * (gradient.shape[-3] * ctx.width))
    return _irfft2_operator(hermitian(scaled, ctx.width), ctx.width)


def _irfft2_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
    bins, (height, width) = _rfft2_operator(gradient), gradient.shape[-2:]
    return bins * (_multiplicity(bins, width) * (height * width)), None


_rfft2_operator.register_fake(lambda x: x.new_empty(*x.shape[:-1], x.shape[-1] // 2 + 1, 2))
_irfft2_operator.register_fake(lambda bins, width: bins.new_empty(*bins.shape[:-2], width))
_rfft2_operator.register_autograd(_rfft2_backward, setup_context=_keep_input_width)
_irfft2_operator.register_autograd(_irfft2_backward)
