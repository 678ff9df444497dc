"""The manual's results tables, on the sets under PACFNO_TEST_DATA. It resumes where it stopped."""

import io
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from benchmarks.timing import DEVICE, heading, in_turn, row
from cluster.config import recipes
from cluster.config.training import DegradeConfig
from cluster.distributed.context import Context
from cluster.evaluation.plan import EvaluatedModel
from cluster.runs.folder import MODEL
from cluster.runs.identity import claim
from cluster.runs.models import open_model, starting_weights
from cluster.tasks.classification import native_view
from cluster.training import trainer
from cluster.training.data import open_training_data
from cluster.training.plan import TrainingPlan, plan_training
from data_shards import ShardLoader, storage
from data_shards.corruptions import CorruptedViews
from data_shards.images import Picture
from data_shards.native import NativeView
from data_shards.prepare import open_data
from data_shards.sources.imagenet_c import CORRUPTIONS, MIXED, SEVERITIES
from data_shards.views import as_tensor, centre_view
from pacfno.model import Model
from pacfno.pretrained import start_model

RANK = Context(device=DEVICE)
UNSEEN = ("snow", "frost", "spatter", "impulse_noise", "glass_blur", "zoom_blur", "elastic_transform")
SEEN = tuple(name for name in CORRUPTIONS[:15] if name not in UNSEEN)
NOISE, QUALITY = 15, 30
SMALL = ("32 px", "+ noise", "+ JPEG")


@dataclass(frozen=True)
class Line:
    name: str
    recipe: str = "robust"
    keys: dict[str, Any] = field(default_factory=dict)
    seeds: Sequence[int] = (0,)  # none for the untrained backbone


@dataclass(frozen=True)
class Table:
    data: Sequence[str]  # the first is trained on, and all are scored
    columns: Sequence[str]
    lines: Sequence[Line]


BRIEF = {"stage2.epochs": 0.5, "stage2.min_steps": 0}
RESIZE, WAVELET = {"model.front": "resize"}, {"model.wavelet": "ch2.2"}
FROZEN = {"stage2.backbone_lr": 0, "optimizer.front_lr_scale": 0.3}
UNLABELLED = RESIZE | {"unlabelled": "unlabelled", "resolutions": [32], "native_sizes": False, "augment.flip": True}
UNLABELLED |= {"degrade.probability": 0.1, "degrade.full_size_probability": 0.6, "degrade.distortions": 0.35}
UNLABELLED |= {"stage2.epochs": 6, "stage2.backbone_lr": 1.5e-4, "blend": 0.1}
RESNET = {"model.backbone": "resnet18.tv_in1k", "stage2.epochs": 4, "stage2.backbone_lr": 7e-5, "blend": 0.3}
RECOVERY = {"resolutions": [], "stage2.epochs": 1.5, "stage2.min_steps": 0, "stage2.backbone_lr": 4e-5}
RECOVERY |= {"distill_features": 10, "degrade.full_size_probability": 0.25, "degrade.distortions": 0}
TABLES = {
    "imagenette": Table(
        ["imagenette"],
        [*SMALL, "224 px", MIXED, "seen", "unseen"],
        [
            Line("Untrained, or a frozen backbone behind `resize`", keys=RESIZE, seeds=()),
            Line("`finetune` (ResNet-18)", "finetune", BRIEF),
            Line("`robust`, `resize` front", keys=BRIEF | RESIZE),
            Line("`robust`, PAC-FNO", keys=BRIEF),
            Line("`robust`, `resize` front, `ch2.2`", keys=BRIEF | RESIZE | WAVELET),
            Line("`robust`, PAC-FNO, frozen backbone", keys=BRIEF | FROZEN),
            Line("`robust`, 225 steps", keys={"stage2.epochs": 1.8, "stage2.min_steps": 0}),
            Line("`robust`, the default command", seeds=(0, 1)),
        ],
    ),
    "gtsrb": Table(["gtsrb"], ["native", *SMALL], [Line("`robust`, the default command", seeds=(0, 1))]),
    "unlabelled": Table(
        ["imagenet-val", "imagenet-val-more"],
        ["32 px", "224 px", MIXED],
        [
            Line("EfficientNet-B0, untrained", keys=UNLABELLED, seeds=()),
            Line("EfficientNet-B0", keys=UNLABELLED, seeds=(0, 1)),
            Line("ResNet-18, untrained", keys=UNLABELLED | RESNET, seeds=()),
            Line("ResNet-18", keys=UNLABELLED | RESNET, seeds=(0, 1)),
            Line("ResNet-18, `ch2.2`", keys=UNLABELLED | RESNET | WAVELET | RECOVERY, seeds=(0, 1)),
        ],
    ),
}


def place(name: str) -> str:
    return str(Path(os.environ["PACFNO_TEST_DATA"], name))


def view(column: str, native: NativeView | None, picture: Picture, position: int) -> dict[Any, Tensor]:
    """Noise and JPEG are NumPy's and Pillow's. `seen` and `unseen` give each image one corruption and severity."""
    image = as_tensor(picture.pixels())
    if native:
        return {native: native(picture, image)}
    if column == "224 px":
        return {224: centre_view(image, 224)}
    if column not in SMALL:
        names = {"seen": SEEN, "unseen": UNSEEN, MIXED: (MIXED,)}[column]
        severities = SEVERITIES if column == MIXED else [SEVERITIES[position // len(names) % len(SEVERITIES)]]
        (corrupted,) = CorruptedViews(names[position % len(names)], severities, [224], 0)(picture, position).values()
        return {224: corrupted}
    pixels = centre_view(image, 32).permute(1, 2, 0).numpy()
    if column == "+ noise":
        pixels = np.random.default_rng(position).normal(pixels, NOISE).round().clip(0, 255).astype(np.uint8)
    elif column == "+ JPEG":
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=QUALITY)
        pixels = np.array(Image.open(file))
    return {32: as_tensor(pixels)}


@cache
def batches(data: str, column: str, native: NativeView | None) -> list[Any]:
    return list(ShardLoader(open_data(place(data)), "val", 8, [224]).viewed(partial(view, column, native)))


@torch.no_grad()
def top1(model: Model, table: Table, column: str) -> float:
    hits = []
    for data in table.data:
        evaluated = EvaluatedModel("", model, open_data(place(data)).classes, None).to(DEVICE)
        for batch in batches(data, column, native_view(model) if column == "native" else None):
            (images,) = batch.views.values()
            hits += (evaluated(RANK.images(images)).argmax(dim=1).cpu() == batch.targets).tolist()
    return 100 * fmean(hits)


def planned(table: Table, line: Line, seed: int) -> TrainingPlan:
    """With as little validation as a run can have, since it changes no weight."""
    paths = {"data": place(table.data[0])} | {key: place(key) for key in ["unlabelled"] if key in line.keys}
    config = recipes.configure(line.recipe, line.keys | paths | {"seed": seed})
    plan = plan_training(config, open_training_data(config, len), starting_weights(config.model), len)
    least = {"resolutions": plan.resolutions[-1:], "validation_degrade": DegradeConfig(), "curve_at": frozenset()}
    return replace(plan, validate_at=frozenset([plan.steps]), **least)


def scores(table: Table, line: Line, seed: int | None) -> list[float]:
    plan = planned(table, line, seed or 0)
    file = "untrained.json" if seed is None else "scores.json"
    if not plan.folder.has(file):
        claim(plan.folder, plan.identity)
        if seed is None:
            model = start_model(plan.config.model, plan.shards.classes, plan.weights).model
        else:
            if not plan.folder.has(MODEL):
                print(f"Training {plan.folder.location}", file=sys.stderr)
                trainer.train(plan, RANK)
            model = open_model(plan.folder.location)
        plan.folder.write(file, json.dumps([top1(model, table, column) for column in table.columns]))
    return json.loads(storage.read(plan.folder / file))


def mean_scores(table: Table, line: Line) -> list[float]:
    return np.mean([scores(table, line, seed) for seed in line.seeds or [None]], axis=0).tolist()


def minutes(plan: TrainingPlan) -> float:
    """From one step at each resolution, so that a run which was stopped, or shared its machine, counts fairly."""
    running, (stage,) = trainer.Trainer(plan, RANK), plan.stages
    running.learner.begin(stage)
    stream, turn = running.batches(stage, stage.steps), len(stage.resolutions)

    def take(steps: range) -> None:
        for step in steps:
            running.learner.step(step, next(stream), stage.resolution(step))

    take(range(turn))
    (seconds,) = in_turn({"steps": partial(take, range(turn, 2 * turn))}, 1, warm_up=False)["steps"]
    return seconds / turn * plan.steps / 60


def main() -> None:
    for name, table in TABLES.items():
        heading(f"Top-1 (%), {name}", "Seeds", "Images", "Minutes", *table.columns)
        for line in table.lines:
            means, plan = mean_scores(table, line), planned(table, line, 0)
            cost = (f"{plan.steps * plan.config.batch_size:,}", f"{minutes(plan):.1f}") if line.seeds else (0, 0)
            row(line.name, len(line.seeds), *cost, *(f"{mean:.1f}" for mean in means))
