"""Results as tables, the same for the terminal and the report."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from cluster.runs.results import Row, headline, headline_name, is_clean

METRIC_NAMES = {
    "top1": "top-1",
    "top1_low": "95% interval",
    "top5": "top-5",
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "AP, small objects",
    "ap_medium": "AP, medium objects",
    "ap_large": "AP, large objects",
    "relative": "relative",
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def numeric_columns(self) -> set[int]:
        """Those to align on the right."""
        return {c for c in range(len(self.header)) if all(re.fullmatch(r"[-+–\d.,e% M]*", row[c]) for row in self.rows)}


def cell(value: Any) -> str:
    return "–" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)


def by_resolution(title: str, labels: Sequence[str], entries: Iterable[tuple[tuple[str, ...], int, Any]]) -> Table:
    """A line for each distinct tuple of labels, and a column for each resolution."""
    lines: dict[tuple[str, ...], dict[int, Any]] = defaultdict(dict)
    for line, resolution, value in entries:
        lines[line][resolution] = value
    resolutions = sorted({resolution for values in lines.values() for resolution in values})
    rows = [[*line, *(cell(values.get(r)) for r in resolutions)] for line, values in lines.items()]
    return Table(title, [*labels, *(f"{r} px" for r in resolutions)], rows)


def data_caption(results: dict[str, Any]) -> str:
    data = results["data"]
    split = {"val": "validation", "holdout": "held-out training"}.get(data["split"], data["split"])
    count = results["rows"][0]["count"]
    samples = "meshes" if data.get("kind") == "voxels" else "images"
    return (
        f"{count:,} {'generated ' * data['generated']}{split} {samples} of {data['name']}, {data['classes']:,} classes"
    )


def training_table(results: dict[str, Any]) -> Table:
    entries = (
        ((validation["milestone"],), row["resolution"], headline(row))
        for validation in results["validations"]
        if validation["milestone"]
        for row in validation["rows"]
    )
    return by_resolution(f"{headline_name(results['rows'][0])} (%) on {data_caption(results)}", [""], entries)


def clean_table(results: dict[str, Any]) -> Table:
    entries = (
        ((row["model"], name), row["resolution"], _interval(row) if key == "top1_low" else row["metrics"][key])
        for row in filter(is_clean, results["rows"])
        for key, name in METRIC_NAMES.items()
        if key in row["metrics"]
    )
    return by_resolution(f"Accuracy (%) on {data_caption(results)}", ["model", ""], entries)


def _interval(row: Row) -> str:
    return "{top1_low:.1f}–{top1_high:.1f}".format(**row["metrics"])


def mean_over_severities(rows: list[Row]) -> dict[tuple[str, str, int], float]:
    """(model, corruption, resolution) -> top-1."""
    scores = defaultdict(list)
    for row in rows:
        if row["corruption"]:
            scores[row["model"], row["corruption"], row["resolution"]].append(row["metrics"]["top1"])
    return {key: fmean(values) for key, values in scores.items()}


def severity_table(results: dict[str, Any]) -> Table:
    rows = [row for row in results["rows"] if row["corruption"]]
    entries = (((r["model"], r["corruption"], str(r["severity"])), r["resolution"], r["metrics"]["top1"]) for r in rows)
    return by_resolution("Top-1 (%) at each severity", ["model", "corruption", "severity"], entries)


def evaluation_tables(results: dict[str, Any]) -> list[Table]:
    rows = results["rows"]
    severities = ", ".join(sorted({str(row["severity"]) for row in rows if row["corruption"]}))
    corrupted = ((key[:2], key[2], top1) for key, top1 in mean_over_severities(rows).items())
    errors = (
        ((summary["model"], name), summary["resolution"], value)
        for summary in results["corruption_errors"]
        for name, value in {**summary["ce"], "noise mCE": summary["noise_mce"], "mCE": summary["mce"]}.items()
        if value is not None
    )
    attacked = (
        (
            (row["model"], _attack_label(row["attack"], results["attacks"][row["attack"]])),
            row["resolution"],
            row["metrics"]["top1"],
        )
        for row in rows
        if row["attack"]
    )
    costs = (
        ((name, f"{model['parameters'] / 1e6:.2f} M", label), int(resolution), f"{value:.3g}")
        for name, model in results["models"].items()
        for label, key in (("GFLOPs", "gflops"), (f"ms on {model['device']}", "latency_ms"))
        for resolution, value in model[key].items()
    )
    source = results["corruption_source"]
    tables = [
        clean_table(results),
        by_resolution(
            f"Top-1 (%) under {source} corruptions, mean of severities {severities}", ["model", "corruption"], corrupted
        ),
        by_resolution(
            f"CE (% of AlexNet's error; lower is better) under {source} corruptions", ["model", "corruption"], errors
        ),
        by_resolution("Top-1 (%) under attack", ["model", "attack"], attacked),
        by_resolution("Cost of one image", ["model", "parameters", ""], costs),
    ]
    return [table for table in tables if table.rows]


def _attack_label(name: str, strengths: dict[str, Any]) -> str:
    bound = f"{255 * strengths['epsilon']:g}/255, " if "epsilon" in strengths else ""
    origin = f"from {strengths['source']}" if strengths["source"] else "white-box"
    return f"{name} ({bound}{strengths['steps']} step{'s' * (strengths['steps'] > 1)}, {origin})"
