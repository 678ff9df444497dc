"""A whole training step, beside the bare backbone's and the plain float32 transcription's."""

from collections.abc import Callable
from functools import partial
from itertools import count
from statistics import median

import timm
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.plain import PlainPACFNO, PlainWaveResNet
from benchmarks.timing import DEVICE, heading, in_turn, peak_memory, rate, row, speed_ratio
from cluster.config import recipes
from cluster.distributed.context import Context
from cluster.training.learner import Learner
from cluster.training.schedule import plan_stages
from data_shards.batches import Batch
from pacfno import PACFNO
from pacfno.model import Classifier

BATCH = 128 if DEVICE.type == "cuda" else 16
CLASSES = [str(number) for number in range(1000)]
WAVELETS = ("haar", "ch2.2", "ch3.3")

Step = Callable[[], object]


def random_batch(learner: Learner, resolution: int) -> Batch:
    """As the loader hands it over for a step at `resolution`, and the same on every call."""
    count, random, views = learner.config.batch_size, torch.Generator().manual_seed(resolution), {}
    for side in learner.task.needs(resolution):
        channels, *sides = learner.model.input_shape(side)
        pixels = torch.randint(256, (count, *sides, channels), generator=random, dtype=torch.uint8)
        views[side] = pixels.movedim(-1, 1).to(DEVICE)
    labels, indices = torch.arange(count) % len(learner.model.classes), torch.arange(count)
    if not learner.config.model.detector:
        return Batch(views, labels.to(DEVICE), indices)
    box = {"boxes": torch.tensor([[0.2, 0.1, 0.7, 0.8]]), "crowd": torch.tensor([False])}
    targets = [box | {"labels": label[None]} for label in labels]
    return Batch({side: list(view) for side, view in views.items()}, targets, indices)


def ours(resolution: int, batch: int = BATCH, stage: int = 1, **model: object) -> Step:
    """The step that `pacfno train` takes, from a loader's uint8 batch."""
    keys = {f"model.{key}": value for key, value in ({"wavelet": None} | model).items()}
    config = recipes.configure("wavecnet-resnet18", keys | {"batch_size": batch, "stage1.lr": 1e-3, "stage2.epochs": 1})
    learner = Learner(Classifier(config.model, CLASSES), False, config, Context(device=DEVICE))
    learner.begin(plan_stages(config, learner.model.size, 1000)[stage - 1])
    return partial(learner.step, 0, random_batch(learner, resolution), resolution)


def plain(model: nn.Module, resolution: int) -> Step:
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    images, targets = torch.randn(BATCH, 3, resolution, resolution, device=DEVICE), torch.arange(BATCH, device=DEVICE)

    def step() -> None:
        F.cross_entropy(model(images), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def robust_table() -> None:
    """One step at each resolution, with the teacher."""
    config = recipes.configure("robust", {"model.pretrained": False})
    teacher = Classifier(config.model.model_copy(update={"front": "resize"}), CLASSES)
    learner = Learner(Classifier(config.model, CLASSES), False, config, Context(device=DEVICE), teacher)
    (stage,) = plan_stages(config, learner.model.size, 1000)
    learner.begin(stage)
    batch, steps = random_batch(learner, learner.model.size), count()
    times = in_turn(
        {
            "steps": lambda: [learner.step(next(steps), batch, r) for r in stage.resolutions],
            "degrading": lambda: [learner.task.examples(batch, r, next(steps)) for r in stage.resolutions],
        }
    )
    heading(f"Step of {config.batch_size}", "img/s", "Camera model and distortions")
    share = median(times["degrading"]) / median(times["steps"])
    row("`robust`", rate(config.batch_size * len(stage.resolutions), times["steps"]), f"{share:.1%} of it")


def main() -> None:
    robust_table()
    precision = str(Context(device=DEVICE).dtype("auto")).removeprefix("torch.")
    pairs = {
        f"PAC-FNO (1, 2) + ResNet-18, {r} px": (
            ours(r, front="pacfno"),
            plain(nn.Sequential(PlainPACFNO(PACFNO()), timm.create_model("resnet18")), r),
        )
        for r in (32, 64, 128, 224)
    } | {
        f"WaveCNet-18 `{name}`": (
            ours(224, wavelet=name),
            plain(PlainWaveResNet(timm.create_model("resnet18"), name), 224),
        )
        for name in WAVELETS
    }
    steps = {name: own for name, (own, _) in pairs.items()} | {"bare": ours(224)}
    times = in_turn(steps | {f"plain {name}": written_out for name, (_, written_out) in pairs.items()})
    heading(
        f"Step of {BATCH}, {precision}",
        "img/s",
        "Of the bare backbone",
        "Of the plain equations",
        "Peak MB, ours / plain",
    )
    for name, pair in pairs.items():
        ratios = (speed_ratio(times[name], times[peer]) for peer in ("bare", f"plain {name}"))
        row(name, rate(BATCH, times[name]), *ratios, " / ".join(f"{peak_memory(step) / 1e6:,.0f}" for step in pair))
    times = in_turn({str(name): ours(224, BATCH // 2, backbone="resnet50", wavelet=name) for name in (None, *WAVELETS)})
    for name in WAVELETS:
        own = times[name]
        row(
            f"WaveCNet-50 `{name}`, step of {BATCH // 2}",
            rate(BATCH // 2, own),
            speed_ratio(own, times["None"]),
            "",
            "",
        )
