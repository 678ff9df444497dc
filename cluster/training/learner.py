"""One rank's model with all that updates it: DDP, the optimiser, the scaler and the moving average."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from cluster.config.training import Config
from cluster.distributed.context import Context
from cluster.errors import RunError
from cluster.tasks import create_task
from cluster.training.batchnorm import allow_lone_samples, synchronise_norms
from cluster.training.compilation import CompiledMethods
from cluster.training.convolutions import convolve_tiny_maps_in_float32
from cluster.training.optimizer import create_optimizer, optimizer_tensors, restore_optimizer
from cluster.training.refit import Refit, image_count
from cluster.training.schedule import Stage
from data_shards.batches import Batch
from data_shards.order import share
from pacfno.model import Classifier, Model
from pacfno.norms import batch_norms

State = dict[str, dict[str, Tensor]]


class Learner:
    def __init__(
        self, model: Model, new_head: bool, config: Config, context: Context, teacher: Model | None = None
    ) -> None:
        self.model, self.new_head, self.config, self.context = model.to(context.device), new_head, config, context
        if config.sync_batchnorm and context.world_size > 1:
            if context.device.type != "cuda":
                raise RunError("sync_batchnorm works only on GPUs; turn it off, or use one worker")
            synchronise_norms(model)
        elif config.batch_size < 2 * context.world_size * config.optimizer.accumulate:
            allow_lone_samples(model)
        if context.device.type == "cpu" and context.dtype(config.precision) == torch.bfloat16:
            convolve_tiny_maps_in_float32(model)
        decay = config.optimizer.ema
        self.average = ModelEmaV3(model, decay, use_warmup=True) if decay else None
        self.teacher, self.task = teacher, create_task(model, teacher, config, context)
        self.scaler = torch.amp.GradScaler(
            context.device.type, enabled=context.dtype(config.precision) == torch.float16
        )
        methods = model.compilable() + (teacher.compilable() if teacher else [])
        backend = context.compile_backend if config.compile and methods else None
        self.compiled = backend is not None
        self._compiling = CompiledMethods(methods, backend).active if backend else nullcontext

    @property
    def result(self) -> Model:
        """The model that is validated and saved."""
        return self.average.module if self.average else self.model

    def measure_backbone_statistics(self, views: Iterable[Any]) -> None:
        """For a converted backbone, whose stored statistics are those of other layers."""
        model = self.model.eval()
        self._measure(model.backbone, map(model.backbone_input, self._parts(map(self.context.images, views))))
        if self.average:
            self.average.set(model)

    def refit_images(self) -> int:
        """How many images `refit_backbone` can take, or 0 unless the run matches an unconverted original's features."""
        config, model, original = self.config, self.model, self.teacher
        if not (original and config.distill_features) or config.teacher or original.config.down_sampling:
            return 0
        if model.config.mode == "concat":  # its layers are wider
            return 0
        example = next(model.parameters()).new_zeros(1, *model.input_shape(model.size))
        return image_count(model.eval().backbone, example)

    @torch.no_grad()
    def refit_backbone(self, views: Iterable[Tensor], count: int) -> None:
        """On `count` images, over all ranks."""
        assert self.teacher
        own = torch.cat(list(views))[: math.ceil(count / self.context.world_size)]
        images = self.teacher.backbone_input(self.context.images(own))
        Refit(self.model.eval().backbone, self.teacher.backbone, self.context.sum)(images)
        if self.average:
            self.average.set(self.model)

    def measure_front_statistics(self, inputs: Iterable[Tensor]) -> None:
        """For the model that is about to be validated.

        A small step in R moves the mean of a later block far, so running averages lag too much to be used.
        """
        model = self.result
        if isinstance(model, Classifier) and model.trains_front:
            self._measure(model.front, map(model.normalise, self._parts(inputs)))

    def _parts(self, batches: Iterable[Any]) -> Iterator[Any]:
        return (images[part] for images in batches for part in self._passes(len(images)))

    def _passes(self, samples: int) -> list[slice]:
        count = min(self.config.optimizer.accumulate, samples)
        parts = (share(range(samples), number, count) for number in range(count))
        return [slice(part.start, part.stop) for part in parts]

    @torch.no_grad()
    def _measure(self, module: nn.Module, inputs: Iterable[Tensor]) -> None:
        """Set the statistics of the norms in `module` to their mean over all ranks' `inputs`."""
        with self.context.autocast(self.config.precision):
            update_bn(inputs, module)
        for buffer in module.buffers():
            if buffer.is_floating_point():
                buffer.copy_(self.context.sum(buffer) / self.context.world_size)

    def begin(self, stage: Stage) -> None:
        self.stage = stage
        self.context.broadcast_buffers(self.model)
        self.optimizer = create_optimizer(self.model, self.new_head, stage.config, self.config.optimizer)
        self.parallel: DistributedDataParallel | None = None  # drops the last stage's hooks
        if self.context.world_size > 1:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.9 has no successor
                self.parallel = DistributedDataParallel(
                    self.model, broadcast_buffers=False, gradient_as_bucket_view=True
                )
            if self.context.world_size > 2 and self.context.device.type == "cpu":
                self.parallel.register_comm_hook(None, _mean_in_any_order)
        self.train_mode()

    def train_mode(self) -> None:
        self.model.train()
        if self.stage.frozen_statistics:
            for norm in batch_norms(self.model.backbone).values():
                norm.eval()

    def step(self, step: int, batch: Batch, resolution: int) -> Tensor:
        """Learn from this rank's share of a batch. Gives its part of the batch's mean loss, on the device."""
        config, context = self.config, self.context
        # Dropout and mixup follow from the step, so that a checkpoint needs no generator's state.
        _seed(hash((config.seed, step, context.rank)), context.device)
        examples, passes = self.task.examples(batch, resolution, step), self._passes(len(batch.indices))
        total = torch.zeros((), device=context.device)
        for part in passes:
            with self.parallel.no_sync() if self.parallel and part != passes[-1] else nullcontext():
                with self._compiling(), context.autocast(config.precision):
                    loss = self.task.loss(self.parallel or self.model, *(column[part] for column in examples))
                loss = loss / config.batch_size
                self.scaler.scale(loss * context.world_size).backward()  # DDP divides by the number of ranks
            total += loss.detach()
        self._update(step)
        return total

    def _update(self, step: int) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.stage.rate_factor(step)
        if self.config.optimizer.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.config.optimizer.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.average:
            self.average.update(self.model, step=step + 1)

    @torch.no_grad()
    def blend(self, start: dict[str, Tensor], fraction: float) -> None:
        """Move the result back towards the tensors that the run began with."""
        for key, tensor in self.result.state_dict().items():
            if tensor.is_floating_point():
                tensor.lerp_(start[key].to(tensor.device), fraction)

    def is_finite(self) -> Tensor:
        tensors = [*self.model.state_dict().values(), *self.result.state_dict().values()]
        return torch.stack([tensor.isfinite().all() for tensor in tensors]).all()

    def state(self) -> State:
        return {
            "model": self.model.state_dict(),
            "average": self.average.module.state_dict() if self.average else {},
            "optimizer": optimizer_tensors(self.optimizer, self.model),
            "scaler": {key: torch.tensor(value) for key, value in self.scaler.state_dict().items()},
        }

    def restore(self, state: State, stage: Stage) -> None:
        """Go on from a `state` that was taken during `stage`, or at its end."""
        self.model.load_state_dict(state["model"])
        if self.average:
            self.average.module.load_state_dict(state["average"])
        if state.get("scaler"):
            self.scaler.load_state_dict({key: value.item() for key, value in state["scaler"].items()})
        self.begin(stage)
        restore_optimizer(self.optimizer, self.model, state.get("optimizer", {}))


def _seed(seed: int, device: torch.device) -> None:
    """`torch.manual_seed` is slow: it queues a call, with a traceback, for each accelerator that is not in use."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def _mean_in_any_order(state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP regroups gradients after a process's first step, which changes the order of a sum of three or more.

    Summed in float64 they round alike in any order, so a resumed run matches an unbroken one.
    """
    gradients = bucket.buffer()
    total = dist.all_reduce(gradients.double(), async_op=True).get_future()
    return total.then(lambda done: gradients.copy_(done.value()[0] / dist.get_world_size()))
