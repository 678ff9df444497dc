"""A training step with every front and each of the papers' backbones, and one image from Python."""

from functools import partial

import torch

from benchmarks.steps import BATCH, ours
from benchmarks.timing import DEVICE, heading, in_turn, rate, row, speed_ratio
from pacfno.config import ModelConfig
from pacfno.model import Classifier, channels_last

SMALL_BATCH = BATCH // 4
ODD_SIDE = 57
IMAGE_SHAPES = ((57, 57), (224, 224), (299, 299), (375, 500), (3024, 4032))

# backbone -> its size, and the keys of each model that is built on it
MODELS: dict[str, tuple[int, list[dict[str, object]]]] = {
    "resnet18": (
        224,
        [
            *({"front": front} for front in ("pacfno", "fno", "uno", "afno")),
            *({"wavelet": "ch2.2", "mode": mode} for mode in ("average", "concat")),
            {"mode": "blur"},
        ],
    ),
    "inception_v3": (299, [{"front": "pacfno"}]),
    "convnext_tiny": (224, [{"front": "pacfno", "stages": 2, "branches": 4}]),
    "vit_base_patch16_224": (224, [{"front": "pacfno"}]),
    "vgg16_bn": (224, [{"wavelet": "ch2.2"}]),
    "densenet121": (224, [{"wavelet": "ch2.2"}]),
}


@torch.no_grad()
def one_image() -> None:
    model = Classifier(ModelConfig(), ["one", "other"]).to(DEVICE).eval()
    bare = partial(model.backbone, channels_last(torch.rand(1, 3, model.size, model.size, device=DEVICE)))
    heading("`model(image)`, PAC-FNO + ResNet-18", "img/s", "Of the bare backbone at 224 px")
    for height, width in IMAGE_SHAPES:
        times = in_turn({"ours": partial(model, torch.rand(1, 3, height, width, device=DEVICE)), "bare": bare})
        row(f"{height} × {width}", rate(1, times["ours"]), speed_ratio(*times.values()))


def main() -> None:
    heading(f"Step of {SMALL_BATCH}; fronts at {ODD_SIDE} px", "img/s", "Of the bare backbone")
    for backbone, (size, models) in MODELS.items():
        steps = {
            " ".join(map(str, keys.values())): ours(
                ODD_SIDE if "front" in keys else size, SMALL_BATCH, backbone=backbone, **keys
            )
            for keys in models
        }
        times = in_turn(steps | {"bare": ours(size, SMALL_BATCH, backbone=backbone)}, 3)
        for name in steps:
            row(f"`{backbone}`, {name}", rate(SMALL_BATCH, times[name]), speed_ratio(times[name], times["bare"]))
    one_image()
