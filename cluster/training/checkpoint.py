"""Checkpoints: one safetensors file each, written whole or not at all, with a checksum and no pickled code."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cluster.errors import RunError
from cluster.runs.folder import CHECKPOINTS, RunFolder
from data_shards import storage
from pacfno.errors import DamagedFile
from pacfno.saving import deserialise, serialise

FORMAT = "pacfno-checkpoint"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    """The schedule, the sample order and all randomness follow from the run's seed and `step`."""

    step: int  # steps taken
    stage: int
    state: dict[str, dict[str, Tensor]]
    validations: list[dict[str, Any]]


def snapshot(state: dict[str, dict[str, Tensor]]) -> dict[str, dict[str, Tensor]]:
    """A copy that training will not change while it is being written."""
    return {
        part: {
            key: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format) for key, tensor in tensors.items()
        }
        for part, tensors in state.items()
    }


def save(folder: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    tensors = {f"{part}:{key}": tensor for part, own in checkpoint.state.items() for key, tensor in own.items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "step": str(checkpoint.step),
        "stage": str(checkpoint.stage),
        "validations": json.dumps(checkpoint.validations),
    }
    folder.write(f"{CHECKPOINTS}/step-{checkpoint.step:09d}.safetensors", serialise(tensors, metadata))
    folder.remove(*list(folder.checkpoints().values())[:-keep])


def load(location: str) -> Checkpoint:
    with storage.fetched(location) as file:
        tensors, metadata = deserialise(file)
    if int(metadata.get("format_version", 0)) > FORMAT_VERSION:
        raise RunError(
            f"{location} has checkpoint format {metadata['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade pacfno"
        )
    state: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        part, _, key = name.partition(":")
        state.setdefault(part, {})[key] = tensor
    try:
        return Checkpoint(int(metadata["step"]), int(metadata["stage"]), state, json.loads(metadata["validations"]))
    except (KeyError, ValueError):
        raise DamagedFile(f"{location} is not a whole checkpoint") from None


def load_latest(folder: RunFolder) -> tuple[Checkpoint | None, list[str]]:
    """The newest whole checkpoint, and the names of the damaged ones after it."""
    damaged: list[str] = []
    for name in reversed(folder.checkpoints().values()):
        try:
            return load(folder / name), damaged
        except DamagedFile:
            damaged.append(name)
    return None, damaged
