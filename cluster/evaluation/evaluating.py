"""An evaluation from the side of the process that starts it: check, launch, report."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from cluster.distributed.job import Job
from cluster.distributed.launcher import launch, local_placement
from cluster.evaluation import evaluator, samples
from cluster.evaluation.config import EvaluationConfig
from cluster.evaluation.plan import EvaluationPlan, check_options, open_models, plan_evaluation
from cluster.evaluation.report import write_report
from cluster.events import OnEvent, ignore, notes_to
from cluster.report.tables import evaluation_tables
from cluster.runs.folder import IDENTITY, REPORT
from cluster.runs.identity import leased
from cluster.runs.results import Result
from data_shards import copies
from data_shards.manifest import MANIFEST
from data_shards.prepare import data_kind
from pacfno.model import Model


def evaluate(models: Mapping[str, Model | str], config: EvaluationConfig, on_event: OnEvent = ignore) -> Result:
    """Measure the named models, as far as the output folder does not hold that yet."""
    opened, note = open_models(models, config), notes_to(on_event)
    check_options(opened, config, data_kind(config.data))
    shards = samples.open_for(opened, config, note, progress=on_event is not ignore)
    paths = {name: own for name, own in models.items() if isinstance(own, str)}
    plan = plan_evaluation(opened, config, shards, note, paths)
    with leased(plan.folder, plan.identity, note) as folder, copies.held(shards, folder / IDENTITY):
        plan = replace(plan, folder=folder)
        if {name for _, name in plan.passes} - set(evaluator.saved_results(plan)["finished"]):
            folder.remove(REPORT)  # it would lack the rows that are about to be added
            _launch(plan, on_event)
        summary = evaluator.saved_results(plan)
        for table in evaluation_tables(summary):
            on_event({"kind": "table", "table": table})
        for paragraph in write_report(plan, summary):
            note(paragraph)
    note(f"Report: {folder / REPORT}")
    return Result(folder.location, summary)


def _launch(plan: EvaluationPlan, on_event: OnEvent) -> None:
    config, limit = plan.config, max(split.count for split in plan.shards.manifest.splits.values())
    local = local_placement(config.workers, config.device, limit)
    # On one machine's CPUs, a second worker would only divide the cores.
    workers = config.workers or (1 if local and local.resource == "CPU" else None)
    shared = [plan.folder / IDENTITY, *(shards.locate(MANIFEST) for shards in (plan.shards, plan.published) if shards)]
    launch(Job(partial(evaluator.evaluate, plan), shared), workers, config.device, limit, on_event)
