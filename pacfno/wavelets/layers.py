"""The discrete wavelet transform, its inverse and its low band as layers, in 1, 2 and 3 dimensions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pacfno.errors import ModelError
from pacfno.wavelets.filters import filter_bank, mean_of
from pacfno.wavelets.transform import analyse, crop, synthesise

# Up to this many taps, one pass with the filters' outer product is faster than a pass for each axis.
MAX_JOINT_TAPS = 5


class WaveletLayer(nn.Module):
    """`boundary` is "zero" (the WaveCNet paper's rule) or "periodic" (which reconstructs exactly)."""

    def __init__(self, wavelet: str = "haar", dims: int = 2, boundary: str = "zero") -> None:
        super().__init__()
        if dims not in (1, 2, 3):
            raise ModelError(f"dims must be 1, 2 or 3, not {dims}")
        if boundary not in ("zero", "periodic"):
            raise ModelError(f"boundary must be 'zero' or 'periodic', not {boundary!r}")
        self.wavelet, self.dims, self.periodic = wavelet, dims, boundary == "periodic"
        self.filters = filter_bank(wavelet)

    def check(self, x: Tensor) -> None:
        if x.ndim != self.dims + 2 or not x.is_floating_point():
            raise ModelError(
                f"a {self.dims}D wavelet layer takes floats of shape (B, C{', N' * self.dims}), "
                f"not {x.dtype} of shape {tuple(x.shape)}"
            )

    def bands(self, x: Tensor) -> list[Tensor]:
        bands = [x.contiguous(memory_format=torch.channels_last_3d) if self.dims == 3 else x]
        for axis in range(self.dims):
            bands = [analyse(band, f, [axis], self.periodic) for band in bands for f in self.filters.analysis]
        return bands

    def extra_repr(self) -> str:
        return f"{self.wavelet!r}, dims={self.dims}" + ", boundary='periodic'" * self.periodic


class DWT(WaveletLayer):
    """One level of the transform, channel by channel: (B, C, N, ...) -> 2^dims bands of (B, C, ceil(N/2), ...).

    Along an axis, out[i] = Σ_j f[j] · x[2i + j − (L/2 − 1)] for a filter f of length L. The low band comes
    first; in 2D the order is (ll, lh, hl, hh), where `lh` is low along the height and high along the width.

    >>> low, high = DWT("haar", dims=1)(torch.tensor([[[3.0, 1.0, 4.0, 1.0]]]))
    >>> low
    tensor([[[2.8284, 3.5355]]])
    """

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        self.check(x)
        return tuple(self.bands(x))


class IDWT(WaveletLayer):
    """The inverse of `DWT`. `size` is the original's spatial shape, needed where a side was odd."""

    def forward(self, bands: Sequence[Tensor], size: Sequence[int] | int | None = None) -> Tensor:
        if len(bands) != 2**self.dims or any(band.shape != bands[0].shape for band in bands):
            shapes = [tuple(band.shape) for band in bands]
            raise ModelError(f"a {self.dims}D IDWT takes {2**self.dims} bands of one shape, not {shapes}")
        self.check(bands[0])
        halves = list(bands[0].shape[2:])
        low, high = self.filters.synthesis
        for axis in reversed(range(self.dims)):
            bands = [
                synthesise(first, low, axis, self.periodic) + synthesise(second, high, axis, self.periodic)
                for first, second in zip(bands[::2], bands[1::2], strict=True)
            ]
        if size is None:
            return bands[0]
        shape = [size] * self.dims if isinstance(size, int) else list(size)[-self.dims :]
        if [(length + 1) // 2 for length in shape] != halves:
            raise ModelError(f"bands of size {tuple(halves)} cannot come from a signal of size {size}")
        return crop(bands[0], shape)


class WaveletDownsample(WaveletLayer):
    """The low band of `DWT` alone. Taps are not rescaled, so its gain is √2 for each axis.

    The mode "average" gives the mean of all the bands, and "concat" all of them, each channel's together.
    """

    def __init__(self, wavelet: str = "haar", dims: int = 2, boundary: str = "zero", mode: str = "low") -> None:
        super().__init__(wavelet, dims, boundary)
        if mode not in ("low", "average", "concat"):
            raise ModelError(f"mode must be 'low', 'average' or 'concat', not {mode!r}")
        # The bands are products of a filter for each axis, so their mean is the product of the filters' mean.
        self.mode, self.filter = mode, mean_of(self.filters.analysis) if mode == "average" else self.filters.analysis[0]

    def forward(self, x: Tensor) -> Tensor:
        self.check(x)
        if self.mode == "concat":
            return torch.stack([band.movedim(1, -1) for band in self.bands(x)], dim=-1).flatten(-2).movedim(-1, 1)
        if len(self.filter.taps) <= MAX_JOINT_TAPS:
            return analyse(x, self.filter, range(self.dims), self.periodic)
        for axis in range(self.dims):
            x = analyse(x, self.filter, [axis], self.periodic)
        return x

    def extra_repr(self) -> str:
        return super().extra_repr() + f", mode={self.mode!r}" * (self.mode != "low")
