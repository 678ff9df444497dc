"""A run's stages as data for the loop. Lengths become steps here, once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.config.training import MIN_RESOLUTION, Config, StageConfig
from cluster.errors import RunError
from cluster.tasks import find_task
from data_shards import survey
from data_shards.manifest import ShardSet, Sizes
from pacfno.preprocessing import after_training
from pacfno.pretrained import Start, Weights

MAX_STEPS = 10**9 - 1
STRIDE = 32  # of a usual backbone
LEAST_FITTED_SIZE = 3 * STRIDE  # below this its last feature maps are smaller than its kernels


@dataclass(frozen=True)
class Stage:
    number: int
    steps: range  # counted from the start of the run
    resolutions: tuple[int, ...]  # one a step, in rotation
    frozen_statistics: bool  # the backbone's norms use their stored statistics
    config: StageConfig
    steps_per_epoch: int

    def resolution(self, step: int) -> int:
        return self.resolutions[(step - self.steps.start) % len(self.resolutions)]

    def rate_factor(self, step: int) -> float:
        """The fraction of the peak learning rates that a step uses."""
        done, length = step - self.steps.start, len(self.steps)
        warmup = round(self.config.warmup * length)
        if done < warmup:
            return (done + 1) / (warmup + 1)
        if self.config.decay == "step":
            passed = sum(done >= epoch * self.steps_per_epoch for epoch in self.config.decay_at)
            regular = int(done / (self.config.decay_every * self.steps_per_epoch))
            return 0.1 ** (passed if self.config.decay_at else regular)
        return (1 + math.cos(math.pi * (done - warmup) / (length - warmup))) / 2


def all_resolutions(config: Config, size: int) -> tuple[int, ...]:
    lower = {r for r in config.resolutions if r < size and find_task(config.model).multi_resolution}
    return (*sorted(lower), size)


def fitted_size(config: Config, start: Start, weights: Weights | None, shards: ShardSet) -> int | None:
    """For `fit_size`: the size of an earlier run or, if the images are small, a smaller one than is published."""
    if not config.fit_size or config.model.size:
        return None
    if weights and weights.config.size:
        return weights.config.size
    if weights and not start.new_head:  # that head was trained at the published size
        return None
    sides = survey.short_sides(shards, "train")
    wanted = max(2 * sides.median, sides.ninetieth_percentile, LEAST_FITTED_SIZE)
    return size if (size := STRIDE * math.ceil(wanted / STRIDE)) < start.model.size else None


def native_resolutions(config: Config, size: int, sides: Sizes | None) -> tuple[int, ...]:
    """The sizes at which the model will be given a small, a typical and a large image, if they are below its own."""
    if not sides or not find_task(config.model).varies_in_size:
        return ()
    rule = after_training(config.augment.smallest_crop)
    typical = (sides.tenth_percentile, sides.median, sides.ninetieth_percentile)
    return tuple(sorted({max(round(side * rule.kept), MIN_RESOLUTION) for side in typical if side < size}))


def plan_stages(config: Config, size: int, steps_per_epoch: int, native: Sequence[int] = ()) -> tuple[Stage, ...]:
    """Stage 1 at the model's size, then stage 2 over all resolutions. A stage of 0 epochs is left out."""
    stages, start = list[Stage](), 0
    every = tuple(sorted({*all_resolutions(config, size), *native}))
    for number, own, resolutions in ((1, config.stage1, (size,)), (2, config.stage2, every)):
        if own.epochs:
            stop = start + max(round(own.epochs * steps_per_epoch), own.min_steps, 1)
            # With neither trained weights nor a stage 1, there are no statistics worth keeping.
            frozen = number == 2 and bool(config.model.pretrained or stages)
            stages.append(Stage(number, range(start, stop), resolutions, frozen, own, steps_per_epoch))
            start = stop
    if not stages:
        raise RunError("both stages have 0 epochs, so there is nothing to train; set stage1.epochs or stage2.epochs")
    if start > MAX_STEPS:
        raise RunError(f"the run is over the limit of {MAX_STEPS:,} steps; lower the stages' epochs or min_steps")
    return tuple(stages)
