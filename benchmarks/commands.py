"""The commands, from start to exit, on small and large inputs."""

import io
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

from benchmarks.photos import class_folders, photos
from benchmarks.timing import heading, row
from pacfno.config import ModelConfig
from pacfno.model import Classifier
from pacfno.saving import to_bytes

LARGE_PHOTOS = 16


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        class_folders(folder / "photos")
        classes = [f"class{number}" for number in range(10)]
        (folder / "model.safetensors").write_bytes(to_bytes(Classifier(ModelConfig(), classes)))
        for number, photo in enumerate(photos()[:LARGE_PHOTOS]):
            file = folder / "large" / classes[number % 2] / f"{number}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            Image.open(io.BytesIO(photo)).convert("RGB").resize((4032, 3024)).save(file, quality=92)
        large, count = f"{LARGE_PHOTOS} photos of 12 megapixels", len(photos())
        commands = {
            "--help": "",
            "train --help": "",
            "shard photos shards": f"{2 * count} photos",
            "shard large small --short_side 320": large,
            "inspect shards --sheet sheet.png": f"{2 * count} photos",
            "predict . large": large,
            "predict . photos/val": f"{count} photos",
            "evaluate . --data small --resolutions 57 --out measured": "4 of those large photos, with the report",
            "export . model.onnx --size 57": "",
            "train --out run": "the demo",
        }
        heading("`pacfno`; the model is PAC-FNO + ResNet-18", "Input", "Seconds")
        for command, note in commands.items():
            began = time.perf_counter()
            program = Path(sys.executable).with_name("pacfno")
            subprocess.run([program, *command.split()], cwd=folder, check=True, capture_output=True)
            row(f"`{command}`", note, f"{time.perf_counter() - began:.1f}")
