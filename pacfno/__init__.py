"""The models, and the functions that train and use them. Names load on first use, so importing this is quick."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from pacfno.errors import ModelError
    from pacfno.fourier.pacfno import PACFNO
    from pacfno.pretrained import from_weights, resize_baseline
    from pacfno.saving import load
    from pacfno.wavelets.convert import to_wavecnet
    from pacfno.wavelets.layers import DWT, IDWT, WaveletDownsample

__all__ = [
    "DWT",
    "IDWT",
    "PACFNO",
    "ModelError",
    "WaveletDownsample",
    "from_weights",
    "load",
    "resize_baseline",
    "to_wavecnet",
]


class Command(NamedTuple):
    module: str  # has `main(argv)`
    summary: str
    function: str | None = None  # the module with the Python function of the same name


# This package imports none of the higher ones. It only names them, here.
START_UP = "cluster.distributed.process:tune_process"
COMMANDS = {
    "train": Command("cluster.cli.train", "train a model; with no options, a small demo", "cluster.api"),
    "sweep": Command("tune.cli", "search for a better configuration", "tune.api"),
    "evaluate": Command("cluster.cli.evaluate", "measure models by resolution, corruption and attack", "cluster.api"),
    "predict": Command("cluster.cli.predict", "classify files, or find the objects in them", "cluster.api"),
    "export": Command("cluster.cli.export", "write a model as ONNX"),
    "shard": Command("cluster.cli.shard", "write a data set as WebDataset shards"),
    "inspect": Command("cluster.cli.inspect", "describe a data set, and check it"),
}

_HOMES = {
    "DWT": "pacfno.wavelets.layers",
    "IDWT": "pacfno.wavelets.layers",
    "PACFNO": "pacfno.fourier.pacfno",
    "ModelError": "pacfno.errors",
    "WaveletDownsample": "pacfno.wavelets.layers",
    "from_weights": "pacfno.pretrained",
    "load": "pacfno.saving",
    "resize_baseline": "pacfno.pretrained",
    "to_wavecnet": "pacfno.wavelets.convert",
    "DataError": "data_shards.errors",
    "RunError": "cluster.errors",
} | {name: command.function for name, command in COMMANDS.items() if command.function}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pacfno' has no attribute {name!r}")
    return resolve_name(f"{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return sorted(_HOMES)
