"""A training run from the side of the process that starts it: check, launch, follow, report."""

from collections.abc import Generator
from contextlib import closing
from functools import partial

from cluster import display, loop, results, run_folder
from cluster.config import Config
from cluster.job import Job, claim_folder, model_name, plan_job, with_absolute_paths
from cluster.placement import Placement, place
from cluster.rank import Event
from cluster.run_folder import RunFolder
from cluster.stored_models import open_model, starting_weights
from cluster.tables import training_table
from data_shards.manifest import MANIFEST, ShardSet


def train(config: Config, shards: ShardSet) -> RunFolder:
    """Run, or resume, the training that `config` describes. A finished run is only reported."""
    config = with_absolute_paths(config)
    job = plan_job(config, shards, starting_weights(config.model), display.note)
    claim_folder(job.folder, config, shards)
    if job.folder.has(run_folder.MODEL):
        display.note("This run is finished, so there is nothing to train.")
    else:
        from cluster.ray_adapter.connection import connect

        lengths = " and ".join(f"{len(stage.steps):,} of stage {stage.number}" for stage in job.stages)
        display.note(
            f"{model_name(config)}: steps of {job.config.batch_size} images, {lengths}, in {job.folder.location}"
        )
        with connect() as capacity:
            placement = place(capacity, config.workers, job.config.batch_size)
            with closing(launch_training(job, placement, capacity.private)) as events:
                display.follow_training(events, job.steps, job.config.batch_size)
    summary = results.read_results(job.folder)
    display.show_table(*training_table(summary))
    if not job.folder.has(run_folder.REPORT):
        from cluster.report.pages import write_training_report  # matplotlib would hold up the first step

        write_training_report(job, summary, open_model(job.folder.location))
    display.note(f"Model:  {job.folder / run_folder.MODEL}")
    display.note(f"Report: {job.folder / run_folder.REPORT}")
    return job.folder


def launch_training(job: Job, placement: Placement, private: bool) -> Generator[Event, None, None]:
    from cluster.ray_adapter.launch import launch

    shared = [job.shards.locate(MANIFEST), job.folder / run_folder.IDENTITY]
    return launch(partial(loop.train, job), placement, shared, job.config.retries, private)
