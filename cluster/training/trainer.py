"""The training loop, as each rank runs it. It needs only torch.distributed."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from functools import partial

import torch

from cluster.config import keys
from cluster.distributed.context import Context, cudnn_settings
from cluster.errors import RunError, Stopped
from cluster.runs import results
from cluster.runs.folder import CONFIG, MODEL, PREDICTIONS, REPORT, RESULTS, RESULTS_CSV
from cluster.runs.trained import training_digests
from cluster.tasks import find_task
from cluster.tasks.camera import seen_corruptions
from cluster.tasks.classification import Classification
from cluster.training import checkpoint
from cluster.training.balance import class_counts
from cluster.training.learner import Learner
from cluster.training.loggers import Line, validation_curves
from cluster.training.meter import Meter
from cluster.training.plan import TrainingPlan, held_out_share
from cluster.training.schedule import Stage
from cluster.training.selection import Selection
from cluster.training.validation import Validation
from cluster.training.writer import RunWriter
from data_shards.loader import ShardLoader
from data_shards.pool import LoaderPool
from data_shards.streams import Batches
from data_shards.views import Augmentation
from pacfno import saving
from pacfno.model import Model
from pacfno.parts import NamedPart
from pacfno.preprocessing import after_training
from pacfno.pretrained import original_model, start_model

STATISTICS_IMAGES = 512  # from which a converted backbone's norm statistics are measured
STATISTICS_STEPS = 8  # from which the front's are, before each validation
MIN_CHECKPOINT_STEPS = 25  # between those at epoch ends: a tiny data set has one every step or two


def train(plan: TrainingPlan, context: Context) -> None:
    """Train from the run folder's last checkpoint, or from the start, and leave the model there."""
    trainer, fixed_shapes = Trainer(plan, context), find_task(plan.config.model).fixed_shapes
    with trainer.pool, cudnn_settings(benchmark=fixed_shapes, allow_tf32=plan.config.precision != "fp32"):
        trainer.run()


class Trainer:
    def __init__(self, plan: TrainingPlan, context: Context) -> None:
        self.plan, self.config, self.context = plan, plan.config, context
        config, augment = plan.config, plan.config.augment
        torch.manual_seed(config.seed)
        self.start = start_model(config.model, plan.shards.classes, plan.weights)
        teacher = original_model(plan.teacher) if plan.teacher else None
        if config.zero_head and self.start.new_head:
            for parameter in self.start.model.get_submodule(self.start.model.head).parameters():
                torch.nn.init.zeros_(parameter)
        self.initial = copy.deepcopy(self.start.model.state_dict()) if config.blend else None
        if find_task(config.model).varies_in_size:
            self.start.model.preprocessing = after_training(augment.smallest_crop)
        self.learner = Learner(self.start.model, self.start.new_head, config, context, teacher)
        if config.balance and isinstance(self.learner.task, Classification):
            self.learner.task.label_loss.adjust_logits(class_counts(plan.shards))
        transform = NamedPart(augment.transform) if augment.transform else None
        self.pool = LoaderPool(context.loader_processes(config.loader.processes))
        loader = partial(
            ShardLoader,
            plan.shards,
            resolutions=plan.resolutions,
            seed=config.seed,
            rank=context.rank,
            world_size=context.world_size,
            workers=self.pool,
            augmentation=Augmentation(augment.smallest_crop, augment.flip, augment.policy, augment.erasing, transform),
            holdout=held_out_share(config),
            group_by_aspect=config.group_by_aspect,
            cache_bytes=int(config.loader.cache_gb * 1e9),
            device=context.device if context.on_gpu else None,
        )
        sides = sorted({*plan.resolutions, *self.learner.task.needs(self.start.model.size)})
        self.train_loader = loader("train", config.batch_size, resolutions=sides)
        self.validation = Validation(plan, self.learner.result, context, loader, plan.validation_split)
        self.selection: Selection | None = None
        if config.selects:
            held_out = Validation(plan, self.learner.result, context, loader, "holdout")
            self.selection = Selection(held_out, config.patience, plan.stages[-1].steps, bool(config.balance))
        self.validations: list[Line] = []
        self.writer: RunWriter | None = None
        self.saved_at = time.monotonic()

    @property
    def end(self) -> int:
        """The plan's last step, unless the run has stopped early."""
        return self.selection.end if self.selection else self.plan.steps

    def run(self) -> None:
        step = self.resume()
        self.context.send_start(
            self.config.precision, step=step, compiled=self.learner.compiled, batch_size=self.config.batch_size
        )
        # A run that was stopped while it validated has saved its step, and still owes the scores.
        owed = self.plan.validates(step) and step not in (own["step"] for own in self.validations)
        last_line = self.open_writer(step, reopen_last=owed and step > 0)
        try:
            if step == 0:
                self.prepare()
            elif owed:
                self.validate_and_save(step, self.learner.stage, last_line)
            for stage in self.plan.stages:
                if step <= stage.steps.start:
                    self.learner.begin(stage)
                self.train_steps(stage, range(max(step, stage.steps.start), min(stage.steps.stop, self.end)))
        except BaseException as error:
            if self.writer:
                self.writer.close(wait=isinstance(error, Exception))  # a second Ctrl-C waits for nothing
            raise
        if self.writer:
            self.writer.close()
            self.publish()

    def resume(self) -> int:
        latest, damaged = checkpoint.load_latest(self.plan.folder)
        step = latest.step if latest else 0
        self.context.gather(step)  # no rank may still be reading when rank 0 removes files
        if damaged and self.context.rank == 0:
            text = f"The checkpoint {self.plan.folder / damaged[0]} is damaged, so the run goes on from step {step}."
            self.context.send("note", text=text)
            self.plan.folder.remove(*damaged)
        if latest:
            stage = next(stage for stage in self.plan.stages if stage.number == latest.stage)
            self.learner.restore(latest.state, stage)
            self.validations = latest.validations
            if self.selection:
                self.selection.restore(latest.state)
        return step

    def open_writer(self, step: int, reopen_last: bool) -> Line:
        """Gives the line of `step` if that is to be logged again."""
        if self.context.rank:
            return {}
        folder = self.plan.folder
        folder.remove(REPORT, RESULTS, RESULTS_CSV)  # those of an earlier end, whose model is gone
        if step < self.end:
            folder.remove(PREDICTIONS)
        # Without `out`, so that using the file as a recipe makes a run of its own.
        folder.write(CONFIG, keys.to_yaml(self.plan.requested, without={"out"}))
        kept = [line for line in folder.metrics() if line["step"] <= step]
        last = kept.pop() if reopen_last and kept and kept[-1]["step"] == step else {}
        self.writer = RunWriter(folder, kept, lambda saved: self.context.send("saved", checkpoint=saved))
        return last

    def prepare(self) -> None:
        if self.start.stale_statistics:
            size, refits = self.start.model.size, self.learner.refit_images()
            steps = math.ceil((refits or STATISTICS_IMAGES) / self.config.batch_size)
            batches = self.train_loader.stream(range(min(steps, self.train_loader.steps)), lambda step: [size])
            views = (batch.views[size] for batch in batches)
            if refits:
                self.context.send("note", text="Fitting the converted backbone's layers to the original's.")
                self.learner.refit_backbone(views, refits)
            else:
                self.learner.measure_backbone_statistics(views)
        if 0 in self.plan.validate_at:
            self.validate(0, "before training")

    def train_steps(self, stage: Stage, steps: range) -> None:
        """Between checkpoints the host never waits for the step that it has just queued."""
        context, config = self.context, self.config
        meter, pending = Meter(context, config.batch_size), None
        with closing(self.batches(stage, steps)) as batches:
            for step in steps:
                asked = time.perf_counter()
                batch = next(batches)
                data_seconds = time.perf_counter() - asked
                vote = context.any(lambda: [context.stop_requested(), self.checkpoint_overdue()])
                meter.add(step, batch, self.learner.step(step, batch, stage.resolution(step)), data_seconds)
                # Part of the step, so a resume cannot repeat it.
                if self.initial and step + 1 == self.plan.steps and not self.selection:
                    self.learner.blend(self.initial, config.blend)
                if pending:
                    self.log(self.checked(pending, stage))
                (stop, overdue), taken, pending = vote(), step + 1, None
                save = stop or overdue or self.checkpoint_due(taken, stage)
                if not save and taken % config.log_every:
                    continue
                epoch = round(taken / self.train_loader.steps, 4)
                pending = meter.close(step=taken, stage=stage.number, epoch=epoch, lr=self.learning_rate())
                if save:
                    self.validate_and_save(taken, stage, self.checked(pending, stage, weights=True))
                    if taken == self.end:
                        return
                    if stop:
                        raise Stopped
                    pending = None
                meter = Meter(context, config.batch_size)

    def batches(self, stage: Stage, steps: range) -> Batches:
        """Both stages draw on one stream of epochs, so a step's number alone says which samples it has."""
        return self.train_loader.stream(steps, lambda step: self.learner.task.needs(stage.resolution(step)))

    def recent_inputs(self, stage: Stage, taken: int) -> Iterator[torch.Tensor]:
        """The last few steps' images, each resolution equally often. They are read again, so a resume has them too."""
        turn = len(stage.resolutions)
        steps = range(max(stage.steps.start, taken - turn * math.ceil(STATISTICS_STEPS / turn)), taken)
        for step, batch in zip(steps, self.batches(stage, steps), strict=True):
            yield self.learner.task.inputs(batch, stage.resolution(step), step)

    def learning_rate(self) -> float:
        """That of most of the weights that learn: the backbone's, unless it is frozen."""
        groups = self.learner.optimizer.param_groups
        return float(max(groups, key=lambda group: sum(parameter.numel() for parameter in group["params"]))["lr"])

    def checkpoint_overdue(self) -> bool:
        """Where the clock decides, rank 0's decides for all."""
        return self.context.rank == 0 and time.monotonic() - self.saved_at > 60 * self.config.checkpoint.every_minutes

    def checkpoint_due(self, taken: int, stage: Stage) -> bool:
        epoch, every = self.train_loader.steps, self.config.checkpoint.every_steps
        at_epoch_end = taken % (epoch * math.ceil(MIN_CHECKPOINT_STEPS / epoch)) == 0
        scheduled = taken == stage.steps.stop or self.plan.validates(taken)
        return at_epoch_end or scheduled or bool(every and taken % every == 0)

    def checked(self, pending: Callable[[], Line], stage: Stage, weights: bool = False) -> Line:
        line = pending()
        if not math.isfinite(line["loss"]) or (weights and self.context.sum((~self.learner.is_finite()).int())):
            raise RunError(
                f"the loss or the weights stopped being finite by step {line['step']}, and were not saved; "
                f"lower stage{stage.number}.lr or stage{stage.number}.backbone_lr, or set optimizer.clip"
            )
        self.context.send("log", **line)
        return line

    def log(self, line: Line) -> None:
        if self.writer and "step" in line:
            self.writer.log(line)
            if self.config.track:
                self.context.send("metrics", line=line)

    def validate_and_save(self, taken: int, stage: Stage, line: Line) -> None:
        stopped = self.plan.validates(taken)
        if self.plan.validates(taken):
            with suppress(Stopped):  # the step is saved all the same
                self.learner.measure_front_statistics(self.recent_inputs(stage, taken))
                milestone = f"after stage {stage.number}" if taken == stage.steps.stop else None
                if self.selection:
                    milestone = self.select(self.selection, taken, stage) or milestone
                line |= validation_curves(self.validate(taken, milestone))
                self.learner.train_mode()
                stopped = False
        self.log(line)
        if self.writer:
            state = checkpoint.snapshot(self.learner.state()) | (self.selection.state() if self.selection else {})
            saved = checkpoint.Checkpoint(taken, stage.number, state, list(self.validations))
            self.writer.save(saved, self.config.checkpoint.keep)
        self.saved_at = time.monotonic()
        if stopped:
            raise Stopped

    def select(self, selection: Selection, taken: int, stage: Stage) -> str | None:
        """Score this step. At the end, go back to the best one and name it. A resume may safely repeat either."""
        selection.score(taken, self.evaluated_model())
        if taken < self.end:
            return None
        self.learner.result.load_state_dict(selection.weights)
        if self.initial:
            self.learner.blend(self.initial, self.config.blend)
            self.learner.measure_front_statistics(self.recent_inputs(stage, taken))
        stopping = f"Stopping early, at step {taken}. " * (taken < self.plan.steps)
        self.context.send("note", text=f"{stopping}Step {selection.best_step} did best on the held-out images.")
        return f"best, from step {selection.best_step}"

    def evaluated_model(self) -> Model:
        """Ranks' counts of images differ, so it runs without DDP."""
        model = self.learner.result.eval()
        self.context.send("validating")
        self.context.broadcast_buffers(model)
        return model

    def validate(self, taken: int, milestone: str | None) -> list[results.Row]:
        final = taken == self.end
        scored = self.validation.run(self.evaluated_model(), final, brief=not (final or taken in self.plan.validate_at))
        self.validations.append({"step": taken, "milestone": milestone, **scored})
        self.context.send("validation", step=taken, milestone=milestone, rows=scored["rows"])
        return self.validations[-1]["rows"]

    def publish(self) -> None:
        """The model file comes last: it is what marks a run as finished."""
        plan = self.plan
        summary = {
            "data": self.validation.data,
            "images_seen": self.end * self.config.batch_size,
            "rows": self.validations[-1]["rows"],
            "analysis": self.validations[-1].pop("analysis", {}),
            "validations": self.validations,
        }
        results.write_results(plan.folder, summary | (self.selection.summary() if self.selection else {}))
        model = self.learner.result
        model.white_level = plan.shards.manifest.options.get("white_level")
        model.trained_on = training_digests(plan.shards, self.config.holdout, plan.inherited)
        inherited = plan.weights.seen_corruptions if plan.weights else ()
        model.seen_corruptions = tuple(sorted({*seen_corruptions(self.config.degrade), *inherited}))
        plan.folder.write(MODEL, saving.to_bytes(model))
