"""An evaluation's passes, from shards to counts, beside the bare model on tensors in memory."""

import tempfile
from functools import partial

import timm
import torch

from benchmarks.photos import photo_shards
from benchmarks.timing import DEVICE, heading, in_turn, rate, row, speed_ratio
from cluster.distributed.context import Context
from cluster.evaluation.config import EvaluationConfig
from cluster.evaluation.evaluator import Evaluator
from cluster.evaluation.plan import plan_evaluation
from data_shards.parallel import usable_cores
from data_shards.sources.imagenet_c import MIXED
from pacfno.config import ModelConfig
from pacfno.model import Classifier

BATCH = 128 if DEVICE.type == "cuda" else 8


@torch.no_grad()
def infer(model: torch.nn.Module, count: int) -> None:
    images = torch.randn(BATCH, 3, 224, 224, device=DEVICE).contiguous(memory_format=torch.channels_last)
    for first in range(0, count, BATCH):
        model(images[: count - first])


def main() -> None:
    heading("Evaluation of ResNet-18, float32", "Views/s", "Of the bare model", "Of the clean rate")
    bare = timm.create_model("resnet18").eval().to(DEVICE, memory_format=torch.channels_last)
    with photo_shards() as shards, tempfile.TemporaryDirectory() as folder:
        models = {"bare": Classifier(ModelConfig(front="resize"), shards.classes)}
        # One resolution is the worst case: with more, each decode serves several views.
        config = EvaluationConfig(out=f"{folder}/out", resolutions=(224,), corruptions=(MIXED,))
        plan = plan_evaluation(models, config, shards, print)
        evaluator = Evaluator(plan, Context(device=DEVICE, cores=usable_cores()))
        views = shards.split("val").count
        infer(bare, 2 * BATCH)
        passes = {"clean": ("clean", "clean"), "mixed": ("corruption", MIXED)}
        rivals = {name: partial(evaluator.measure, *own) for name, own in passes.items()}
        clean, mixed, peer = in_turn(rivals | {"bare": partial(infer, bare, views)}, 3, False).values()
        row("At 224 px alone", rate(views, clean), speed_ratio(clean, peer), "")
        row("Under `--corruptions mixed`", rate(views, mixed), speed_ratio(mixed, peer), speed_ratio(mixed, clean))
