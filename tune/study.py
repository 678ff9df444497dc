"""The sweep's memory: Optuna's study, kept in the output folder as an Optuna journal."""

import json
from typing import Any, NamedTuple

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import TrialState

from cluster.runs.folder import RunFolder
from data_shards import storage

JOURNAL = "study.log"
NAME = "sweep"
STATUS = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


class Outcome(NamedTuple):
    """A trial that has ended."""

    number: int
    status: str
    objective: float | None  # a pruned trial's is its last score
    values: dict[str, Any]
    progress: float  # the share of its steps that it took
    seconds: float
    cause: str


class Journal(BaseJournalBackend):
    """In the format of Optuna's JournalFileBackend, but written whole on `save`, since S3 cannot append."""

    def __init__(self, folder: RunFolder) -> None:
        self.location = folder / JOURNAL
        self.lines = storage.read(self.location).decode().splitlines() if folder.has(JOURNAL) else []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.lines[log_number_from:]]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.lines += map(json.dumps, logs)

    def save(self) -> None:
        storage.write(self.location, "".join(line + "\n" for line in self.lines))


def open_study(journal: Journal) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        storage=JournalStorage(journal), study_name=NAME, direction="maximize", load_if_exists=True
    )


def outcomes(study: optuna.Study) -> list[Outcome]:
    return [
        Outcome(
            trial.number,
            STATUS[trial.state],
            trial.value,
            trial.user_attrs["values"],
            trial.user_attrs.get("progress", 0.0),
            trial.user_attrs.get("seconds", 0.0),
            trial.user_attrs.get("cause", ""),
        )
        for trial in study.get_trials(deepcopy=False, states=tuple(STATUS))
    ]
