"""The sweep's memory: Optuna's study, kept in the output folder as an Optuna journal."""

import json
from typing import Any, NamedTuple

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import TrialState

from cluster.runs.folder import STUDY, RunFolder
from data_shards import storage

NAME = "sweep"
STATUS = {TrialState.COMPLETE: "complete", TrialState.PRUNED: "pruned", TrialState.FAIL: "failed"}


class Outcome(NamedTuple):
    """A trial that has ended."""

    number: int
    status: str
    objective: float | None  # a pruned trial's is its last score
    values: dict[str, Any]
    progress: float  # the fraction of its steps that it took
    seconds: float
    cause: str
    score: float | None = None  # the objective before cost is weighed
    accuracy: float | None = None  # top-1 or AP, in the objective's rows
    cost: float | None = None
    start: str | None = None  # the recovered backbone that it began from, in the sweep's folder

    @property
    def is_complete(self) -> bool:
        return self.status == "complete"


class Journal(BaseJournalBackend):
    """In the format of Optuna's JournalFileBackend, but written whole on `save`, since S3 cannot append."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.lines = storage.read(folder / STUDY).decode().splitlines() if folder.has(STUDY) else []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.lines[log_number_from:]]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.lines += map(json.dumps, logs)

    def save(self) -> None:
        self.folder.write(STUDY, "".join(line + "\n" for line in self.lines))


def open_study(journal: Journal) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(
        storage=JournalStorage(journal), study_name=NAME, direction="maximize", load_if_exists=True
    )


def reopen(study: optuna.Study, journal: Journal, number: int) -> optuna.Trial:
    """A trial that was still running when an earlier attempt ended."""
    stored = JournalStorage(journal)
    return optuna.Trial(
        study, stored.get_trial_id_from_study_id_trial_number(stored.get_study_id_from_name(NAME), number)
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
            *map(trial.user_attrs.get, ("score", "accuracy", "cost", "start")),
        )
        for trial in study.get_trials(deepcopy=False, states=tuple(STATUS))
    ]
