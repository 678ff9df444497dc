"""The model file: safetensors, with all that rebuilds the model in its metadata."""

import json
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pacfno.config import ModelConfig
from pacfno.creation import create_model
from pacfno.errors import ModelError
from pacfno.model import Model

MODEL_FILE = "model.safetensors"
FORMAT = "pacfno-model"
FORMAT_VERSION = 2


class Stored(NamedTuple):
    tensors: dict[str, Tensor]
    config: ModelConfig
    classes: tuple[str, ...]


def serialise(tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> bytes:
    """safetensors takes only contiguous tensors, and ours are channels-last."""
    plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    return safetensors.torch.save(plain, metadata)


def to_bytes(model: Model) -> bytes:
    """The content of a model file."""
    # `pretrained` may be a path on the author's machine, which a published model should not carry.
    config = model.config.model_copy(update={"pretrained": bool(model.config.pretrained)})
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "config": config.model_dump_json(),
        "classes": json.dumps(model.classes),
    }
    return serialise(model.state_dict(), metadata)


def model_file(path: str | PathLike[str]) -> Path:
    """The file that a run folder, or a file's own name, stands for."""
    file = Path(path).expanduser()
    file = file / MODEL_FILE if file.is_dir() else file
    if not file.is_file():
        raise ModelError(f"there is no model at {file}; give a finished run's folder or its {MODEL_FILE}")
    return file


def read(file: Path) -> Stored | None:
    """What a model file holds, or None if the file is not one."""
    try:
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata() or {}
    except SafetensorError:
        return None
    if metadata.get("format") != FORMAT:
        return None
    if int(metadata["format_version"]) > FORMAT_VERSION:
        raise ModelError(
            f"{file} has model format {metadata['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade pacfno"
        )
    config = ModelConfig.model_validate_json(metadata["config"])
    return Stored(safetensors.torch.load_file(file), config, tuple(json.loads(metadata["classes"])))


def load(path: str | PathLike[str]) -> Model:
    """The model in a run folder or a model file, on the CPU and in eval mode. It needs no network."""
    file = model_file(path)
    stored = read(file)
    if stored is None:
        raise ModelError(f"{file} is not a whole pacfno model; give a run folder or its {MODEL_FILE}")
    with torch.random.fork_rng(devices=[]):
        model = create_model(stored.config, stored.classes, stored.tensors)
    model.load_state_dict(stored.tensors)
    return model.eval()
