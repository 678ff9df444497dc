"""The table of tasks. Training, evaluation and prediction know no more of a task than `Task` says."""

from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.tasks.base import Task
from cluster.tasks.classification import Classification
from cluster.tasks.detection import Detection
from cluster.tasks.recovery import Recovery
from cluster.tasks.voxels import VoxelClassification
from pacfno.config import ModelConfig
from pacfno.errors import suggestion
from pacfno.model import Model

# `model.task` names one. The default is the first for the model's kind of data.
TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "voxel_classification": VoxelClassification,
    "detection": Detection,
    "recovery": Recovery,
}


def default_task(kind: str) -> type[Task]:
    return next(task for task in TASKS.values() if task.kind == kind)


def find_task(config: ModelConfig) -> type[Task]:
    if config.task is None:
        return default_task(config.kind)
    fitting = [name for name, task in TASKS.items() if task.kind == config.kind]
    if config.task not in fitting:
        raise RunError(
            f"there is no task {config.task!r} for {config.kind}{suggestion(config.task, fitting)}; "
            f"set model.task to {' or '.join(fitting)}"
        )
    return TASKS[config.task]


def create_task(model: Model, teacher: Model | None, config: Config, context: Context) -> Task:
    return find_task(model.config)(model, teacher, config, context)
