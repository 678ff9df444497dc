"""Logit adjustment on 20:1 subsets of the sets under PACFNO_TEST_DATA: `python -m benchmarks.balance`.

The classes are renamed, so that the head is new, as it is on most people's data.
"""

import csv
import os
import random
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

import pacfno
from benchmarks.timing import row

RATIO = 20
OPTIONS = {"workers": 1, "seed": 1, "resolutions": [32], "native_sizes": False, "curve_points": 0}
SHORT = {"model": {"size": 96}, "stage2": {"epochs": 0.1, "min_steps": 120}}
COLUMNS = ((32, None), ("native", None), ("native", "degraded"))

Files = dict[str, list[Path]]  # by class


def class_folders(root: Path) -> Files:
    return {folder.name: sorted(folder.iterdir()) for folder in sorted(root.iterdir())}


def gtsrb_test(root: Path) -> Files:
    files = defaultdict(list)
    for line in csv.DictReader((root / "Test.csv").read_text("utf-8-sig").splitlines()):
        files[line["ClassId"]].append(root / line["Path"])
    return files


def write_subset(train: Files, val: Files, out: Path) -> None:
    """Training counts fall geometrically over the classes, in a random order. Validation stays whole."""
    draw, most = random.Random(1), min(map(len, train.values())) // RATIO * RATIO
    counts = np.geomspace(most, most // RATIO, len(train)).round().astype(int).tolist()
    for name, count in zip(draw.sample(list(train), len(train)), counts, strict=True):
        for split, files in (("train", draw.sample(train[name], count)), ("val", val[name])):
            (folder := out / split / f"class-{name}").mkdir(parents=True)
            for file in files:
                shutil.copy(file, folder)


def main() -> None:
    data = Path(os.environ["PACFNO_TEST_DATA"])
    sets = {
        "GTSRB": (class_folders(data / "gtsrb/Train"), gtsrb_test(data / "gtsrb")),
        "Imagenette": (class_folders(data / "imagenette/train"), class_folders(data / "imagenette/val")),
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PACFNO_STORAGE"] = folder
        for name, (train, val) in sets.items():
            write_subset(train, val, Path(folder, name))
            for balance in (False, True):
                run = pacfno.train("robust", data=Path(folder, name), balance=balance, **OPTIONS, **SHORT)
                scores = {(own["resolution"], own["corruption"]): own["metrics"]["balanced"] for own in run.rows}
                row(name, str(balance).lower(), *(f"{scores[column]:.1f}" for column in COLUMNS))


if __name__ == "__main__":
    main()
