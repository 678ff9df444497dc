"""The files of a run, and the rule that a folder holds one run only."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cluster.config import keys
from cluster.config.training import Config, is_operational
from cluster.errors import RunError
from cluster.evaluation.config import EvaluationConfig
from data_shards import storage
from data_shards.errors import MissingFile

IDENTITY = "identity.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
MODEL = "model.safetensors"
RESULTS = "results.json"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
OUTPUTS = {CONFIG, METRICS, MODEL, RESULTS, REPORT, "results.csv", "best.yaml", "trials.csv"}


@dataclass(frozen=True)
class RunFolder:
    """The output folder, local or on S3, of a training run, an evaluation or a sweep."""

    location: str

    def __truediv__(self, name: str) -> str:
        return storage.join(self.location, name)

    def has(self, name: str) -> bool:
        return name in storage.sizes(self.location)

    def claim(self, identity: Mapping[str, Any], has_progress: bool, defaults: Mapping[str, Any] = {}) -> None:
        """Make the folder this run's, or refuse if it holds another's work.

        An attempt that left nothing of worth does not count. `defaults` stands for keys newer than the folder.
        """
        identity = json.loads(json.dumps(identity))
        present = {name for name in storage.sizes(self.location) if not name.startswith(".")}
        if IDENTITY in present:
            stored = {**defaults, **json.loads(storage.read(self / IDENTITY))}
            changes = [
                f"{key} was {stored.get(key)}, now {value}"
                for key, value in identity.items()
                if stored.get(key) != value
            ]
            foreign = stored.get("command") != identity.get("command")
            if changes and (has_progress or foreign):
                listed = f"it is from `pacfno {stored.get('command')}`" if foreign else "; ".join(changes)
                raise RunError(
                    f"{self.location} holds another run ({listed}); restore those values, or choose another --out"
                )
        elif clashes := present & OUTPUTS:
            raise RunError(
                f"{self.location} holds a {min(clashes)} that this run would overwrite; choose another --out"
            )
        storage.write(self / IDENTITY, json.dumps(identity, indent=1))

    def metrics(self) -> list[dict[str, Any]]:
        try:
            text = storage.read(self / METRICS).decode()
        except MissingFile:
            return []
        return [json.loads(line) for line in text.split("\n")[:-1]]  # a killed run may leave half a line


def training_identity(config: Config, data_identity: str) -> dict[str, Any]:
    """What decides a run's result."""
    values = {key: value for key, value in keys.values_of(config).items() if not is_operational(key)}
    return {"command": "train", "data": data_identity, **values}


def choose_folder(config: Config | EvaluationConfig, kind: str, name: str, identity: Mapping[str, Any]) -> RunFolder:
    """`config.out`, or a folder under PACFNO_STORAGE that the same command finds again."""
    if (out := config.out) is None:
        defaults = keys.values_of(type(config)())
        named = {key: value for key, value in identity.items() if key not in defaults or value != defaults[key]}
        digest = hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:8]
        out = storage.home(kind, f"{name.replace('/', '-')}-{digest}")
    location = storage.absolute(out)
    if "/runtime_resources/working_dir_files/" in location:
        raise RunError(
            f"{out} lies in the job's working folder, which Ray deletes; give --out an absolute path or an s3:// URL"
        )
    return RunFolder(location)
