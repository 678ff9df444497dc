"""Context 0's writing of a run: metrics, TensorBoard events and checkpoints, without stalling the steps."""

import json
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tensorboardX import SummaryWriter

from cluster.config import keys
from cluster.runs.folder import CHECKPOINTS, METRICS, RunFolder
from cluster.training import checkpoint as checkpoints
from data_shards import storage

EVENTS = "events.out.tfevents."
UPLOAD_SECONDS = 30  # S3 cannot append, so the growing files are sent whole, this often


class Recorder:
    """Starts from the lines up to `step`, so that a step which is taken again is still recorded once."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self.folder = folder
        kept = [line for line in folder.metrics() if line["step"] <= step]
        text = "".join(json.dumps(line) + "\n" for line in kept)
        storage.write(folder / METRICS, text)
        storage.remove_unfinished(folder / CHECKPOINTS)
        for name in storage.sizes(folder.location):
            if name.startswith(EVENTS):
                storage.remove(folder / name)
        self.staging = tempfile.TemporaryDirectory(prefix="pacfno-") if storage.is_remote(folder.location) else None
        self.local = Path(self.staging.name if self.staging else folder.location)
        if self.staging:
            (self.local / METRICS).write_text(text)
        self.board = SummaryWriter(str(self.local), flush_secs=10)
        for line in kept:
            self._plot(line)
        # One thread, so that a checkpoint never arrives before the metrics that lead up to it.
        self.writer = ThreadPoolExecutor(1)
        self.pending: list[Future[None]] = []
        self.uploaded = -float("inf")

    def log(self, line: dict[str, Any]) -> None:
        with (self.local / METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")
        self._plot(line)
        if all(write.done() for write in self.pending):
            self.wait()
            if time.monotonic() - self.uploaded > UPLOAD_SECONDS:
                self._upload()

    def save(self, checkpoint: checkpoints.Checkpoint, keep: int) -> None:
        self.wait()  # holds training up only if checkpoints come faster than storage takes them
        self._upload()
        self.pending.append(self.writer.submit(self._save, checkpoint, keep, list(self.pending)))

    def wait(self) -> None:
        """Finish the writes under way. One that failed raises here."""
        while self.pending:
            self.pending.pop(0).result()

    def close(self) -> None:
        self.board.close()
        self._upload()
        self.wait()
        self.writer.shutdown()
        if self.staging:
            self.staging.cleanup()

    def _save(self, checkpoint: checkpoints.Checkpoint, keep: int, after: list[Future[None]]) -> None:
        for upload in after:
            upload.result()
        checkpoints.save(self.folder / CHECKPOINTS, checkpoint, keep)

    def _plot(self, line: dict[str, Any]) -> None:
        for key, value in keys.flatten(line).items():
            if key != "step" and not isinstance(value, str):
                self.board.add_scalar(key.replace(".", "/"), value, line["step"])

    def _upload(self) -> None:
        if self.staging:
            self.uploaded = time.monotonic()
            for file in self.local.iterdir():
                self.pending.append(self.writer.submit(storage.write, self.folder / file.name, file.read_bytes()))
