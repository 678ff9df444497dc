"""What a model was trained on: by its own record or, where it has none, by its run folder."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np

from cluster.config.training import Config
from cluster.config.yaml_files import read_yaml
from cluster.errors import RunError
from cluster.runs.folder import CONFIG, MODEL, RunFolder
from cluster.runs.identity import stored_identity
from cluster.runs.models import is_stored, local_copy, split_hints
from data_shards import storage
from data_shards.errors import DataError
from data_shards.manifest import ShardSet
from pacfno import saving


class RunData(NamedTuple):
    location: str | None  # what the run was given as --data
    shards: ShardSet | None  # if they can still be found


def inherited_digests(config: Config) -> np.ndarray:
    """Of the images that the runs named by `model.pretrained` and `teacher` were trained on."""
    digests = np.empty(0, np.uint64)
    teacher = split_hints(config.teacher)[0] if config.teacher and is_stored(config.teacher) else None
    for name in (config.model.pretrained, teacher):
        if isinstance(name, str):
            with local_copy(name) as path:
                found = saving.trained_on(saving.model_file(path))
            digests = digests if found is None else np.union1d(digests, found)
    return digests


def training_digests(shards: ShardSet, holdout: float, inherited: np.ndarray) -> np.ndarray | None:
    """None for a set in format 1 or 2."""
    if (sources := shards.sources("train")) is None:
        return None
    used = ~shards.held_out("train", holdout) if holdout else slice(None)
    return np.union1d(sources["digest"][used], inherited)


def run_folder(model: str) -> RunFolder:
    return RunFolder(storage.absolute(model).removesuffix(f"/{MODEL}"))


def run_data(folder: RunFolder, evaluated: ShardSet) -> RunData:
    """The set that identity.json names may be the one at hand, the run's own, or a cached copy."""
    identity, location = (stored_identity(folder) or {}).get("data"), None
    for name in (CONFIG, "best.yaml"):
        with suppress(DataError, RunError):
            location = location or str(read_yaml(folder / name).get("data", "")) or None
    cache = storage.home("shards")
    for place in [evaluated.location, location, *(storage.join(cache, own) for own in storage.folders(cache))]:
        with suppress(DataError):
            if identity and place and (shards := ShardSet(place)).identity == identity:
                return RunData(location, shards)
    return RunData(location, None)
