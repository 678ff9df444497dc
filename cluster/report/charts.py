"""Figures of results."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cluster.report.document import Figure, canvas, render, styled
from cluster.report.tables import corruption_caption, enlargement_note, mean_over_severities, resolution_name
from cluster.runs.results import NATIVE, Row, headline, headline_name, headline_row, is_clean


@styled
def accuracy_by_resolution(curves: Mapping[str, list[Row]], note: str = "") -> Figure | None:
    numbered = {name: [row for row in rows if row["resolution"] != NATIVE] for name, rows in curves.items()}
    ticks = {row["resolution"]: row for rows in numbered.values() for row in rows}
    if len(ticks) < 2:
        return None
    figure, (axes,) = canvas(7.5, 3.6)
    lines, caption = [], "Bands are 95% intervals for the sampling of the images."
    for name, rows in numbered.items():
        resolutions = [row["resolution"] for row in rows]
        lines += axes.plot(resolutions, list(map(headline, rows)), marker="o", markersize=4)
        low, high = ([row["metrics"].get(key, headline(row)) for row in rows] for key in ("top1_low", "top1_high"))
        axes.fill_between(resolutions, low, high, alpha=0.15, color=lines[-1].get_color(), linewidth=0)
        for native in (row for row in curves[name] if row["resolution"] == NATIVE):
            axes.axhline(headline(native), color=lines[-1].get_color(), linestyle="--", linewidth=1)
    if numbered != curves:
        caption += " Dashed lines are the native scores."
    axes.set(xscale="log", xlabel="resolution (px)", ylabel=f"{headline_name(next(iter(ticks.values())))} (%)")
    axes.set_xticks(list(ticks), [resolution_name(row).replace(" px", "") for row in ticks.values()])
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(lines, list(curves), loc="best")
    return render("Accuracy against resolution", f"{caption} {note}", figure)


@styled
def corruption_heat_map(results: dict[str, Any], model: str) -> Figure | None:
    rows = [row for row in results["rows"] if row["model"] == model and row["corruption"]]
    scores, columns = mean_over_severities(rows), {row["resolution"]: resolution_name(row) for row in rows}
    names = list(dict.fromkeys(row["corruption"] for row in rows))
    if len(names) < 2:  # the table says as much
        return None
    grid = np.array([[scores.get((model, name, r), np.nan) for r in columns] for name in names])
    figure, (axes,) = canvas(2.2 + 0.7 * len(columns), 0.7 + 0.3 * len(names))
    axes.imshow(grid, vmin=0, vmax=100, cmap="viridis", aspect="auto")
    axes.set_xticks(range(len(columns)), list(columns.values()))
    axes.set_yticks(range(len(names)), names)
    for (row, column), top1 in np.ndenumerate(grid):
        axes.text(column, row, f"{top1:.1f}", ha="center", va="center", color="white" if top1 < 55 else "black")
    caption = f"Top-1 (%) under {corruption_caption(results)}, as the mean over the severities."
    return render(f"Corruption by resolution: {model}", f"{caption} {enlargement_note(results)}", figure)


@styled
def training_curves(metrics: list[dict[str, Any]], validations: list[dict[str, Any]]) -> Figure | None:
    if len(metrics) < 2:
        return None
    figure, panels = canvas(10, 2.7, columns=3 + (len(validations) > 1))
    for axes, key, label in zip(
        panels, ("loss", "lr", "images_per_second"), ("loss", "learning rate", "images a second"), strict=False
    ):
        for stage in sorted({line["stage"] for line in metrics}):
            own = [line for line in metrics if line["stage"] == stage]
            axes.plot(
                [line["step"] for line in own], [line[key] for line in own], ".-", markersize=3, label=f"stage {stage}"
            )
        axes.set(xlabel="step", title=label, ylim=(0, None))
    validated = [
        (own["step"], headline_row(filter(is_clean, own["rows"]))["metrics"].get("loss")) for own in validations
    ]
    if len(losses := [(step, loss) for step, loss in validated if loss is not None]) > 1:
        panels[0].plot(*zip(*losses, strict=True), "o-", color="black", markersize=3, label="validation")
        panels[0].set_ylim(0, max(panels[0].get_ylim()[1], 1.05 * max(loss for _, loss in losses[1:])))
    panels[0].legend()
    for axes in panels[3:]:
        colours: dict[Any, str] = {}
        for last in validations[-1]["rows"]:
            points = [
                (validation["step"], headline(row))
                for validation in validations
                for row in validation["rows"]
                if (row["resolution"], row["corruption"]) == (last["resolution"], last["corruption"])
            ]
            colour = colours.setdefault(last["resolution"], f"C{len(colours)}")
            style, name = (":", None) if last["corruption"] else ("o-", resolution_name(last))
            axes.plot(*zip(*points, strict=True), style, color=colour, markersize=3, label=name)
        axes.set(xlabel="step", title=f"{headline_name(last)} (%) in validation")
        axes.legend()
    dotted = " Dotted lines are of degraded images." * any(row["corruption"] for row in validations[-1]["rows"])
    return render(
        "Training",
        f"The training loss is the mean since the point before; validation's is on clean images.{dotted}",
        figure,
    )
