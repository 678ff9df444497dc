"""Models and weights by what users call them, wherever they are kept. `pacfno` itself reads only local files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster.run_folder import MODEL
from data_shards import storage
from pacfno import saving
from pacfno.config import ModelConfig
from pacfno.errors import ModelError
from pacfno.model import Classifier
from pacfno.pretrained import Weights, fetch_weights, resize_baseline

FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".onnx")


def is_stored(name: str) -> bool:
    """Whether `name` is a place, not a backbone's name."""
    return "/" in name.removeprefix("torchvision/") or name.endswith(FILE_SUFFIXES) or Path(name).exists()


def open_model(name: str) -> Classifier:
    """A run folder or a model file, local or on S3, or the Resize baseline of a backbone's name."""
    if not is_stored(name):
        return resize_baseline(name)
    with _local_copy(name) as path:
        return saving.load(path)


def starting_weights(config: ModelConfig) -> Weights | None:
    if not isinstance(config.pretrained, str):
        return fetch_weights(config)
    with _local_copy(config.pretrained) as path:
        return fetch_weights(config.model_copy(update={"pretrained": str(path)}))


@contextmanager
def _local_copy(name: str) -> Iterator[Path]:
    location = storage.absolute(name)
    if storage.is_remote(location) and not location.endswith(FILE_SUFFIXES):
        location = storage.join(location, MODEL)
    with storage.fetched(location) as path:
        try:
            yield path
        except ModelError as error:
            raise ModelError(str(error).replace(str(path), location)) from None
