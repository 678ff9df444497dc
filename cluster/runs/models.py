"""Models and weights by what users call them, wherever they are kept. `pacfno` itself reads only local files."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from torch import nn

from cluster.runs.folder import MODEL
from data_shards import storage
from pacfno import saving
from pacfno.config import ModelConfig
from pacfno.errors import ModelError
from pacfno.model import Model
from pacfno.pretrained import Weights, fetch_weights, resize_baseline
from pacfno.super_resolution import read_upscalers

FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".onnx")


def is_stored(name: str) -> bool:
    """Whether `name` is a place, not a backbone's name."""
    return "/" in name.removeprefix("torchvision/") or name.endswith(FILE_SUFFIXES) or Path(name).exists()


def open_model(name: str) -> Model:
    """A run folder or a model file, local or on S3, or the Resize baseline of a backbone's name."""
    if not is_stored(name):
        try:
            return resize_baseline(name)
        except ModelError as error:
            raise ModelError(f"there is no run folder {name} here, and as a backbone's name: {error}") from None
    with local_copy(name) as path:
        return saving.load(path)


def starting_weights(config: ModelConfig) -> Weights | None:
    if isinstance(config.pretrained, str):
        with local_copy(config.pretrained) as path:
            weights = fetch_weights(config.model_copy(update={"pretrained": str(path)}))
    else:
        weights = fetch_weights(config)
    if config.sr and weights is None:
        raise ModelError("the sr front is for a trained backbone; set model.pretrained")
    return weights.with_upscalers(open_upscalers(config.sr)) if weights and config.sr else weights


def open_upscalers(names: Sequence[str]) -> dict[int, nn.Module]:
    with ExitStack() as copies:
        return read_upscalers({name: copies.enter_context(storage.fetched(storage.absolute(name))) for name in names})


@contextmanager
def local_copy(name: str) -> Iterator[Path]:
    location = storage.absolute(name)
    if storage.is_remote(location) and not location.endswith(FILE_SUFFIXES):
        location = storage.join(location, MODEL)
    with storage.fetched(location) as path:
        try:
            yield path
        except ModelError as error:
            raise type(error)(str(error).replace(str(path), location)) from None
