"""Figures of results."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cluster.report.document import Figure, canvas, render, styled
from cluster.report.tables import mean_over_severities
from cluster.runs.results import Row, headline, headline_key, headline_name


@styled
def accuracy_by_resolution(curves: Mapping[str, list[Row]]) -> Figure | None:
    every = [row for rows in curves.values() for row in rows]
    ticks = sorted({row["resolution"] for row in every})
    if len(ticks) < 2:
        return None
    figure, (axes,) = canvas(7.5, 3.6)
    lines = []
    for rows in curves.values():
        resolutions = [row["resolution"] for row in rows]
        lines += axes.plot(resolutions, list(map(headline, rows)), marker="o", markersize=4)
        low, high = ([row["metrics"].get(key, headline(row)) for row in rows] for key in ("top1_low", "top1_high"))
        axes.fill_between(resolutions, low, high, alpha=0.15, color=lines[-1].get_color(), linewidth=0)
    axes.set(xscale="log", xlabel="resolution (px)", ylabel=f"{headline_name(every[0])} (%)")
    axes.set_xticks(ticks, list(map(str, ticks)))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(lines, list(curves), loc="best")
    return render("Accuracy against resolution", "Bands are 95% intervals for the sampling of the images.", figure)


@styled
def corruption_heat_map(rows: list[Row], model: str) -> Figure | None:
    scores = {key[1:]: top1 for key, top1 in mean_over_severities(rows).items() if key[0] == model}
    if not scores:
        return None
    names, resolutions = list(dict.fromkeys(name for name, _ in scores)), sorted({r for _, r in scores})
    grid = np.array([[scores[name, r] for r in resolutions] for name in names])
    figure, (axes,) = canvas(2.2 + 0.7 * len(resolutions), 0.7 + 0.3 * len(names))
    axes.imshow(grid, vmin=0, vmax=100, cmap="viridis", aspect="auto")
    axes.set_xticks(range(len(resolutions)), [f"{r} px" for r in resolutions])
    axes.set_yticks(range(len(names)), names)
    for (row, column), top1 in np.ndenumerate(grid):
        axes.text(column, row, f"{top1:.1f}", ha="center", va="center", color="white" if top1 < 55 else "black")
    return render(f"Corruption by resolution: {model}", "Top-1 (%), as the mean over the severities.", figure)


@styled
def training_curves(metrics: list[dict[str, Any]], example: Row) -> Figure | None:
    if not metrics:
        return None
    figure, panels = canvas(10, 2.7, columns=4)
    for axes, key, label in zip(
        panels, ("loss", "lr", "images_per_second"), ("loss", "learning rate", "images a second"), strict=False
    ):
        for stage in sorted({line["stage"] for line in metrics}):
            own = [line for line in metrics if line["stage"] == stage]
            axes.plot(
                [line["step"] for line in own], [line[key] for line in own], ".-", markersize=3, label=f"stage {stage}"
            )
        axes.set(xlabel="step", title=label, ylim=(0, None))
    key = headline_key(example)
    validated = [line for line in metrics if key in line]
    for resolution in validated[-1][key] if validated else ():
        panels[3].plot(
            [line["step"] for line in validated],
            [line[key][resolution] for line in validated],
            "o-",
            markersize=3,
            label=f"{resolution} px",
        )
    panels[3].set(xlabel="step", title=f"{headline_name(example)} (%) in validation")
    panels[0].legend()
    panels[3].legend()
    return render("Training", "The loss is the mean since the point before.", figure)
