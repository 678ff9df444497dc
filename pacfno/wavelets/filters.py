"""Wavelet filters by name, from PyWavelets."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from statistics import fmean
from typing import NamedTuple

import pywt

from pacfno.errors import ModelError, suggestion


class Filter(NamedTuple):
    """out[i] = Σ_j taps[j] · x[2i + j − left]"""

    taps: tuple[float, ...]
    left: int

    @property
    def centre(self) -> float:
        """Of a low-pass filter: a ramp comes out as if sampled at 2i + centre."""
        return sum(index * tap for index, tap in enumerate(self.taps)) / sum(self.taps) - self.left


class FilterBank(NamedTuple):
    """Each side is (low, high)."""

    analysis: tuple[Filter, Filter]
    synthesis: tuple[Filter, Filter]


def filter_bank(name: str) -> FilterBank:
    """The filters of any discrete PyWavelets name. `chP.P` is the WaveCNet paper's name for `biorP.P`."""
    known = pywt.wavelist(kind="discrete")
    spelled = re.sub(r"^ch(?=\d)", "bior", name)
    if spelled not in known:
        names = known + [other.replace("bior", "ch") for other in known if other.startswith("bior")]
        raise ModelError(
            f"unknown wavelet {name!r}{suggestion(name, names)}; "
            "use haar, ch2.2 to ch5.5, db2 or another discrete PyWavelets name"
        )
    wavelet = pywt.Wavelet(spelled)
    return FilterBank(
        analysis=(_trimmed(wavelet.rec_lo), _trimmed(wavelet.rec_hi)),
        synthesis=(_trimmed(wavelet.dec_lo[::-1]), _trimmed(wavelet.dec_hi[::-1])),
    )


def mean_of(filters: Sequence[Filter]) -> Filter:
    left = max(own.left for own in filters)
    aligned = ((0.0,) * (left - own.left) + own.taps for own in filters)
    return Filter(tuple(map(fmean, zip_longest(*aligned, fillvalue=0.0))), left)


def _trimmed(taps: list[float]) -> Filter:
    """PyWavelets pads filters to one length with zeros, which would cost as much as real taps."""
    used = [index for index, tap in enumerate(taps) if tap]
    return Filter(tuple(taps[used[0] : used[-1] + 1]), len(taps) // 2 - 1 - used[0])
