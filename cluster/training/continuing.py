"""What to do for more epochs of a finished run. Its schedule has run down, so a new run starts from its model."""

import shlex
from collections.abc import Callable
from dataclasses import replace

from cluster.errors import RunError
from cluster.runs.folder import CONFIG, MODEL, RunFolder
from cluster.runs.identity import stored_identity
from cluster.training.plan import TrainingPlan, model_name
from data_shards import storage

STAGES = ("stage1", "stage2")


def check_more_epochs(plan: TrainingPlan, note: Callable[[str], None]) -> None:
    """Refuses if the run's own folder is the finished one. A new run only mentions one that it could go on from."""
    if command := _continuation(plan, plan.folder):
        raise RunError(f"{plan.folder.location} is finished, with fewer epochs; to go on from it, run: {command}")
    if plan.config.out or stored_identity(plan.folder):
        return
    parent, name = storage.home("runs"), model_name(plan.config)
    for other in (own for own in storage.folders(parent) if own.startswith(f"{name}-")):
        if command := _continuation(plan, RunFolder(storage.join(parent, other))):
            note(f"This run starts afresh. To go on from {other}, which has fewer epochs, run: {command}")
            return


def _continuation(plan: TrainingPlan, folder: RunFolder) -> str | None:
    stored, asked = stored_identity(folder), plan.identity
    lengths = {f"{stage}.epochs" for stage in STAGES}
    if not stored or not folder.has(MODEL) or replace(asked, ignored=asked.ignored | lengths).changes(stored):
        return None
    first, second = (asked.values[f"{stage}.epochs"] - stored[f"{stage}.epochs"] for stage in STAGES)
    if min(first, second) < 0 or first == second == 0:
        return None
    if first:  # stage 1 is at one resolution, so all of stage 2 has to follow it again
        second = asked.values["stage2.epochs"]
    options = {"recipe": folder / CONFIG, "model.pretrained": folder.location}
    for stage, epochs in zip(STAGES, (first, second), strict=True):
        options[f"{stage}.epochs"] = f"{epochs:g}"
        if epochs and asked.values[f"{stage}.min_steps"]:
            options[f"{stage}.min_steps"] = "0"
    options["out"] = f"{folder.location}-continued"
    return shlex.join(["pacfno", "train", *(word for key, value in options.items() for word in (f"--{key}", value))])
