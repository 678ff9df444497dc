"""Rank 0's writing of a run's metrics and checkpoints, in the background and in order."""

import queue
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from fnmatch import filter as matching
from functools import partial
from pathlib import Path

from cluster.errors import RunError
from cluster.runs.folder import CHECKPOINTS, METRICS, RunFolder
from cluster.training import checkpoint
from cluster.training.loggers import EVENT_FILES, JsonLinesLogger, Line, Logger, TensorBoardLogger, json_lines
from data_shards import storage

UPLOAD_SECONDS = 30  # S3 cannot append, so the growing files are sent whole, this often


class RunWriter:
    """Starts from the `kept` lines, so that a step which is taken again is still recorded once.

    One thread does all, so a checkpoint never arrives before the metrics that lead up to it. If it fails, it writes
    no more, and the next call raises its error.
    """

    def __init__(self, folder: RunFolder, kept: list[Line], on_saved: Callable[[int], None]) -> None:
        self.folder, self.on_saved, self.remote = folder, on_saved, storage.is_remote(folder.location)
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.error: Exception | None = None
        self.room = threading.Semaphore()  # for one checkpoint that waits in memory
        self.uploaded = -float("inf")
        self.thread = threading.Thread(target=self._work, args=(kept,), daemon=True)
        self.thread.start()

    def log(self, line: Line) -> None:
        self._submit(partial(self._log, line))

    def save(self, state: checkpoint.Checkpoint, keep: int) -> None:
        """Holds training up only if checkpoints come faster than storage takes them."""
        while not self.room.acquire(timeout=0.1) and self.thread.is_alive():
            pass
        self._submit(partial(self._save, state, keep))

    def close(self, wait: bool = True) -> None:
        self.jobs.put(None)
        if wait:
            self.thread.join()
            self._raise_failure()

    def _submit(self, job: Callable[[], None]) -> None:
        self._raise_failure()
        self.jobs.put(job)

    def _raise_failure(self) -> None:
        if isinstance(self.error, OSError):
            raise RunError(f"cannot write {self.local}: {self.error.strerror}; mend that, and the same command resumes")
        if self.error:
            raise self.error

    def _work(self, kept: list[Line]) -> None:
        self.local = Path(tempfile.gettempdir() if self.remote else self.folder.location)
        try:
            with ExitStack() as files:
                self._open(kept, files)
                for job in iter(self.jobs.get, None):
                    job()
                self._upload()
        except Exception as error:
            self.error = error

    def _open(self, kept: list[Line], files: ExitStack) -> None:
        self.folder.write(METRICS, json_lines(kept))
        self.folder.remove(*matching(storage.sizes(self.folder.location), EVENT_FILES))
        storage.remove_unfinished(self.folder / CHECKPOINTS)
        if self.remote:
            self.local = Path(files.enter_context(tempfile.TemporaryDirectory(prefix="pacfno-")))
            (self.local / METRICS).write_text(json_lines(kept))
        board = files.enter_context(closing(TensorBoardLogger(self.local)))
        board.log(*kept)
        self.loggers: list[Logger] = [files.enter_context(closing(JsonLinesLogger(self.local / METRICS))), board]

    def _log(self, line: Line) -> None:
        if not self.remote:
            self.folder.check_lease()
        for logger in self.loggers:
            logger.log(line)
        if time.monotonic() - self.uploaded > UPLOAD_SECONDS:
            self._upload()

    def _save(self, state: checkpoint.Checkpoint, keep: int) -> None:
        self._upload()
        checkpoint.save(self.folder, state, keep)
        self.room.release()
        self.on_saved(state.step)

    def _upload(self) -> None:
        if self.remote:
            self.uploaded = time.monotonic()
            for file in self.local.iterdir():
                self.folder.write(file.name, file.read_bytes())
