"""The model file: safetensors, with all that rebuilds the model in its metadata."""

import base64
import json
import zlib
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, Field, Json, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pacfno.config import ModelConfig
from pacfno.creation import create_model, weight_shapes
from pacfno.errors import DamagedFile, ModelError
from pacfno.hub import WEIGHT_FILES
from pacfno.model import Model
from pacfno.parts import check_trusted
from pacfno.preprocessing import Preprocessing

MODEL_FILE = "model.safetensors"
FORMAT = "pacfno-model"
FORMAT_VERSION = 3
CHECKSUM = "crc32"
MAX_CLASSES = 2**20
MAX_DIGESTS = 8_000_000  # safetensors allows a header 100 MB
NEWER_KEYS = ("task",)  # stored only when set, since releases that lack a key refuse a file that has it


class Stored(NamedTuple):
    tensors: dict[str, Tensor]
    config: ModelConfig
    classes: tuple[str, ...]
    white_level: float | None = None
    preprocessing: Preprocessing = Preprocessing()
    seen_corruptions: tuple[str, ...] = ()


class _Metadata(BaseModel):
    format_version: int
    config: Json[ModelConfig]
    classes: Json[Annotated[list[str], Field(min_length=1, max_length=MAX_CLASSES, fail_fast=True)]]
    white_level: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    preprocessing: Json[Preprocessing] = Preprocessing()
    seen_corruptions: Annotated[str, Field(pattern=r"^[a-z_ ]{0,1000}$")] = ""


def serialise(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    """The content of a safetensors file, with a checksum of the tensors and the metadata."""
    # safetensors takes only contiguous tensors, and ours are channels-last.
    plain = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
    return safetensors.torch.save(plain, {**metadata, CHECKSUM: _checksum(plain, metadata)})


def deserialise(file: str | PathLike[str]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of a safetensors file, verified if it has a checksum. They outlive the file."""
    try:
        with safe_open(file, "pt") as opened:
            metadata, keys = opened.metadata() or {}, opened.keys()
            tensors = {key: opened.get_tensor(key).clone() for key in keys}
    except SafetensorError:
        raise DamagedFile(f"{file} is damaged: it is not a whole safetensors file; copy it again") from None
    if (stored := metadata.pop(CHECKSUM, None)) is not None and stored != _checksum(tensors, metadata):
        raise DamagedFile(f"{file} is damaged: its content does not match its checksum; copy it again")
    return tensors, metadata


def _checksum(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    layout = {key: [str(tensor.dtype), *tensor.shape] for key, tensor in tensors.items()}
    value = zlib.crc32(json.dumps([dict(metadata), layout], sort_keys=True).encode())
    for key in sorted(tensors):
        if tensors[key].numel():
            value = zlib.crc32(tensors[key].flatten().view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


def to_bytes(model: Model) -> bytes:
    """The content of a model file."""
    # `pretrained` may be a path on the author's machine, which a published model should not carry.
    config = model.config.model_copy(update={"pretrained": bool(model.config.pretrained)})
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "config": config.model_dump_json(exclude={key for key in NEWER_KEYS if getattr(config, key) is None}),
        "classes": json.dumps(model.classes),
    }
    if model.preprocessing == Preprocessing():
        metadata["format_version"] = "2"  # earlier releases read it rightly
    else:
        metadata["preprocessing"] = model.preprocessing.model_dump_json()
    if model.seen_corruptions:
        metadata["seen_corruptions"] = " ".join(model.seen_corruptions)
    if model.white_level:
        metadata["white_level"] = str(model.white_level)
    if model.trained_on is not None and len(model.trained_on) <= MAX_DIGESTS:
        metadata["trained_on"] = base64.b64encode(model.trained_on.astype("<u8").tobytes()).decode()
    return serialise(model.state_dict(), metadata)


def trained_on(file: Path) -> np.ndarray | None:
    """The digests of a model's training files, if it records them."""
    try:
        text = _header(file).get("trained_on")
        return None if text is None else np.frombuffer(base64.b64decode(text, validate=True), "<u8")
    except ValueError:
        raise ModelError(f"{file} has invalid metadata (trained_on); copy it again") from None


def model_file(path: str | PathLike[str]) -> Path:
    """The file that a run folder, or a file's own name, stands for."""
    file = Path(path).expanduser()
    if file.is_dir():  # timm's folders are like ours
        file = next((file / name for name in WEIGHT_FILES if (file / name).is_file()), file / MODEL_FILE)
    if not file.is_file():
        raise ModelError(f"there is no model at {file}; give a finished run's folder or its {MODEL_FILE}")
    return file


def is_model(file: Path) -> bool:
    return _header(file).get("format") == FORMAT


def read(file: Path, trust_code: bool = False) -> Stored | None:
    """What a model file holds, or None if the file is not one."""
    if not is_model(file):
        return None
    version = _header(file).get("format_version", "")[:9]
    if version.isdecimal() and int(version) > FORMAT_VERSION:  # its checksum, too, may be of another kind
        raise ModelError(
            f"{file} has model format {version}, and this release reads up to {FORMAT_VERSION}; upgrade pacfno"
        )
    tensors, metadata = deserialise(file)
    try:
        described = _Metadata.model_validate(metadata)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise ModelError(f"{file} has invalid metadata ({cause!r:.200}); copy it again, or upgrade pacfno") from None
    classes, seen = tuple(described.classes), tuple(described.seen_corruptions.split())
    stored = Stored(tensors, described.config, classes, described.white_level, described.preprocessing, seen)
    if not trust_code:
        check_trusted(file, stored.config.parts)
    _check_shapes(file, stored)
    return stored


def _header(file: Path) -> dict[str, str]:
    try:
        with safe_open(file, "pt") as opened:
            return opened.metadata() or {}
    except SafetensorError:
        return {}


def _check_shapes(file: Path, stored: Stored) -> None:
    """Before any weight is allocated, so that a small file cannot ask for a huge model."""
    try:
        shapes = weight_shapes(stored.config, stored.classes)
    except (ModelError, AssertionError) as error:  # architectures assert what sizes they take
        raise ModelError(f"{file} describes a model that cannot be built: {error}") from None
    for key, shape in shapes.items():
        if key not in stored.tensors or stored.tensors[key].shape != shape:
            raise ModelError(f"{file} does not hold the model that it describes ({key} differs); copy it again")


def load(path: str | PathLike[str], trust_code: bool = False) -> Model:
    """The model in a run folder or a model file, on the CPU and in eval mode. It needs no network.

    `trust_code` lets the file import the user's own backbone or front that it names.
    """
    file = model_file(path)
    stored = read(file, trust_code)
    if stored is None:
        raise DamagedFile(
            f"{file} is not a whole pacfno model; give a run folder or its {MODEL_FILE}, or use `pacfno.from_weights`"
        )
    with torch.random.fork_rng(devices=[]):
        model = create_model(stored.config, stored.classes, stored.tensors)
    try:
        model.load_state_dict(stored.tensors)
    except RuntimeError:
        raise ModelError(f"{file} does not hold the model that it describes; copy it again") from None
    model.white_level, model.trained_on = stored.white_level, trained_on(file)
    model.preprocessing, model.seen_corruptions = stored.preprocessing, stored.seen_corruptions
    return model.eval()
