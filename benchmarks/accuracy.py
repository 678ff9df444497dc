"""The manual's results table: every method on Imagenette under the finetune recipe. It resumes where it stopped."""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import DEVICE, heading, in_turn, row
from cluster.config import recipes
from cluster.distributed.context import Context
from cluster.evaluation.config import EvaluationConfig
from cluster.evaluation.evaluator import Evaluator
from cluster.evaluation.plan import plan_evaluation
from cluster.report.charts import accuracy_by_resolution
from cluster.runs import folder as run_folder
from cluster.runs import results
from cluster.runs.identity import claim
from cluster.runs.models import open_model, starting_weights
from cluster.training import trainer
from cluster.training.plan import TrainingPlan, plan_training
from data_shards import storage
from data_shards.prepare import open_data
from pacfno.model import Model
from pacfno.pretrained import start_model

WAVELET = {"model.wavelet": "ch2.2"}
METHODS: dict[str, dict[str, Any]] = {
    "Fine-tune": {"model.front": "resize"},
    "FNO": {"model.front": "fno"},
    "UNO": {"model.front": "uno"},
    "A-FNO": {"model.front": "afno"},
    "PAC-FNO": {},
    "WaveCNet": {"model.front": "resize", **WAVELET},
    "PAC-FNO + WaveCNet": WAVELET,
}
# (method, epochs): all at a quarter of the recipe's length, then the two that matter most at its whole length.
RESIZE, RECIPE = ("Fine-tune", 0), ("PAC-FNO", 4)
LINES = [RESIZE, *((method, 1) for method in METHODS), ("Fine-tune", 4), RECIPE]
TRAINED_AT, UNSEEN = (32, 64, 128, 224), (28, 56, 112)
CORRUPTIONS, SEVERITY = ("fog", "gaussian_noise"), 3
RANK = Context(device=DEVICE)


def planned(method: str, epochs: int) -> TrainingPlan:
    data = str(Path(os.environ["PACFNO_TEST_DATA"], "imagenette"))
    config = recipes.configure("finetune", METHODS[method] | {"data": data, "stage2.epochs": epochs})
    plan = plan_training(config, open_data(data), starting_weights(config.model), print)
    return replace(plan, validate_at=frozenset([plan.steps]))


def trained(plan: TrainingPlan) -> list[results.Row]:
    claim(plan.folder, plan.identity)
    if not plan.folder.has(run_folder.MODEL):
        print(f"Training {plan.folder.location}", file=sys.stderr)
        trainer.train(plan, RANK)
    return results.read_results(plan.folder)["rows"]


def measured(
    plan: TrainingPlan, model: Model, name: str, resolutions: tuple[int, ...], label: str = ""
) -> list[results.Row]:
    """The rows of one pass, clean or under a corruption, kept beside the job's own."""
    file = f"{label}{name}.json"
    if not plan.folder.has(file):
        config = EvaluationConfig(resolutions=resolutions, corruptions=CORRUPTIONS, severities=(SEVERITY,))
        evaluator = Evaluator(plan_evaluation({"model": model}, config, plan.shards, print), RANK)
        rows, _ = evaluator.measure("clean" if name == "clean" else "corruption", name)
        storage.write(plan.folder / file, json.dumps(rows))
    return json.loads(storage.read(plan.folder / file))


class Run(NamedTuple):
    images: int
    parameters: int
    scores: dict[Any, results.Row]  # by resolution or corruption


def scored(method: str, epochs: int) -> Run:
    """With 0 epochs it is the Resize baseline."""
    plan = planned(method, epochs or 1)
    if epochs:
        rows, model, label = trained(plan), open_model(plan.folder.location), ""
    else:
        model, label = start_model(plan.config.model, plan.shards.classes, plan.weights).model, "untrained-"
        rows = measured(plan, model, "clean", (*TRAINED_AT, *UNSEEN), label)
    if (method, epochs) == RECIPE:
        rows += measured(plan, model, "clean", UNSEEN)
    rows += [own for name in CORRUPTIONS for own in measured(plan, model, name, (224,), label)]
    return Run(
        plan.steps * plan.config.batch_size if epochs else 0,
        sum(parameter.numel() for parameter in model.parameters()),
        {own["corruption"] or own["resolution"]: own for own in rows},
    )


def minutes_an_epoch(method: str) -> float:
    """From one step at each resolution, so that a run which was stopped, or shared its machine, counts fairly."""
    plan = planned(method, 1)
    running, (stage,) = trainer.Trainer(plan, RANK), plan.stages
    running.learner.begin(stage)
    batches = running.batches(stage, stage.steps)

    def take(steps: range) -> None:
        for step in steps:
            running.learner.step(step, next(batches), stage.resolution(step))

    take(range(1))
    (seconds,) = in_turn({method: partial(take, range(1, 1 + len(TRAINED_AT)))}, 1, warm_up=False)[method]
    return seconds / len(TRAINED_AT) * plan.steps / 60


def cell(own: results.Row) -> str:
    """With half the width of the 95% interval."""
    top1, count = results.headline(own), own["count"]
    low, high = results.wilson_interval(round(top1 / 100 * count), count)
    return f"{top1:.1f} ±{(high - low) / 2:.1f}"


def main() -> None:
    lines = {line: scored(*line) for line in LINES}
    minutes = {method: minutes_an_epoch(method) for method in METHODS}
    heading("Top-1 (%)", "Images", "Parameters", "Minutes", *(f"{r} px" for r in TRAINED_AT), "Fog", "Noise")
    for (method, epochs), run in lines.items():
        row(
            method if epochs else "Resize",
            f"{run.images:,}",
            f"{run.parameters / 1e6:.2f} M",
            f"{minutes[method] * epochs:.1f}",
            *(cell(run.scores[key]) for key in (*TRAINED_AT, *CORRUPTIONS)),
        )
    ends = {"Resize": lines[RESIZE].scores, "PAC-FNO": lines[RECIPE].scores}
    heading("Top-1 (%), not trained at", *(f"{r} px" for r in UNSEEN))
    for name, run in ends.items():
        row(name, *(cell(run[r]) for r in UNSEEN))
    curves = {name: [run[r] for r in sorted(TRAINED_AT + UNSEEN)] for name, run in ends.items()}
    figure = accuracy_by_resolution(curves)
    storage.write(storage.home("accuracy.png"), figure.png)
