"""Everything that workers need for a run, checked before any of them starts."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from cluster.config import keys
from cluster.config.training import Config, DegradeConfig
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.runs.folder import RunFolder
from cluster.runs.identity import Identity, choose_folder, training_identity, training_sizes
from cluster.runs.models import absolute, resolved
from cluster.runs.predictions import Spool
from cluster.runs.teacher import choose_teacher, matches_features
from cluster.runs.trained import inherited_digests
from cluster.tasks import find_task
from cluster.training.balance import class_counts, with_balance
from cluster.training.optimizer import peak_rates
from cluster.training.own_parts import check_loss, check_transform
from cluster.training.schedule import Stage, all_resolutions, fitted_size, native_resolutions, plan_stages
from data_shards import storage
from data_shards.leaks import VALIDATION_SHARE
from data_shards.manifest import ShardSet
from data_shards.sources.class_names import IMAGENET
from pacfno.errors import ModelError
from pacfno.pretrained import Start, Weights, start_model

MAX_VALIDATIONS = 10_000
SELECTION_SHARE = 0.1  # of each class, for `keep_best`, unless `holdout` is set
SELECTION_POINTS = 10  # the fewest steps among which it chooses, unless `validate_every` is set


@dataclass(frozen=True)
class TrainingPlan:
    config: Config  # as it applies to this data and these weights
    requested: Config  # as it was given
    identity: Identity
    shards: ShardSet
    folder: RunFolder
    weights: Weights | None
    resolutions: tuple[int, ...]
    stages: tuple[Stage, ...]
    validate_at: frozenset[int]  # numbers of steps taken
    new_head: bool
    inherited: np.ndarray  # the digests of what the starting weights and the teacher were trained on
    teacher: Weights | None
    validation_degrade: DegradeConfig  # with a probability of 0, validation is only clean
    curve_at: frozenset[int] = frozenset()  # where, if not in `validate_at`, a brief validation adds to the curves

    @property
    def steps(self) -> int:
        return self.stages[-1].steps.stop

    def validates(self, taken: int) -> bool:
        return taken in self.validate_at or taken in self.curve_at

    @property
    def validation_split(self) -> str:
        return "holdout" if self.config.holdout else "val"

    @property
    def validation_source(self) -> str:
        """The stored split in which the validation samples lie."""
        return "train" if self.config.holdout else "val"


def held_out_share(config: Config) -> float:
    """Of each training class: what is not trained on."""
    return config.holdout or SELECTION_SHARE * config.selects


def model_name(config: Config) -> str:
    model = config.model
    mode = None if model.mode == "low" else model.mode
    parts = [model.detector or model.front, model.wavelet, mode, model.backbone.removeprefix("torchvision/")]
    return "-".join(filter(None, parts))


def with_absolute_paths(config: Config) -> Config:
    """Workers, and later commands, start in other folders."""
    paths: dict[str, Any] = {} if config.data == "demo" else {"data": storage.absolute(config.data)}
    if config.unlabelled:
        paths["unlabelled"] = storage.absolute(config.unlabelled)
    if config.teacher:
        paths["teacher"] = absolute(config.teacher)
    if config.classes not in (None, IMAGENET):
        paths["classes"] = storage.absolute(str(config.classes))
    paths |= keys.flatten({"model": resolved(config.model).model_dump(mode="json")})
    return keys.build(Config, keys.values_of(config) | paths)


def check_options(config: Config, kind: str) -> None:
    """The checks that need only the kind of the data, and no weights."""
    task = find_task(config.model)
    task.check(model_name(config), config.data, kind, keys.values_of(config))
    task.scorer(Context(), Spool())  # which may need an extra
    _check_batch(config)
    if config.augment.transform:
        check_transform(config.augment.transform)
    if config.group_by_aspect and kind != "boxes":
        raise RunError(f"group_by_aspect is for detectors, and {config.data} holds {kind}; leave it out")
    for name in config.track:
        if not find_spec(name):
            raise RunError(f"--track {name} needs an extra; run `pip install 'pacfno[{name}]'`")


def check_model(config: Config, weights: Weights | None) -> None:
    """The checks of the model that do not depend on the classes, so that they need not wait for sharding."""
    start = _build(config, ("one", "other"), weights)
    model = start.model.eval()
    try:
        with torch.no_grad():
            model(torch.zeros(1, *model.input_shape(model.size)))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise RunError(
            f"{config.model.backbone} does not run at {model.size} px ({str(error).splitlines()[0]}); change model.size"
        ) from None
    _check_rates(start, config, plan_stages(config, model.size, 1))


def plan_training(
    requested: Config, shards: ShardSet, weights: Weights | None, note: Callable[[str], None]
) -> TrainingPlan:
    """Raises on the mistakes that depend on the data. Writes nothing."""
    config, identity = requested, training_identity(requested, shards, weights)
    folder = choose_folder(config.out, "runs", model_name(config), identity)
    if list(shards.manifest.splits) == ["train"] and shards.classes and not config.holdout:
        if "group_column" in shards.manifest.options:
            raise RunError(f"no group of {config.data} fell to validation; add more groups, or a split column")
        note("No image fell to validation, so this run holds out a part of each class.")
        config = config.model_copy(update={"holdout": VALIDATION_SHARE})
    count = _training_count(config, shards)
    config = with_balance(config, shards, note)
    if config.loss:
        check_loss(config, len(shards.classes))
    if config.selects and config.holdout:
        note("The best step is chosen on the images that validate, so their scores will be a little too good.")
    if count < config.batch_size:
        note(f"There are only {count} training images, so a batch is {count}, not {config.batch_size}.")
        config = config.model_copy(update={"batch_size": count})
        _check_batch(config)
    start = _build(config, shards.classes, weights)
    if size := fitted_size(config, start, weights, shards):
        fitted = config.model_copy(update={"model": config.model.model_copy(update={"size": size})})
        with suppress(RunError, ModelError, AssertionError):  # a transformer's weights are for one size alone
            check_model(fitted, weights)
            config, start = fitted, _build(fitted, shards.classes, weights)
            note(f"The model's size is {size} px; --model.size sets another.")
    config, teacher = _with_teacher(config, start, weights, shards, note)
    if weights is None or start.new_head or start.stale_statistics:  # the start is no model to go back to
        config = config.model_copy(update={"blend": 0.0})
    if ignored := config.model.ignored_keys:
        note(f"The {config.model.front} front ignores {' and '.join(ignored)}.")
    size = start.model.size
    native = native_resolutions(config, size, training_sizes(config, shards))
    stages = plan_stages(config, size, count // config.batch_size, native)
    if native and config.stage2.epochs:
        note(f"Stage 2 also trains at the images' own sizes: {', '.join(map(str, native))} px.")
    _check_rates(start, config, stages)
    resolutions, validate_at = all_resolutions(config, size), _validation_steps(config, stages)
    return TrainingPlan(
        config,
        requested,
        identity,
        shards,
        folder,
        weights,
        resolutions,
        stages,
        validate_at,
        start.new_head,
        inherited_digests(config),
        teacher,
        config.degrade,
        _curve_steps(config, stages[-1].steps.stop),
    )


def _with_teacher(
    config: Config, start: Start, weights: Weights | None, shards: ShardSet, note: Callable[[str], None]
) -> tuple[Config, Weights | None]:
    """Without the losses that the teacher cannot give."""
    teacher = choose_teacher(config, start, weights)
    if not (teacher and matches_features(start.model, teacher)):
        config = config.model_copy(update={"distill_features": 0.0})
    if config.distill and teacher and set(start.model.classes) <= set(teacher.classes or ()):
        return config, teacher
    if config.unlabelled and not (config.distill_features and class_counts(shards).any()):
        raise RunError(
            "no teacher knows these classes, so the unlabelled images would teach nothing of them; "
            "give --distill 1 and, as --teacher, a model that was trained on them"
        )
    if config.distill and not config.distill_features:
        note("The starting weights do not know these classes, so the model learns from the labels alone.")
    return config, teacher if config.distill_features else None


def _build(config: Config, classes: tuple[str, ...], weights: Weights | None) -> Start:
    with torch.random.fork_rng(devices=[]):  # the caller's random state stays as it was
        return start_model(config.model, classes, weights)


def _training_count(config: Config, shards: ShardSet) -> int:
    """How many images are trained on. Refuses data that cannot be."""
    if not shards.classes:
        raise RunError(f"{config.data} has no labels; give data with a class for each image")
    if len(shards.classes) < find_task(config.model).min_classes:
        raise RunError(
            f"{config.data} has one class, {shards.classes[0]}; a classifier needs a folder for each of two or more"
        )
    if "train" not in shards.manifest.splits:
        raise RunError(f"{config.data} has no train split, so it can only be evaluated; see `pacfno evaluate`")
    for split in ("train",) if config.holdout else ("train", "val"):
        shards.check_sizes(split)
    share = held_out_share(config)
    held = int(shards.held_out("train", share).sum()) if share else 0
    if share and not held:
        raise RunError("every class has one training image or group, so none can be held out; add more")
    return shards.split("train").count - held


def _validation_steps(config: Config, stages: tuple[Stage, ...]) -> frozenset[int]:
    regular = range(0)
    if config.validate_every:
        last = stages[-1]
        regular = range(0, last.steps.stop, max(1, round(config.validate_every * last.steps_per_epoch)))
    if len(regular) > MAX_VALIDATIONS:
        raise RunError(f"the run is over the limit of {MAX_VALIDATIONS:,} validations; raise validate_every")
    return frozenset({0, *regular, *(stage.steps.stop for stage in stages)})


def _curve_steps(config: Config, steps: int) -> frozenset[int]:
    points = 0 if config.validate_every else max(config.curve_points, SELECTION_POINTS * config.selects)
    return frozenset(round(steps * point / (points + 1)) for point in range(1, points + 1)) - {0}


def _check_batch(config: Config) -> None:
    least = config.workers[0] if isinstance(config.workers, tuple) else config.workers or 1
    if config.batch_size < least:
        raise RunError(
            f"a batch of {config.batch_size} is too small for {least} workers; raise batch_size, or use fewer"
        )


def _check_rates(start: Start, config: Config, stages: tuple[Stage, ...]) -> None:
    for stage in stages:
        if not any(peak_rates(start.model, start.new_head, stage.config, config.optimizer).values()):
            raise RunError(
                f"nothing would learn in stage {stage.number}: the front has no weights to train, and backbone_lr is 0"
            )
