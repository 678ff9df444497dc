"""Checkpoints: one safetensors file each, written whole or not at all, with no pickled code."""

import json
import re
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from cluster.errors import RunError
from data_shards import storage
from pacfno.saving import serialise

FORMAT = "pacfno-checkpoint"
FORMAT_VERSION = 1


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


def save(folder: str, checkpoint: Checkpoint, keep: int) -> None:
    tensors = {f"{part}:{key}": tensor for part, own in checkpoint.state.items() for key, tensor in own.items()}
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "step": str(checkpoint.step),
        "stage": str(checkpoint.stage),
        "validations": json.dumps(checkpoint.validations),
    }
    storage.write(storage.join(folder, f"step-{checkpoint.step:09d}.safetensors"), serialise(tensors, metadata))
    for old in listed(folder)[:-keep]:
        storage.remove(old)


def listed(folder: str) -> list[str]:
    """The checkpoints in a folder, oldest first."""
    names = [name for name in storage.sizes(folder) if re.fullmatch(r"step-\d{9}\.safetensors", name)]
    return [storage.join(folder, name) for name in sorted(names)]


def load(location: str) -> Checkpoint:
    state: dict[str, dict[str, Tensor]] = {}
    try:
        with storage.fetched(location) as file, safe_open(file, "pt") as opened:
            metadata = opened.metadata()
            if int(metadata["format_version"]) > FORMAT_VERSION:
                raise RunError(
                    f"{location} has checkpoint format {metadata['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}; upgrade pacfno"
                )
            for name in opened.keys():  # noqa: SIM118 (it is no mapping)
                part, _, key = name.partition(":")
                state.setdefault(part, {})[key] = opened.get_tensor(name).clone()
    except SafetensorError:
        raise RunError(f"the checkpoint {location} is damaged; delete it to go on from the one before") from None
    return Checkpoint(int(metadata["step"]), int(metadata["stage"]), state, json.loads(metadata["validations"]))
