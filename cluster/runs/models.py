"""Models and weights by what users call them, wherever they are kept. `pacfno` itself reads only local files."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from cluster.config import keys
from cluster.runs.folder import MODEL
from data_shards import storage
from pacfno import hub, saving
from pacfno.config import ModelConfig
from pacfno.errors import ModelError
from pacfno.model import Model
from pacfno.pretrained import Weights, backbone_of, fetch_weights, from_weights, resize_baseline
from pacfno.super_resolution import read_upscalers
from pacfno.weight_files import read_weights

FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".ckpt", ".tar", ".bin", ".onnx")
HINTS = ("backbone", "classes", "size", "wavelet")  # as in best.ckpt,backbone=resnet18,classes=names.txt


def split_hints(name: str) -> tuple[str, dict[str, str]]:
    """A model's place, and what follows it about a weights file."""
    place, *pairs = re.split(rf",({'|'.join(HINTS)})=", name)
    return place, dict(zip(pairs[::2], pairs[1::2], strict=True))


def is_stored(name: str) -> bool:
    """Whether `name` is a place, not a backbone's name."""
    place, hints = split_hints(name)
    return (
        bool(hints)
        or "/" in place.removeprefix("torchvision/")
        or place.endswith(FILE_SUFFIXES)
        or Path(place).exists()
    )


def absolute(name: str) -> str:
    """The same model, named so that a process in another folder finds it."""
    place, hints = split_hints(name)
    if "classes" in hints:
        hints["classes"] = storage.absolute(hints["classes"])
    place = storage.absolute(place) if is_stored(name) and not hub.is_hub(place) else place
    return ",".join([place, *map("=".join, hints.items())])


def resolved(config: ModelConfig) -> ModelConfig:
    """With absolute paths, and with a backbone on the hub as its architecture, so that the model opens offline."""
    changes: dict[str, Any] = {"sr": tuple(map(storage.absolute, config.sr))}
    if isinstance(config.pretrained, str) and not hub.is_hub(config.pretrained):
        changes["pretrained"] = storage.absolute(config.pretrained)
    if hub.is_hub(config.backbone):
        with local_copy(config.backbone) as path:
            file = read_weights(path)
            changes["backbone"] = backbone_of(file)
        changes["size"] = config.size or (None if config.detector else file.size)
        changes |= {"pretrained": config.backbone} if config.pretrained is True else {}
    return config.model_copy(update=changes)


def open_model(name: str, trust_code: bool = False) -> Model:
    """A run folder, a model file or a weights file, wherever it is; or the Resize baseline of a backbone's name."""
    if not is_stored(name):
        try:
            return resize_baseline(name)
        except ModelError as error:
            raise ModelError(f"there is no run folder {name} here, and as a backbone's name: {error}") from None
    place, hints = split_hints(name)
    with local_copy(place) as path:
        if not saving.is_model(saving.model_file(path)):
            described = keys.build(ModelConfig, {key: hints[key] for key in hints.keys() & {"size", "wavelet"}})
            classes = _class_names(hints["classes"]) if "classes" in hints else None
            return from_weights(path, hints.get("backbone"), classes, described.size, described.wavelet)
        if hints:
            raise ModelError(f"{path} is a pacfno model, which knows its own {min(hints)}; leave that out")
        return saving.load(path, trust_code)


def _class_names(name: str) -> list[str]:
    """The lines of a file, or a folder's class folders in the order of torchvision's ImageFolder."""
    location = storage.absolute(name)
    if Path(location).is_dir():
        return sorted(storage.folders(location))
    lines = storage.read(location).decode("utf-8-sig", errors="replace").splitlines()
    return [line.strip() for line in lines if line.strip()]


def starting_weights(config: ModelConfig, trust_code: bool = False) -> Weights | None:
    if isinstance(config.pretrained, str):
        with local_copy(config.pretrained) as path:
            weights = fetch_weights(config.model_copy(update={"pretrained": str(path)}), trust_code)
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
    location = name if hub.is_hub(name) else storage.absolute(name)
    if storage.is_remote(location) and not location.endswith(FILE_SUFFIXES):
        location = storage.join(location, MODEL)
    with nullcontext(hub.download(name)) if hub.is_hub(name) else storage.fetched(location) as path:
        try:
            yield path
        except ModelError as error:
            raise type(error)(str(error).replace(str(path), location)) from None
