"""The README's figure, from the scores that `benchmarks.accuracy` has stored: `python -m benchmarks.figure FILE`."""

import sys

import numpy as np
from matplotlib.figure import Figure

from benchmarks.accuracy import TABLES, mean_scores
from data_shards.sources.imagenet_c import MIXED

LABELS = {
    "224 px": "224 px",
    MIXED: "224 px,\ncorrupted",
    "32 px": "32 px",
    "+ noise": "32 px\nwith noise",
    "+ JPEG": "32 px\nwith JPEG",
}


def draw(file: str) -> None:
    table, figure = TABLES["imagenette"], Figure(figsize=(7.5, 3), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(LABELS))
    bars = (
        ("Pretrained EfficientNet-B0", table.lines[0], "#a8b0b8", -0.2),
        ("After pacfno train", table.lines[-1], "#1f6fb2", 0.2),
    )
    for name, line, colour, offset in bars:
        scores = dict(zip(table.columns, mean_scores(table, line), strict=True))
        axes.bar_label(
            axes.bar(places + offset, [*map(scores.get, LABELS)], 0.38, color=colour, label=name), fmt="%.1f"
        )
    axes.set(xticks=places, xticklabels=LABELS.values(), ylim=(0, 105), ylabel="Top-1 on Imagenette (%)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    draw(sys.argv[1])
