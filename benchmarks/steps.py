"""A whole training step, beside the bare backbone's and the plain float32 transcription's."""

from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.plain import PlainPACFNO, PlainWaveResNet
from benchmarks.timing import DEVICE, heading, in_turn, rate, row, speed_ratio
from cluster import recipes
from cluster.learner import Learner
from cluster.rank import Rank
from cluster.stages import plan_stages
from data_shards.batches import Batch
from pacfno import PACFNO
from pacfno.model import Classifier

BATCH = 128 if DEVICE.type == "cuda" else 16
CLASSES = [str(number) for number in range(1000)]
TARGETS = torch.arange(BATCH)


def ours(resolution: int, **model: object) -> Callable[[], object]:
    """The step that `pacfno train` takes, from a loader's uint8 batch."""
    keys = {f"model.{key}": value for key, value in ({"wavelet": None} | model).items()}
    config = recipes.configure("wavecnet-resnet18", keys | {"batch_size": BATCH, "stage1.lr": 1e-3})
    learner = Learner(Classifier(config.model, CLASSES), False, config, Rank(device=DEVICE))
    learner.begin(plan_stages(config, 224, 1000)[0])
    view = torch.randint(256, (BATCH, resolution, resolution, 3), dtype=torch.uint8).permute(0, 3, 1, 2).to(DEVICE)
    return lambda: learner.step(0, Batch({resolution: view}, TARGETS, TARGETS), resolution)


def plain(model: nn.Module, resolution: int) -> Callable[[], object]:
    optimizer = torch.optim.SGD(model.to(DEVICE).parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)
    images, targets = torch.randn(BATCH, 3, resolution, resolution, device=DEVICE), TARGETS.to(DEVICE)

    def step() -> None:
        F.cross_entropy(model(images), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def main() -> None:
    heading(
        f"Step of {BATCH}, {Rank(device=DEVICE).dtype('auto')}",
        "img/s",
        "Of the bare backbone",
        "Of the plain float32 equations",
    )
    bare = ours(224)
    for resolution in (32, 64, 128, 224):
        written_out = nn.Sequential(PlainPACFNO(PACFNO()), timm.create_model("resnet18"))
        _compare(
            f"PAC-FNO (1, 2) + ResNet-18, {resolution} px",
            ours(resolution, front="pacfno"),
            bare,
            plain(written_out, resolution),
        )
    for wavelet in ("haar", "ch2.2", "ch3.3"):
        written_out = PlainWaveResNet(timm.create_model("resnet18"), wavelet)
        _compare(f"WaveCNet-18 `{wavelet}`", ours(224, wavelet=wavelet), bare, plain(written_out, 224))


def _compare(
    name: str, own: Callable[[], object], bare: Callable[[], object], written_out: Callable[[], object]
) -> None:
    times = in_turn({"ours": own, "bare": bare, "plain": written_out})
    row(
        name,
        rate(BATCH, times["ours"]),
        speed_ratio(times["ours"], times["bare"]),
        speed_ratio(times["ours"], times["plain"]),
    )
