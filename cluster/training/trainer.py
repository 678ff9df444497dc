"""The training loop, as each rank runs it. It needs only torch.distributed."""

import math
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch

from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.runs import folder as run_folder
from cluster.runs import results
from cluster.tasks import Task, create_scorer
from cluster.training import checkpoint as checkpoints
from cluster.training.learner import Learner
from cluster.training.loggers import Recorder
from cluster.training.plan import TrainingPlan, model_name
from cluster.training.schedule import Stage
from data_shards import storage
from data_shards.batches import Batch
from data_shards.loader import ShardLoader
from data_shards.views import Augmentation
from pacfno import saving
from pacfno.pretrained import original_model, start_model

DIGEST = 2**32
STATISTICS_IMAGES = 512  # from which a converted backbone's norm statistics are measured
STATISTICS_STEPS = 8  # from which the front's are, before each validation
FEWEST_STEPS_BETWEEN_CHECKPOINTS = 25  # at epoch ends: a tiny data set has one every step or two


def train(plan: TrainingPlan, context: Context) -> None:
    """Train from the run folder's last checkpoint, or from the start, and leave the model there."""
    Trainer(plan, context).run()


class Interval:
    """The steps since the last log line. The loss stays on the device until then."""

    def __init__(self, context: Context) -> None:
        self.loss, self.steps = torch.zeros((), device=context.device), 0
        self.began, self.waited = time.perf_counter(), 0.0
        self.samples = 0

    def add(self, step: int, batch: Batch, loss: torch.Tensor) -> None:
        self.loss += loss
        self.steps += 1
        # A sum, so that it shows which samples came at which step however ranks divide them.
        self.samples += sum(hash((step, index)) % DIGEST for index in batch.indices.tolist())


class Trainer:
    def __init__(self, plan: TrainingPlan, context: Context) -> None:
        self.plan, self.config, self.context = plan, plan.config, context
        torch.manual_seed(self.config.seed)
        torch.backends.cudnn.benchmark = plan.shards.kind != "boxes"  # it would search anew for each shape
        self.start = start_model(self.config.model, plan.shards.classes, plan.weights)
        teacher = original_model(plan.weights) if self.config.distill and plan.weights and not plan.new_head else None
        self.learner = Learner(self.start.model, self.start.new_head, self.config, context, teacher)
        augment = self.config.augment
        loader = partial(
            ShardLoader,
            plan.shards,
            resolutions=plan.resolutions,
            seed=self.config.seed,
            rank=context.rank,
            world_size=context.world_size,
            workers=context.loader_processes(self.config.loader.processes),
            augmentation=Augmentation(augment.smallest_crop, augment.flip, augment.policy, augment.erasing),
            holdout=self.config.holdout,
            cache_bytes=int(self.config.loader.cache_gb * 1e9),
        )
        self.training = loader("train", self.config.batch_size)
        self.validation = loader(
            plan.validation_split, math.ceil(self.config.batch_size / self.config.optimizer.accumulate)
        )
        self.validations: list[dict[str, Any]] = []
        self.saved_at, self.warned = time.monotonic(), False

    def run(self) -> None:
        step = self.resume()
        self.recorder = Recorder(self.plan.folder, step) if self.context.rank == 0 else None
        precision = str(self.context.dtype(self.config.precision)).removeprefix("torch.")
        self.context.send(
            "start", step=step, workers=self.context.world_size, device=self.context.device.type, precision=precision
        )
        try:
            if step == 0:
                self.prepare()
            for stage in self.plan.stages:
                if step <= stage.steps.start:
                    self.learner.begin(stage)
                self.run_stage(stage, range(max(step, stage.steps.start), stage.steps.stop))
        finally:
            if self.recorder:
                self.recorder.close()
        if self.context.rank == 0:
            self.publish()

    def resume(self) -> int:
        folder = self.plan.folder / run_folder.CHECKPOINTS
        found = checkpoints.listed(folder)
        if not found:
            return 0
        checkpoint = checkpoints.load(found[-1])
        stage = next(stage for stage in self.plan.stages if stage.number == checkpoint.stage)
        self.learner.restore(checkpoint.state, stage)
        self.validations = checkpoint.validations
        return checkpoint.step

    def prepare(self) -> None:
        if self.start.stale_statistics:
            size, steps = self.start.model.size, math.ceil(STATISTICS_IMAGES / self.config.batch_size)
            batches = islice(self.training.epoch(0, needs=lambda step: [size]), steps)
            self.learner.measure_backbone_statistics(batch.views[size] for batch in batches)
        if 0 in self.plan.validate_at:
            self.validate(0, "before training")

    def run_stage(self, stage: Stage, steps: range) -> None:
        batches, interval = self.batches(stage, steps), Interval(self.context)
        for step in steps:
            asked = time.perf_counter()
            batch = next(batches)
            interval.waited += time.perf_counter() - asked
            interval.add(step, batch, self.learner.step(step, batch, stage.resolution(step)))
            taken = step + 1
            if taken % self.config.log_every == 0 or self.checkpoint_due(taken, stage):
                self.take_stock(taken, stage, interval)
                interval = Interval(self.context)

    def batches(self, stage: Stage, steps: range) -> Iterator[Batch]:
        """Both stages draw on one stream of epochs, so a step's number alone says which samples it has."""
        step, length = steps.start, self.training.steps
        while step < steps.stop:
            epoch, first = divmod(step, length)
            yield from self.training.epoch(epoch, first, partial(_needs, self.learner.task, stage, epoch * length))
            step += length - first

    def recent_views(self, stage: Stage, taken: int) -> Iterator[torch.Tensor]:
        """The last few steps' images, each resolution equally often. They are read again, so a resume has them too."""
        turn = len(stage.resolutions)
        steps = range(max(stage.steps.start, taken - turn * math.ceil(STATISTICS_STEPS / turn)), taken)
        for step, batch in zip(steps, self.batches(stage, steps), strict=False):
            yield batch.views[stage.resolution(step)]

    def checkpoint_due(self, taken: int, stage: Stage) -> bool:
        epoch, every = self.training.steps, self.config.checkpoint.every_steps
        at_epoch_end = taken % (epoch * math.ceil(FEWEST_STEPS_BETWEEN_CHECKPOINTS / epoch)) == 0
        return (
            at_epoch_end
            or taken == stage.steps.stop
            or taken in self.plan.validate_at
            or bool(every and taken % every == 0)
        )

    def take_stock(self, taken: int, stage: Stage, interval: Interval) -> None:
        """The one place where ranks agree, and where the host waits for the device: log, validate, save."""
        # Where the clock decides, rank 0's decides for all.
        overdue = (
            self.context.rank == 0 and time.monotonic() - self.saved_at > 60 * self.config.checkpoint.every_minutes
        )
        own = torch.tensor(
            [interval.loss.item(), interval.waited, interval.samples % DIGEST, overdue], dtype=torch.float64
        )
        loss, waited, samples, any_overdue = self.context.sum(own).tolist()
        seconds = time.perf_counter() - interval.began
        warned, self.warned = self.warned, self.context.preempted()
        saving_now = self.checkpoint_due(taken, stage) or any_overdue or (self.warned and not warned)
        if not math.isfinite(loss) or (saving_now and self.context.sum((~self.learner.is_finite()).int())):
            raise RunError(
                f"the loss or the weights stopped being finite by step {taken}, and were not saved; "
                f"lower stage{stage.number}.lr or stage{stage.number}.backbone_lr, or set optimizer.clip"
            )
        line = {
            "step": taken,
            "stage": stage.number,
            "epoch": round(taken / self.training.steps, 4),
            "loss": loss / interval.steps,
            "lr": stage.config.lr * stage.rate_factor(taken - 1),
            "images_per_second": interval.steps * self.config.batch_size / seconds,
            "data_wait": waited / self.context.world_size / seconds,
            "sample_digest": f"{int(samples) % DIGEST:08x}",
        }
        self.context.send("log", **line)
        if taken in self.plan.validate_at:
            self.learner.measure_front_statistics(self.recent_views(stage, taken))
            rows = self.validate(taken, f"after stage {stage.number}" if taken == stage.steps.stop else None)
            line[results.headline_key(rows[0])] = {str(row["resolution"]): results.headline(row) for row in rows}
            self.learner.train_mode()
        if self.recorder:
            self.recorder.log(line)
            if saving_now:
                state = checkpoints.snapshot(self.learner.state())
                checkpoint = checkpoints.Checkpoint(taken, stage.number, state, list(self.validations))
                self.recorder.save(checkpoint, self.config.checkpoint.keep)
                self.saved_at = time.monotonic()

    def validate(self, taken: int, milestone: str | None) -> list[results.Row]:
        """The metrics at every resolution. Ranks' counts differ, so the model runs without DDP."""
        context, model, name = self.context, self.learner.result.eval(), model_name(self.config)
        context.send("validating")
        context.broadcast_buffers(model)
        scorers = {resolution: create_scorer(model, context) for resolution in self.plan.resolutions}
        for batch in self.validation.epoch():
            with torch.no_grad(), context.autocast(self.config.precision):
                for resolution, scorer in scorers.items():
                    scorer.add(model(context.images(batch.views[resolution])), batch.only(resolution))
        rows = [results.make_row(name, resolution, scorer.score()) for resolution, scorer in scorers.items()]
        # A sweep's trial may be measured only at other sizes than its own.
        reference = next((results.headline(row) for row in rows if row["resolution"] == model.size), None)
        for row in rows:
            results.set_relative(row, reference)
        self.validations.append({"step": taken, "milestone": milestone, "rows": rows})
        context.send("validation", **self.validations[-1])
        return rows

    def publish(self) -> None:
        """The model file comes last: it is what marks a run as finished."""
        plan = self.plan
        summary = {
            "data": results.describe_data(plan.shards, self.config.data, plan.validation_split),
            "images_seen": plan.steps * self.config.batch_size,
            "rows": self.validations[-1]["rows"],
            "validations": self.validations,
        }
        results.write_results(plan.folder, summary)
        storage.write(plan.folder / run_folder.MODEL, saving.to_bytes(self.learner.result))


def _needs(task: Task, stage: Stage, epoch_start: int, step: int) -> list[int]:
    return task.needs(stage.resolution(epoch_start + step))
