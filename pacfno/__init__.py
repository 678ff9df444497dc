"""The models: tensors in, tensors out. Names load on first use, so that `pacfno --help` needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pacfno.errors import ModelError
    from pacfno.fourier.pacfno import PACFNO
    from pacfno.pretrained import resize_baseline
    from pacfno.saving import load
    from pacfno.wavelets.convert import to_wavecnet
    from pacfno.wavelets.layers import DWT, IDWT, WaveletDownsample

__all__ = ["DWT", "IDWT", "PACFNO", "ModelError", "WaveletDownsample", "load", "resize_baseline", "to_wavecnet"]

_HOMES = {
    "DWT": "wavelets.layers",
    "IDWT": "wavelets.layers",
    "PACFNO": "fourier.pacfno",
    "ModelError": "errors",
    "WaveletDownsample": "wavelets.layers",
    "load": "saving",
    "resize_baseline": "pretrained",
    "to_wavecnet": "wavelets.convert",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pacfno' has no attribute {name!r}")
    return getattr(import_module(f"pacfno.{_HOMES[name]}"), name)
