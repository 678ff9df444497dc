"""Each kind of model takes some steps with its recipe's settings, and its gradients are compared with eager float32."""

import math
import sys
import time
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from benchmarks.steps import BATCH, random_batch
from benchmarks.timing import DEVICE, row
from cluster.config import recipes
from cluster.distributed.context import Context, cudnn_settings
from cluster.tasks import find_task
from cluster.training.learner import Learner
from cluster.training.schedule import Stage, plan_stages
from data_shards.batches import Batch
from pacfno.creation import create_model

ON_GPU = DEVICE.type == "cuda"
CLASSES = [f"class{number}" for number in range(10)]  # as in the photos' shards, so that compiled graphs are shared
STEPS = 8 if ON_GPU else 2  # at each resolution; enough for float16's loss scale to settle
COLUMNS = ("Model", "Step", "Loss, first → last", "Gradient error against eager float32", "Eager's own", "Seconds")
# Half precision itself moves a gradient, so a compiled one may be off by twice what an eager one is, and this more.
SLACK = 0.05

SMALL = {"batch_size": BATCH // 4}
BRIEF = SMALL | {"stage1.epochs": 0, "resolutions": [32]}
DETECTOR = {"batch_size": 2} | ({} if ON_GPU else {"model.backbone": "resnet10t"})
# name -> the recipe, and the keys that make it fit beside other checks
TIMED: dict[str, tuple[str, dict[str, Any]]] = {
    "PAC-FNO + ResNet-18": ("pacfno-resnet18", {}),
    "WaveCNet-18 `ch2.2`": ("wavecnet-resnet18", {}),
    "WaveCNet-18 `haar`": ("wavecnet-resnet18", {"model.wavelet": "haar"}),
    "ResNet-18": ("wavecnet-resnet18", {"model.wavelet": None}),
}
MODELS = TIMED | {
    "PAC-FNO + WaveCNet-18": ("pacfno-wavecnet-resnet18", BRIEF),
    "Fine-tuning with distillation": ("finetune", BRIEF),
    "3D WaveCNet": ("wavecnet-resnet16-3d", SMALL | {"model.backbone": "resnet16_3d", "model.size": 32}),
    "Faster R-CNN": ("wavecnet-faster-rcnn", DETECTOR),
    "RetinaNet": ("wavecnet-retinanet", DETECTOR),
    **{front.upper(): ("pacfno-resnet18", BRIEF | {"model.front": front}) for front in ("fno", "uno", "afno")},
    "WaveCNet-18, concat": ("wavecnet-resnet18", SMALL | {"model.mode": "concat"}),
    "BlurPool ResNet-18": ("wavecnet-resnet18", SMALL | {"model.mode": "blur", "model.wavelet": None}),
    # timm's, which has no stochastic depth: Inductor draws other random numbers than eager does.
    "PAC-FNO (2, 4) + ConvNeXt": (
        "pacfno-convnext-tiny",
        BRIEF | {"model.backbone": "convnext_tiny" if ON_GPU else "test_convnext"},
    ),
    "PAC-FNO + ViT": ("pacfno-vit-b16", BRIEF | ({} if ON_GPU else {"model.backbone": "test_vit"})),
}
TINY = {"model.backbone": "test_resnet", "model.size": 64}


def settings(name: str) -> tuple[str, dict[str, Any]]:
    recipe, keys = MODELS[name]
    return recipe, {"model.pretrained": False, "batch_size": BATCH} | ({} if ON_GPU else TINY) | keys


def create_learner(name: str, **changes: Any) -> tuple[Learner, tuple[Stage, ...]]:
    recipe, keys = settings(name)
    config = recipes.configure(recipe, keys | changes)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = find_task(config.model).fixed_shapes  # as the trainer has it
    model = create_model(config.model, CLASSES)
    with torch.no_grad():  # away from the zeros that would hide whole branches from the gradient
        for parameter in model.parameters():
            parameter.add_(0.01 * torch.randn(parameter.shape))
    teacher = create_model(config.model.model_copy(update={"front": "resize"}), CLASSES) if config.distill else None
    return Learner(model, False, config, Context(device=DEVICE), teacher), plan_stages(config, model.size, 1000)


def train(learner: Learner, stages: tuple[Stage, ...], steps: int) -> tuple[list[float], dict[object, Tensor]]:
    """The losses, and the direction of each parameter group's gradient at each stage and resolution.

    Gradients are taken in a first round that leaves the weights alone, so that all learners have the same.
    """
    directions: dict[object, Tensor] = {}
    losses = []
    for measuring in (True, False):
        for stage in stages:
            learner.begin(stage)
            for resolution in stage.resolutions:
                batch = random_batch(learner, resolution)
                if measuring:
                    found = gradient_directions(learner, batch, stage.steps.start, resolution)
                    directions |= {(stage.number, resolution, group): own for group, own in found.items()}
                else:
                    losses += [learner.step(step, batch, resolution).item() for step in stage.steps[:steps]]
    return losses, directions


def gradient_directions(learner: Learner, batch: Batch, step: int, resolution: int) -> dict[str, Tensor]:
    """Unit vectors, so that float16's loss scale drops out. A step that overflows it is taken again."""
    groups: dict[str, list[Tensor]] = defaultdict(list)

    def take_gradients(*_: object) -> None:
        groups.clear()
        for parameter, group in learner.model.parameter_groups().items():
            if parameter.grad is not None:
                groups[group].append(parameter.grad.flatten().cpu())
        for group in learner.optimizer.param_groups:
            group["lr"] = 0

    with learner.optimizer.register_step_pre_hook(take_gradients):
        for _ in range(STEPS):
            learner.step(step, batch, resolution)
            gradients = {group: torch.cat(parts).double() for group, parts in groups.items()}
            if all(gradient.isfinite().all() for gradient in gradients.values()):
                break
    return {group: (own / own.norm().clamp(min=1e-30)).float() for group, own in gradients.items()}


def check(name: str) -> None:
    began = time.monotonic()
    learner, stages = create_learner(name)
    losses, directions = train(learner, stages, STEPS)
    precision = str(learner.context.dtype(learner.config.precision)).removeprefix("torch.")
    step = f"{'compiled' if learner.compiled else 'eager'} {precision}"
    del learner
    _, eager = train(*create_learner(name, compile=False), 0)
    with cudnn_settings(allow_tf32=False):
        _, exact = train(*create_learner(name, compile=False, precision="fp32"), 0)
    errors = [tuple((own[key] - exact[key]).norm().item() for own in (directions, eager)) for key in exact]
    worst = (f"{max(column):.3f}" for column in zip(*errors, strict=True))
    row(name, step, f"{losses[0]:.2f} → {losses[-1]:.2f}", *worst, f"{time.monotonic() - began:.0f}")
    if not all(map(math.isfinite, losses)):
        sys.exit("The loss is not finite.")
    if wrong := [key for key, (ours, own) in zip(exact, errors, strict=True) if not ours <= 2 * own + SLACK]:
        sys.exit(f"The gradient is further from float32's than eager's is, at (stage, resolution, group) {wrong}.")
