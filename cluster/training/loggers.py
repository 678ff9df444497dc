"""Where a run's metrics go. Each logger writes a local file at once, so that a full disk is an error and no hang."""

import json
import time
from pathlib import Path
from typing import Any, Protocol

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import RecordWriter
from tensorboardX.summary import scalar

from cluster.config import keys
from cluster.runs import results

EVENT_FILES = "events.out.tfevents.*.pacfno"  # the ending tells ours from those of other programs

Line = dict[str, Any]


class Logger(Protocol):
    def log(self, *lines: Line) -> None: ...

    def close(self) -> None: ...


def scalars(line: Line) -> dict[str, float]:
    """A line's numbers, under names like `top1/32`."""
    flat = keys.flatten(line).items()
    return {key.replace(".", "/"): value for key, value in flat if key != "step" and isinstance(value, (int, float))}


def validation_curves(rows: list[results.Row]) -> Line:
    """What a validation adds to its step's line."""
    curves = {results.headline_key(rows[0]): {curve_name(row): results.headline(row) for row in rows}}
    losses = {curve_name(row): row["metrics"]["loss"] for row in rows if "loss" in row["metrics"]}
    return curves | ({"val_loss": losses} if losses else {})


def curve_name(row: results.Row) -> str:
    return "_".join(map(str, filter(None, (row["resolution"], row["corruption"]))))


class JsonLinesLogger:
    def __init__(self, file: Path) -> None:
        self.file = file.open("a")

    def log(self, *lines: Line) -> None:
        self.file.write(json_lines(lines))
        self.file.flush()

    def close(self) -> None:
        self.file.close()


def json_lines(lines: Any) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


class TensorBoardLogger:
    """tensorboardX's own writer has a thread and a queue, which fills for ever once that thread has failed."""

    def __init__(self, folder: Path) -> None:
        self.file = RecordWriter(str(folder / EVENT_FILES.replace("*", str(time.time_ns() // 10**6))))
        self._write(file_version="brain.Event:2")

    def log(self, *lines: Line) -> None:
        for line in lines:
            for key, value in scalars(line).items():
                self._write(step=line["step"], summary=scalar(key, value))
        self.file.flush()

    def _write(self, **fields: Any) -> None:
        self.file.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def close(self) -> None:
        self.file.close()
