"""`predict` beside timm's usual loop: on a folder, and on one file from start to exit."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import timm
import torch
from PIL import Image
from timm.data import create_transform, resolve_model_data_config

import pacfno
from benchmarks.photos import class_folders
from benchmarks.timing import DEVICE, heading, in_turn, rate, row, speed_ratio
from pacfno.config import ModelConfig
from pacfno.model import Classifier
from pacfno.saving import to_bytes

BACKBONES = ("resnet18.tv_in1k", "tf_efficientnet_b0.ns_jft_in1k")
BATCH = 32


@torch.inference_mode()
def timm_loop(network: torch.nn.Module, files: list[Path]) -> None:
    transform = create_transform(**resolve_model_data_config(network))
    for first in range(0, len(files), BATCH):
        images = torch.stack([transform(Image.open(file).convert("RGB")) for file in files[first : first + BATCH]])
        network(images.to(DEVICE)).softmax(dim=1).topk(3).indices.tolist()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        files = sorted(Path(class_folders(Path(name)), "val").rglob("*.jpg"))
        heading(f"`pacfno.predict` on {len(files)} photos", "img/s", "Of timm's loop, without a front")
        for backbone in BACKBONES:
            model = Classifier(ModelConfig(backbone=backbone), list(map(str, range(1000)))).eval()
            peer = partial(timm_loop, timm.create_model(backbone).eval().to(DEVICE), files)
            ours, theirs = in_turn({"ours": partial(pacfno.predict, model, files), "timm": peer}, 3, False).values()
            row(f"PAC-FNO + `{backbone}`", rate(len(files), ours), speed_ratio(ours, theirs))
        Path(name, "model.safetensors").write_bytes(to_bytes(model))
        commands = {
            "`pacfno predict` on one photo": [Path(sys.executable).with_name("pacfno"), "predict", name, files[0]],
            '`python -c "import timm"`': [sys.executable, "-c", "import timm"],
        }
        run = partial(subprocess.run, check=True, capture_output=True)
        heading("From start to exit", "Seconds")
        for command, times in in_turn({key: partial(run, words) for key, words in commands.items()}, 3).items():
            row(command, f"{sorted(times)[1]:.1f}")
