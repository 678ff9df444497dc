"""An evaluation from the side of the process that starts it: check, launch, follow, report."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial

import torch

from cluster.distributed.context import Context, Event
from cluster.distributed.placement import place
from cluster.evaluation import evaluator
from cluster.evaluation.config import EvaluationConfig
from cluster.evaluation.plan import Plan, plan_evaluation
from cluster.report import console
from cluster.report.pages import write_evaluation_report
from cluster.report.tables import evaluation_tables
from cluster.runs import results
from cluster.runs.folder import IDENTITY, REPORT, RunFolder
from data_shards.manifest import MANIFEST
from data_shards.parallel import usable_cores
from data_shards.prepare import open_data
from pacfno.model import Model

RETRIES = 3


def evaluate(models: Mapping[str, Model], config: EvaluationConfig) -> RunFolder:
    """Measure the named models, as far as the output folder does not hold that yet."""
    plan = plan_evaluation(models, config, open_data(config.data, console.note))
    if {name for _, name in plan.passes} - set(evaluator.saved_results(plan)["finished"]):
        follower = _Follower(len(plan.passes))
        with follower.status.bar:
            _run(plan, follower)
    summary = results.read_results(plan.folder)
    for table in evaluation_tables(summary):
        console.show_table(*table)
    write_evaluation_report(plan, summary)
    console.note(f"Report: {plan.folder / REPORT}")
    return plan.folder


class _Follower:
    def __init__(self, passes: int) -> None:
        self.status, self.passes, self.number, self.name = console.Status(passes), passes, 0, ""

    def __call__(self, event: Event) -> None:
        if event["kind"] == "pass":
            self.number, self.name = event["number"], event["name"]
        elif event["kind"] == "images":
            text = f"{self.name} ({self.number + 1} of {self.passes})  {event['done']:,}/{event['count']:,} images"
            self.status.update(text, self.number + event["done"] / event["count"])
        else:
            self.status.other(event)


def _run(plan: Plan, follower: _Follower) -> None:
    from cluster.distributed.ray.connection import connect, running_cluster

    workers, gpus = plan.config.workers, torch.cuda.device_count()
    if not running_cluster() and (workers or max(gpus, 1)) == 1:
        device = torch.device("cuda" if gpus else "cpu")
        return evaluator.evaluate(plan, Context(device=device, cores=usable_cores(), deliver=follower))
    from cluster.distributed.ray.launch import launch

    shared = [plan.folder / IDENTITY, *(shards.locate(MANIFEST) for shards in (plan.shards, plan.published) if shards)]
    with connect() as capacity:
        placement = place(capacity, workers, limit=max(split.count for split in plan.shards.manifest.splits.values()))
        with closing(launch(partial(evaluator.evaluate, plan), placement, shared, RETRIES, capacity.private)) as events:
            for event in events:
                follower(event)
