"""The files of a run."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Any

from cluster.runs.lease import Lease
from data_shards import storage
from data_shards.errors import MissingFile

IDENTITY = "identity.json"
CONFIG = "config.yaml"
METRICS = "metrics.jsonl"
MODEL = "model.safetensors"
RESULTS = "results.json"
RESULTS_CSV = "results.csv"
PREDICTIONS = "predictions.csv"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
STUDY = "study.log"
TRIALS = "trials"
TRACKING = "tracking-id.txt"
OUTPUTS = {CONFIG, METRICS, MODEL, RESULTS, RESULTS_CSV, PREDICTIONS, REPORT, STUDY, "best.yaml", "trials.csv"}


@dataclass(frozen=True)
class RunFolder:
    """The output folder, local or on S3, of a training run, an evaluation or a sweep."""

    location: str
    lease: Lease | None = None

    def __truediv__(self, name: str) -> str:
        return storage.join(self.location, name)

    def subfolder(self, name: str) -> "RunFolder":
        return replace(self, location=self / name)

    def has(self, name: str) -> bool:
        return name in storage.sizes(self.location)

    def check_lease(self) -> None:
        if self.lease:
            self.lease.check()

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        with storage.writing(self / name) as file:
            yield file
            self.check_lease()  # as late as can be: the file appears when this block ends

    def write(self, name: str, content: bytes | str) -> None:
        with self.writing(name) as file:
            file.write(content.encode() if isinstance(content, str) else content)

    def remove(self, *names: str) -> None:
        for name in names:
            self.check_lease()
            storage.remove(self / name)

    def checkpoints(self) -> dict[int, str]:
        """Step -> name in this folder, oldest first."""
        found = (re.fullmatch(r"step-(\d{9})\.safetensors", name) for name in sorted(storage.sizes(self / CHECKPOINTS)))
        return {int(match[1]): f"{CHECKPOINTS}/{match[0]}" for match in found if match}

    def metrics(self) -> list[dict[str, Any]]:
        lines: list[dict[str, Any]] = []
        with suppress(MissingFile, ValueError):  # a killed run or a full disk may leave half a line
            lines.extend(map(json.loads, storage.read(self / METRICS).split(b"\n")[:-1]))
        return lines
