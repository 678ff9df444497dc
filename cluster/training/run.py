"""A training run from the side of the process that starts it: check, launch, follow, report."""

from collections.abc import Generator
from contextlib import closing
from functools import partial

from cluster.config.training import Config
from cluster.distributed.context import Event
from cluster.distributed.placement import Placement, place
from cluster.report import console
from cluster.report.tables import training_table
from cluster.runs import folder as run_folder
from cluster.runs import results
from cluster.runs.folder import RunFolder
from cluster.runs.models import open_model, starting_weights
from cluster.training import trainer
from cluster.training.plan import TrainingPlan, claim_folder, model_name, plan_training, with_absolute_paths
from data_shards.manifest import MANIFEST, ShardSet


def train(config: Config, shards: ShardSet) -> RunFolder:
    """Run, or resume, the training that `config` describes. A finished run is only reported."""
    config = with_absolute_paths(config)
    plan = plan_training(config, shards, starting_weights(config.model), console.note)
    claim_folder(plan.folder, config, shards)
    if plan.folder.has(run_folder.MODEL):
        console.note("This run is finished, so there is nothing to train.")
    else:
        from cluster.distributed.ray.connection import connect

        lengths = " and ".join(f"{len(stage.steps):,} of stage {stage.number}" for stage in plan.stages)
        console.note(
            f"{model_name(config)}: steps of {plan.config.batch_size} images, {lengths}, in {plan.folder.location}"
        )
        with connect() as capacity:
            placement = place(capacity, config.workers, plan.config.batch_size)
            with closing(launch_training(plan, placement, capacity.private)) as events:
                console.follow_training(events, plan.steps, plan.config.batch_size)
    summary = results.read_results(plan.folder)
    console.show_table(*training_table(summary))
    if not plan.folder.has(run_folder.REPORT):
        from cluster.report.pages import write_training_report  # matplotlib would hold up the first step

        write_training_report(plan, summary, open_model(plan.folder.location))
    console.note(f"Model:  {plan.folder / run_folder.MODEL}")
    console.note(f"Report: {plan.folder / run_folder.REPORT}")
    return plan.folder


def launch_training(plan: TrainingPlan, placement: Placement, private: bool) -> Generator[Event, None, None]:
    from cluster.distributed.ray.launch import launch

    shared = [plan.shards.locate(MANIFEST), plan.folder / run_folder.IDENTITY]
    return launch(partial(trainer.train, plan), placement, shared, plan.config.retries, private)
