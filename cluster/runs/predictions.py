"""`predictions.csv`: a line for each image under each condition. Lines wait on disk, not in memory."""

import csv
import io
import os
import tempfile
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from shutil import copyfileobj
from typing import IO, Any

import numpy as np

from cluster.errors import RunError
from cluster.runs.folder import PREDICTIONS, RunFolder
from cluster.runs.results import Row, as_text
from data_shards import storage

COLUMNS = ("file", "model", "resolution", "corruption", "label", "predicted", "probability", "severity", "attack")
# A classifier's answer for one sample. Logits that are not finite predict NO_CLASS.
OUTCOME = np.dtype([("position", "<i4"), ("label", "<i4"), ("predicted", "<i4"), ("probability", "<f4")])
NO_CLASS = -1
LINES_AT_ONCE = 8192
COPY_BYTES = 8 << 20


class Spool(ExitStack):
    """One temporary file, in which all the scorers of a pass put their outcomes aside."""

    file: IO[bytes] | None = None

    def put(self, outcomes: np.ndarray) -> slice:
        self.file = self.file or self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
        start = self.file.seek(0, os.SEEK_END)
        return slice(start, start + self.file.write(outcomes.tobytes()))

    def get(self, place: slice) -> np.ndarray:
        assert self.file is not None
        self.file.seek(place.start)
        return np.frombuffer(self.file.read(place.stop - place.start), OUTCOME)


class PredictionLog:
    """Rank 0's copy of the file. It reaches the run folder only whole, after a finished pass."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = np.array([*map(as_text, classes), ""], dtype=object)  # the last is NO_CLASS
        self.file, self.crc32 = tempfile.TemporaryFile(), 0  # noqa: SIM115 (see close)

    def close(self) -> None:
        self.file.close()

    def resume(self, folder: RunFolder, stamp: dict[str, int]) -> None:
        """Take over the lines that `publish` gave `stamp` for. Later ones are of a pass whose rows were never saved."""
        for start in range(0, stamp["bytes"], COPY_BYTES):
            self._append(storage.read(folder / PREDICTIONS, start, min(COPY_BYTES, stamp["bytes"] - start)))
        if self._stamp() != stamp:
            raise RunError(f"{folder / PREDICTIONS} has been changed; move it away, or choose another --out")

    def add(self, row: Row, outcomes: np.ndarray, files: Sequence[str]) -> None:
        if not self.file.tell():
            self._write([COLUMNS])
        model, resolution, corruption, severity, attack = (
            as_text(row[key]) for key in ("model", "resolution", "corruption", "severity", "attack")
        )
        for start in range(0, len(outcomes), LINES_AT_ONCE):
            part = outcomes[start : start + LINES_AT_ONCE]
            columns = (
                part["position"],
                self.classes[part["label"]],
                self.classes[part["predicted"]],
                part["probability"],
            )
            self._write(
                (as_text(files[at]), model, resolution, corruption, label, predicted, f"{chance:.4f}", severity, attack)
                for at, label, predicted, chance in zip(*(column.tolist() for column in columns), strict=True)
            )

    def publish(self, folder: RunFolder) -> dict[str, int] | None:
        """Gives the file's length and checksum, or None if there is nothing to write."""
        if not self.file.tell():
            return None
        self.file.seek(0)
        with folder.writing(PREDICTIONS) as file:
            copyfileobj(self.file, file, COPY_BYTES)
        return self._stamp()

    def _write(self, lines: Any) -> None:
        csv.writer(text := io.StringIO()).writerows(lines)
        self._append(text.getvalue().encode(errors="replace"))

    def _append(self, content: bytes) -> None:
        self.file.write(content)
        self.crc32 = zlib.crc32(content, self.crc32)

    def _stamp(self) -> dict[str, int]:
        return {"bytes": self.file.tell(), "crc32": self.crc32}
