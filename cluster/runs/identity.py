"""What decides a run's result, and the rule that a folder holds one run only."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cluster.config import keys
from cluster.config.training import Config, ignored_keys, is_operational
from cluster.errors import RunError
from cluster.runs.folder import CHECKPOINTS, IDENTITY, MODEL, OUTPUTS, RESULTS, STUDY, TRIALS, RunFolder
from cluster.runs.lease import hold_lease
from cluster.runs.teacher import named_teacher
from data_shards import storage
from data_shards.errors import MissingFile
from data_shards.manifest import ShardSet, Sizes
from pacfno.pretrained import Weights

WEIGHTS = "starting_weights"  # a digest of the content that these keys name:
WEIGHT_PATHS = frozenset({"model.pretrained", "model.sr"})


@dataclass(frozen=True)
class Identity:
    values: dict[str, Any]  # the content of identity.json
    defaults: dict[str, Any]  # stand for keys that are newer than a folder
    ignored: frozenset[str] = frozenset()  # keys that do nothing in this run

    def changes(self, stored: Mapping[str, Any]) -> list[str]:
        """How a stored run differs. Weights compare by content, or by path if that is all that was stored."""
        skipped = self.ignored | (WEIGHT_PATHS if WEIGHTS in stored else {WEIGHTS})
        stored, values = {**self.defaults, **stored}, json.loads(json.dumps(self.values))
        return [
            "the content of model.pretrained or model.sr has changed"
            if key == WEIGHTS
            else f"{key} was {stored.get(key)}, now {value}"
            for key, value in values.items()
            if key not in skipped and stored.get(key) != value
        ]

    def digest(self) -> str:
        """Of the values that differ from the defaults, so that a new key renames no folder."""
        named = {key: value for key, value in self.values.items() if value != self.defaults.get(key)}
        named = {key: value for key, value in named.items() if key not in WEIGHT_PATHS}
        return hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:8]


def training_identity(config: Config, shards: ShardSet, *weights: Weights | None, **more: Any) -> Identity:
    """A sweep has several `weights`."""
    values = keys.values_of(config) | {"native_sizes": bool(training_sizes(config, shards))}
    if config.group_by_aspect and not getattr(shards.manifest.splits.get("train"), "sources", None):
        values["group_by_aspect"] = False  # shards of formats 1 and 2 record no sizes
    deciding = {key: value for key, value in values.items() if not is_operational(key)}
    if config.selects:  # these say among which steps it chooses
        deciding |= {key: values[key] for key in ("validate_every", "curve_points")}
    if teacher := named_teacher(config):
        deciding["teacher"] = _weights_digest(teacher)
    digests = sorted({_weights_digest(own) for own in weights if own})
    identity = {"command": "train", "data": shards.identity, WEIGHTS: digests, **deciding, **more}
    return Identity(identity, keys.values_of(Config()), frozenset(ignored_keys(values)))


def training_sizes(config: Config, shards: ShardSet) -> Sizes | None:
    """For `native_sizes`. Shards of formats 1 and 2 record none, so a run on them goes on as it began."""
    train = shards.manifest.splits.get("train")
    return train.sources.short_side if config.native_sizes and train and train.sources else None


def content_digest(description: str, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256(description.encode())
    for tensor in tensors:
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def _weights_digest(weights: Weights) -> str:
    tensors = dict(sorted((weights.tensors | weights.upscalers).items()))
    trained_as = weights.config.model_dump(mode="json", exclude_defaults=True)
    return content_digest(json.dumps([list(tensors), weights.classes, trained_as], sort_keys=True), tensors.values())


def choose_folder(out: str | None, kind: str, name: str, identity: Identity) -> RunFolder:
    """`out`, or the folder under PACFNO_STORAGE that holds this run, or a new one there."""
    location = storage.absolute(out or _stored_folder(storage.home(kind), name.replace("/", "-"), identity))
    if "/runtime_resources/working_dir_files/" in location:
        raise RunError(
            f"{out or location} lies in the job's working folder, which Ray deletes; "
            "give --out an absolute path or an s3:// URL"
        )
    return RunFolder(location)


def _stored_folder(parent: str, name: str, identity: Identity) -> str:
    """A folder is known by its identity.json, whatever digest its name has."""
    own = f"{name}-{identity.digest()}"
    present = [other for other in storage.folders(parent) if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{8}}", other)]
    for other in [] if own in present else present:
        stored = stored_identity(RunFolder(storage.join(parent, other)))
        if stored and not identity.changes(stored):
            return storage.join(parent, other)
    return storage.join(parent, own)


@contextmanager
def leased(folder: RunFolder, identity: Identity, note: Callable[[str], None]) -> Iterator[RunFolder]:
    """Make the folder this run's, and keep other commands out of it meanwhile."""
    _check_claim(folder, identity)  # so that a refusal leaves no trace
    with hold_lease(folder.location, note) as lease:
        folder = replace(folder, lease=lease)
        claim(folder, identity)
        yield folder


def began_on(folder: RunFolder, shards: ShardSet) -> bool:
    """Whether the folder holds work that was done on these shards."""
    has_work = folder.checkpoints() or {MODEL, RESULTS, STUDY} & set(storage.sizes(folder.location))
    return bool(has_work) and (stored_identity(folder) or {}).get("data") == shards.identity


def claim(folder: RunFolder, identity: Identity) -> None:
    _check_claim(folder, identity)
    folder.write(IDENTITY, json.dumps(identity.values, indent=1))


def _check_claim(folder: RunFolder, identity: Identity) -> None:
    """Refuse a folder that holds another's work. An attempt that left nothing of worth does not count."""
    present, stored = set(storage.sizes(folder.location)), stored_identity(folder)
    present |= {CHECKPOINTS} if folder.checkpoints() else set()
    present |= {TRIALS} if identity.values["command"] == "sweep" and storage.folders(folder / TRIALS) else set()
    if not stored:
        if clashes := present & {*OUTPUTS, IDENTITY, CHECKPOINTS, TRIALS}:
            raise RunError(
                f"{folder.location} holds a {min(clashes)} that this run would overwrite; choose another --out"
            )
        return
    changes, foreign = identity.changes(stored), stored["command"] != identity.values["command"]
    if foreign or (changes and present & {MODEL, RESULTS, STUDY, CHECKPOINTS}):
        listed = f"it is from `pacfno {stored['command']}`" if foreign else "; ".join(changes)
        raise RunError(f"{folder.location} holds another run ({listed}); restore those values, or choose another --out")


def stored_identity(folder: RunFolder) -> dict[str, Any] | None:
    try:
        stored = json.loads(storage.read(folder / IDENTITY))
    except (MissingFile, ValueError):
        return None
    return stored if isinstance(stored, dict) and "command" in stored else None
