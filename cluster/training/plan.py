"""Everything that workers need for a run, checked before any of them starts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from cluster.config import keys, recipes
from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.runs import folder as run_folder
from cluster.runs.folder import RunFolder
from cluster.tasks import create_scorer
from cluster.training import checkpoint as checkpoints
from cluster.training.optimizer import peak_rate
from cluster.training.schedule import Stage, all_resolutions, plan_stages
from data_shards import storage
from data_shards.manifest import ShardSet
from data_shards.order import hold_out
from pacfno.config import ModelConfig
from pacfno.pretrained import Start, Weights, start_model


@dataclass(frozen=True)
class TrainingPlan:
    config: Config  # with the batch size that is used
    shards: ShardSet
    folder: RunFolder
    weights: Weights | None
    resolutions: tuple[int, ...]
    stages: tuple[Stage, ...]
    validate_at: frozenset[int]  # numbers of steps taken
    new_head: bool

    @property
    def steps(self) -> int:
        return self.stages[-1].steps.stop

    @property
    def validation_split(self) -> str:
        return "holdout" if self.config.holdout else "val"


def model_name(config: Config) -> str:
    model = config.model
    mode = None if model.mode == "low" else model.mode
    parts = [model.detector or model.front, model.wavelet, mode, model.backbone.removeprefix("torchvision/")]
    return "-".join(filter(None, parts))


def with_absolute_paths(config: Config) -> Config:
    """Workers, and later commands, start in other folders."""
    paths: dict[str, Any] = {} if config.data == "demo" else {"data": storage.absolute(config.data)}
    if isinstance(config.model.pretrained, str):
        paths["model.pretrained"] = storage.absolute(config.model.pretrained)
    paths["model.sr"] = [storage.absolute(file) for file in config.model.sr]
    return keys.build(Config, keys.values_of(config) | paths)


def training_count(config: Config, shards: ShardSet) -> int:
    """How many images are trained on. Refuses data that cannot be."""
    if len(shards.classes) < 2 and shards.kind != "boxes":
        raise RunError(
            f"{config.data} has one class, {shards.classes[0]}; a classifier needs a folder for each of two or more"
        )
    if "train" not in shards.manifest.splits:
        raise RunError(f"{config.data} has no train split, so it can only be evaluated; see `pacfno evaluate`")
    for split in ("train",) if config.holdout else ("train", "val"):
        shards.check_sizes(split)
    held = int(hold_out(shards.index("train")["label"], config.holdout).sum()) if config.holdout else 0
    if config.holdout and not held:
        raise RunError("every class has one training image, so none can be held out; add more")
    return shards.split("train").count - held


def check_batch(batch_size: int, workers: int | tuple[int, int] | None) -> None:
    least = workers[0] if isinstance(workers, tuple) else workers or 1
    if batch_size < least:
        raise RunError(f"a batch of {batch_size} is too small for {least} workers; raise batch_size, or use fewer")


def plan_training(
    config: Config, shards: ShardSet, weights: Weights | None, note: Callable[[str], None]
) -> TrainingPlan:
    """Raises on any mistake that can be known in advance. Writes nothing."""
    _check_task(config, shards)
    identity = run_folder.training_identity(config, shards.identity)
    folder = run_folder.choose_folder(config, "runs", model_name(config), identity)
    count = training_count(config, shards)
    if count < config.batch_size:
        note(f"There are only {count} training images, so a batch is {count}, not {config.batch_size}.")
        config = config.model_copy(update={"batch_size": count})
    check_batch(config.batch_size, config.workers)
    start = start_model(config.model, shards.classes, weights)
    if config.distill and (weights is None or start.new_head):
        note("The starting weights do not know these classes, so the model learns from the labels alone.")
    size, steps_per_epoch = start.model.size, count // config.batch_size
    stages = plan_stages(config, size, steps_per_epoch)
    _check_model(start, config, stages)
    validate_at = {0, *(stage.steps.stop for stage in stages)}
    if config.validate_every:
        validate_at.update(range(0, stages[-1].steps.stop, max(1, round(config.validate_every * steps_per_epoch))))
    return TrainingPlan(
        config, shards, folder, weights, all_resolutions(config, size), stages, frozenset(validate_at), start.new_head
    )


def claim_folder(folder: RunFolder, config: Config, shards: ShardSet) -> None:
    has_progress = folder.has(run_folder.MODEL) or bool(checkpoints.listed(folder / run_folder.CHECKPOINTS))
    folder.claim(run_folder.training_identity(config, shards.identity), has_progress, keys.values_of(Config()))
    # Without `out`, so that using the file as a recipe makes a run of its own.
    storage.write(folder / run_folder.CONFIG, keys.to_yaml(config, without={"out"}))


def _check_task(config: Config, shards: ShardSet) -> None:
    check_kind(model_name(config), config.model, config.data, shards)
    for key in ("distill", *(f"augment.{name}" for name in ("policy", "erasing", "mixup", "cutmix"))):
        if shards.kind != "images" and keys.values_of(config)[key]:
            raise RunError(f"{key} is for image classification, and {config.data} holds {shards.kind}; unset it")


def check_kind(name: str, model: ModelConfig, data: str, shards: ShardSet) -> None:
    if model.kind != shards.kind:
        raise RunError(
            f"{name} is a model for {model.kind}, and {data} holds {shards.kind}; "
            f"use one from a recipe like {recipes.DEFAULTS[shards.kind]}"
        )


def _check_model(start: Start, config: Config, stages: tuple[Stage, ...]) -> None:
    model = start.model.eval()
    create_scorer(model, Context())  # which may need an extra
    try:
        with torch.no_grad():
            model(torch.zeros(1, *model.input_shape(model.size)))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise RunError(
            f"{config.model.backbone} does not run at {model.size} px ({str(error).splitlines()[0]}); change model.size"
        ) from None
    head = model.head if start.new_head else None
    for stage in stages:
        if not any(peak_rate(name, head, stage.config, config.optimizer) for name, _ in model.named_parameters()):
            raise RunError(
                f"nothing would learn in stage {stage.number}: the front has no weights to train, and backbone_lr is 0"
            )
