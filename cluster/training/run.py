"""A training run from the side of the process that starts it: check, launch, report."""

from dataclasses import replace
from functools import partial

from cluster.config.training import Config
from cluster.distributed.job import Job
from cluster.distributed.launcher import launch, local_placement
from cluster.events import OnEvent, ignore, notes_to
from cluster.report.tables import training_table
from cluster.runs.folder import IDENTITY, MODEL, REPORT
from cluster.runs.identity import began_on, choose_folder, leased, training_identity
from cluster.runs.models import open_model, starting_weights
from cluster.runs.results import Result, read_results
from cluster.training import trainer
from cluster.training.continuing import check_more_epochs
from cluster.training.data import open_training_data
from cluster.training.plan import (
    TrainingPlan,
    check_model,
    check_options,
    model_name,
    plan_training,
    with_absolute_paths,
)
from cluster.training.tracking import tracked
from data_shards import copies
from data_shards.joined import Joined
from data_shards.manifest import MANIFEST, ShardSet
from data_shards.prepare import data_kind
from pacfno.errors import DamagedFile


def train(config: Config, on_event: OnEvent) -> Result:
    """Run, or resume, the training that `config` describes. A finished run is only reported."""
    config, note = with_absolute_paths(config), notes_to(on_event)
    check_options(config, data_kind(config.data))
    local_placement(config.workers, config.device, config.batch_size)
    weights = starting_weights(config.model, config.trust_code)
    check_model(config, weights)

    def was_used(shards: ShardSet) -> bool:
        identity = training_identity(config, shards, weights)
        return began_on(choose_folder(config.out, "runs", model_name(config), identity), shards)

    shards = open_training_data(config, note, progress=on_event is not ignore, was_used=was_used)
    plan = plan_training(config, shards, weights, note)
    check_more_epochs(plan, note)
    with leased(plan.folder, plan.identity, note) as folder, copies.held(shards, folder / IDENTITY):
        plan = replace(plan, folder=folder)
        with tracked(plan, on_event) as on_run_event:
            if is_finished(plan, on_event):
                note("This run is finished, so there is nothing to train.")
            else:
                lengths = " and ".join(f"{len(stage.steps):,} of stage {stage.number}" for stage in plan.stages)
                note(f"{model_name(config)}: steps of {plan.config.batch_size} images, {lengths}, in {folder.location}")
                on_event({"kind": "plan", "steps": plan.steps})
                launch(training_job(plan), config.workers, config.device, plan.config.batch_size, on_run_event)
        summary = read_results(folder)
        on_event({"kind": "table", "table": training_table(summary)})
        if not folder.has(REPORT):
            from cluster.training.report import write_report  # matplotlib would hold up the first step

            note(write_report(plan, summary, open_model(folder.location)))
    note(f"Model:  {folder / MODEL}")
    note(f"Report: {folder / REPORT}")
    return Result(folder.location, summary)


def is_finished(plan: TrainingPlan, on_event: OnEvent) -> bool:
    """A damaged model is made again from the checkpoints."""
    if not plan.folder.has(MODEL):
        return False
    try:
        open_model(plan.folder.location)
    except DamagedFile:
        if not plan.folder.checkpoints():
            raise
        notes_to(on_event)(f"{plan.folder / MODEL} is damaged, so it is made again from the last checkpoint.")
        plan.folder.remove(MODEL)
        return False
    return True


def training_job(plan: TrainingPlan) -> Job:
    shared = [plan.shards.locate(MANIFEST), plan.folder / IDENTITY]
    if isinstance(plan.shards, Joined):
        shared.append(plan.shards.extra.locate(MANIFEST))
    return Job(partial(trainer.train, plan), shared, plan.config.retries)
