"""Weights & Biases and MLflow as loggers. Each is set up by its own environment variables, and may raise or hang."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Protocol

from cluster.training.loggers import Line, Logger, scalars
from data_shards import storage

PROJECT = "pacfno"

Outcome = Literal["finished", "stopped", "failed"]


class Record(NamedTuple):
    """What a tracker is told of a run."""

    id: str  # the same each time that the run is resumed
    name: str
    folder: str
    config: dict[str, Any]
    group: str | None  # the folder of the sweep that it is a trial of


class Tracker(Logger, Protocol):
    last_step: int  # that the record had when it was opened, or -1
    address: str

    def summarise(self, results: dict[str, float]) -> None: ...

    def close(self, outcome: Outcome = "finished") -> None: ...


class WandbLogger:
    def __init__(self, record: Record) -> None:
        import wandb

        settings = wandb.setup().settings
        offline = settings.mode in ("offline", "dryrun", "disabled")
        if not (offline or settings.api_key or settings.identity_token_file or _in_netrc(settings.base_url)):
            raise PermissionError("not logged in; run `wandb login`, or set WANDB_API_KEY")  # or it would prompt
        self.run = wandb.init(
            project=settings.project or PROJECT,
            id=record.id,
            name=record.name,
            group=_last_part(record.group) if record.group else None,
            dir=None if "WANDB_DIR" in os.environ or storage.is_remote(record.folder) else record.folder,
            resume=None if offline else "allow",
            reinit="create_new",  # beside the caller's own run, or another trial's
            settings=wandb.Settings(console="off", silent=True),
        )
        self.run.config.update(record.config, allow_val_change=True)
        self.last_step, self.address = self.run.step - 1, self.run.url or self.run.settings.sync_dir

    def log(self, *lines: Line) -> None:
        for line in lines:
            self.run.log(scalars(line), step=line["step"], commit=True)

    def summarise(self, results: dict[str, float]) -> None:
        self.run.summary.update(results)

    def close(self, outcome: Outcome = "finished") -> None:
        self.run.finish(exit_code={"finished": 0, "failed": 1, "stopped": 255}[outcome])


def _in_netrc(url: str) -> bool:
    from requests.utils import get_netrc_auth  # type: ignore[import-untyped, unused-ignore]

    return get_netrc_auth(url) is not None


class MlflowLogger:
    """Through a client of its own, so that a run which the caller has started stays the active one."""

    def __init__(self, record: Record) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # its own seven take minutes to fail
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        import mlflow
        from mlflow.entities import Param

        self.client = mlflow.MlflowClient()
        self.experiment = os.environ.get("MLFLOW_EXPERIMENT_ID") or self._experiment()
        tags = {"pacfno.folder": record.folder}
        if record.group:
            parent = self._run("pacfno.sweep", record.group, _last_part(record.group), {})
            self.client.set_terminated(parent.info.run_id)  # it only holds the trials
            tags["mlflow.parentRunId"] = parent.info.run_id
        run = self._run("pacfno.id", record.id, record.name, tags)
        self.id, self.last_step = run.info.run_id, int(run.data.tags.get("pacfno.step", -1))
        self.address = f"run {self.id} at {self.client.tracking_uri.rpartition('@')[2]}"  # without a password
        self.client.update_run(self.id, "RUNNING")
        # A parameter cannot be changed, and `workers` and the like may differ on resuming.
        new = [Param(key, str(value)) for key, value in record.config.items() if key not in run.data.params]
        self.client.log_batch(self.id, params=new)

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        if found := self.client.get_experiment_by_name(name):
            return str(found.experiment_id)
        try:
            return self.client.create_experiment(name)
        except MlflowException:
            if found := self.client.get_experiment_by_name(name):  # another trial came first
                return str(found.experiment_id)
            raise

    def _run(self, tag: str, value: str, name: str, tags: dict[str, str]) -> Any:
        """The run with a tag, made if there is none. Of two that are made at once, both makers keep the first."""
        value = value.replace("'", "")

        def oldest() -> list[Any]:
            return self.client.search_runs([self.experiment], f"tags.`{tag}` = '{value}'", order_by=["start_time"])[:1]

        if found := oldest():
            return found[0]
        made = self.client.create_run(self.experiment, tags=tags | {tag: value}, run_name=name)
        (first,) = oldest() or [made]
        if first.info.run_id != made.info.run_id:
            with suppress(Exception):
                self.client.delete_run(made.info.run_id)
        return first

    def log(self, *lines: Line) -> None:
        from mlflow.entities import RunTag

        metrics = [metric for line in lines for metric in _metrics(scalars(line), line["step"])]
        self.client.log_batch(self.id, metrics, tags=[RunTag("pacfno.step", str(lines[-1]["step"]))])

    def summarise(self, results: dict[str, float]) -> None:
        known = self.client.get_run(self.id).data.metrics
        self.client.log_batch(self.id, _metrics({k: v for k, v in results.items() if known.get(k) != v}, 0))

    def close(self, outcome: Outcome = "finished") -> None:
        self.client.set_terminated(self.id, {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}[outcome])


def _metrics(values: dict[str, float], step: int) -> list[Any]:
    from mlflow.entities import Metric

    return [Metric(key, value, int(1000 * time.time()), step) for key, value in values.items()]


def _last_part(location: str) -> str:
    return location.rstrip("/").rpartition("/")[2]


# Each name is also that of the module, and of the extra that installs it.
TRACKERS: dict[str, Callable[[Record], Tracker]] = {"wandb": WandbLogger, "mlflow": MlflowLogger}
