"""The table of fronts. A front maps a normalised image of any size to the backbone's size.

The table names its modules and imports none, so that `--help` needs no torch.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from pacfno.parts import build_module

if TYPE_CHECKING:
    from torch import nn

    from pacfno.config import ModelConfig


class Front(NamedTuple):
    factory: str  # "module:name", called with the backbone's size, and with `options` as keywords
    options: tuple[str, ...] = ()  # the keys of ModelConfig that it reads
    trainable: bool = True
    spectral: bool = False  # its `spectral_weights()` are a parameter group, with their own rate and with weight decay


FRONTS = {
    "pacfno": Front("pacfno.fourier.pacfno:create", ("stages", "branches", "band", "random_start"), spectral=True),
    "resize": Front("pacfno.resize:Resize", ("interpolation",), trainable=False),
    "fno": Front("pacfno.fourier.rivals:fno", ("random_start",), spectral=True),
    "uno": Front("pacfno.fourier.rivals:uno", ("random_start",), spectral=True),
    "afno": Front("pacfno.fourier.rivals:afno", ("random_start",)),
    # `Classifier.super_resolve` puts the networks before it.
    "sr": Front("pacfno.resize:Resize", ("interpolation",), trainable=False),
}


def find_front(name: str) -> Front:
    """One of the table's, or a user's `module:name`."""
    return FRONTS.get(name) or Front(name)


def create_front(size: int, config: "ModelConfig") -> "nn.Module":
    if front := FRONTS.get(config.front):
        return resolve_name(front.factory)(size, **{key: getattr(config, key) for key in front.options})
    return build_module(config.front, size)


def unused_options(name: str) -> list[str]:
    """The keys of ModelConfig that other fronts read, and this one does not."""
    return sorted({key for front in FRONTS.values() for key in front.options} - set(find_front(name).options))
