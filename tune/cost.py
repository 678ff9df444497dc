"""What a trial's model costs on one image at its own size, and which trials no other beats on both counts."""

from collections.abc import Sequence
from functools import partial

import torch

from cluster.distributed.context import Context
from cluster.distributed.job import Job
from cluster.training.plan import TrainingPlan
from pacfno import cost
from pacfno.pretrained import start_model
from tune.study import Outcome

UNITS = {"gflops": "GFLOPs", "parameters": "parameters", "latency": "latency (ms)"}
LATENCY_REPEATS = 21


def job(plan: TrainingPlan, recipe: TrainingPlan, measure: str) -> Job:
    """Sends the `cost`, and that `relative` to the recipe's on the same device."""
    return Job(partial(_send_cost, plan, recipe, measure), retries=plan.config.retries)


def best_trade_offs(ended: Sequence[Outcome]) -> list[Outcome]:
    """The Pareto front of the complete trials, the cheapest first."""
    front: list[Outcome] = []
    for outcome in sorted((own for own in ended if own.is_complete), key=lambda own: (own.cost, -(own.score or 0))):
        if not front or (outcome.score or 0) > (front[-1].score or 0):
            front.append(outcome)
    return front


def _send_cost(plan: TrainingPlan, recipe: TrainingPlan, measure: str, context: Context) -> None:
    if context.rank == 0:
        ours, theirs = (_measure(own, measure, context) for own in (plan, recipe))
        context.send("cost", cost=ours, relative=ours / theirs)


def _measure(plan: TrainingPlan, measure: str, context: Context) -> float:
    model = start_model(plan.config.model, plan.shards.classes, plan.weights).model.to(context.device).eval()
    if measure == "parameters":
        return sum(parameter.numel() for parameter in model.parameters())
    image = torch.rand(1, *model.input_shape(model.size), device=context.device)
    with context.autocast(plan.config.precision):
        if measure == "gflops":
            return cost.operations(model, image) / 1e9
        return cost.latency(model, image, LATENCY_REPEATS) * 1e3
