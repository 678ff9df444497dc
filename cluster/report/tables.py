"""Results as tables, the same for the terminal and the report."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from cluster.runs.results import NATIVE, Row, headline, headline_name, is_clean, resolution_order
from data_shards.sources.imagenet_c import CORRUPTIONS, MIXED

METRIC_NAMES = {
    "top1": "top-1",
    "top1_low": "95% interval",
    "top5": "top-5",
    "balanced": "balanced",
    "ece": "calibration error",
    "ap": "AP",
    "ap50": "AP50",
    "ap75": "AP75",
    "ap_small": "AP, small objects",
    "ap_medium": "AP, medium objects",
    "ap_large": "AP, large objects",
    "relative": "relative",
}
TOP5_CLASSES = 10  # with fewer, top-5 says next to nothing
MEANS = {"mCE": CORRUPTIONS[:15], MIXED: CORRUPTIONS[:15], "noise mCE": CORRUPTIONS[:3]}
OVERLAP = "† Its training had degradations of this kind, so the figure does not compare with those of published tables."
PROTOCOLS = {"camera": "camera protocol", "paper": "paper's protocol", "paper_no_jpeg": "paper's protocol without JPEG"}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    caption: str = ""
    folded: bool = False  # a report shows it only when it is opened

    def numeric_columns(self) -> set[int]:
        """Those to align on the right."""
        return {
            c
            for c in range(len(self.header))
            if all(re.fullmatch(r"([-+–\d.,e% M()]|to)*", row[c]) for row in self.rows)
        }


def cell(value: Any) -> str:
    return "–" if value is None else f"{value:.1f}" if isinstance(value, float) else str(value)


def resolution_name(row: Row, long: bool = False) -> str:
    if row["resolution"] == NATIVE:
        return "native size" if long else NATIVE
    return f"{row['resolution']} px" + (" (enlarged)" if long else "*") * bool(row.get("enlarged"))


def enlargement_note(results: dict[str, Any]) -> str:
    """What the asterisk of `resolution_name` means."""
    sides = results["data"].get("short_side")
    if not sides or not any(row.get("enlarged") for row in results["rows"]):
        return ""
    return (
        f"* Enlarged: many of the images have far fewer pixels. Their short sides are {sides['least']} to "
        f"{sides['most']} px, with a median of {sides['median']}."
    )


def by_resolution(
    title: str, labels: Sequence[str], entries: Iterable[tuple[tuple[str, ...], Row, Any]], results: dict[str, Any]
) -> Table:
    """A line for each distinct tuple of labels, and a column for each resolution of the entries' rows."""
    lines: dict[tuple[str, ...], dict[Any, Any]] = defaultdict(dict)
    for line, row, value in entries:
        lines[line][row["resolution"]] = value
    resolutions = sorted({resolution for values in lines.values() for resolution in values}, key=resolution_order)
    enlarged = {row["resolution"] for row in results["rows"] if row.get("enlarged")}
    names = [resolution_name({"resolution": r, "enlarged": r in enlarged}) for r in resolutions]
    rows = [[*line, *(cell(values.get(r)) for r in resolutions)] for line, values in lines.items()]
    return Table(title, [*labels, *names], rows, enlargement_note(results) if enlarged & set(resolutions) else "")


def data_caption(results: dict[str, Any]) -> str:
    data = results["data"]
    split = {"val": "validation", "holdout": "held-out training"}.get(data["split"], data["split"])
    count = results["rows"][0]["count"]
    samples = "meshes" if data.get("kind") == "voxels" else "images"
    return (
        f"{count:,} {'generated ' * data['generated']}{split} {samples} of {data['name']}, {data['classes']:,} classes"
    )


def milestone_name(validation: dict[str, Any], row: Row) -> str:
    return ", ".join(filter(None, (validation["milestone"], row["corruption"])))


def training_table(results: dict[str, Any]) -> Table:
    entries = (
        ((milestone_name(validation, row),), row, headline(row))
        for validation in results["validations"]
        if validation["milestone"]
        for row in validation["rows"]
    )
    return by_resolution(f"{headline_name(results['rows'][0])} (%) on {data_caption(results)}", [""], entries, results)


def clean_table(results: dict[str, Any]) -> Table:
    rows = list(filter(is_clean, results["rows"]))
    silent = {"top5"} if results["data"]["classes"] < TOP5_CLASSES else set()
    if all(row["metrics"]["relative"] in (100, None) for row in rows):
        silent.add("relative")
    entries = (
        ((row["model"], name), row, interval(row["metrics"]) if key == "top1_low" else row["metrics"][key])
        for row in rows
        for key, name in METRIC_NAMES.items()
        if key in row["metrics"] and key not in silent
    )
    return by_resolution(f"Accuracy (%) on {data_caption(results)}", ["model", ""], entries, results)


def interval(metrics: dict[str, Any]) -> str:
    return "{top1_low:.1f}–{top1_high:.1f}".format(**metrics)


def mean_over_severities(rows: list[Row]) -> dict[tuple[str, str, Any], float]:
    """(model, corruption, resolution) -> top-1."""
    scores = defaultdict(list)
    for row in rows:
        if row["corruption"]:
            scores[row["model"], row["corruption"], row["resolution"]].append(row["metrics"]["top1"])
    return {key: fmean(values) for key, values in scores.items()}


def corruption_caption(results: dict[str, Any]) -> str:
    return f"{results['corruption_source']} corruptions, {PROTOCOLS[results['protocol']]}"


def severity_tables(results: dict[str, Any]) -> list[Table]:
    """Too long for the terminal, and needless if there is one severity."""
    rows = [row for row in results["rows"] if row["severity"]]
    entries = (((r["model"], r["corruption"], str(r["severity"])), r, r["metrics"]["top1"]) for r in rows)
    scores = by_resolution("Top-1 (%) at each severity", ["model", "corruption", "severity"], entries, results)
    differences = _comparison_table(results, "Paired differences at each severity", by_severity=True)
    tables = [scores] * (len({row["severity"] for row in rows}) > 1) + [differences]
    return [table._replace(folded=len(table.rows) > 20) for table in tables if table.rows]


def _comparison_table(results: dict[str, Any], title: str, by_severity: bool) -> Table:
    entries = (
        (
            (
                f"{own['model']} − {own['against']}",
                f"{own['corruption'] or own['attack'] or 'clean'} {own['severity'] or ''}".strip(),
            ),
            own,
            "{difference:+.1f} ({low:+.1f} to {high:+.1f})".format(**own),
        )
        for own in results.get("comparisons", ())
        if bool(own["severity"]) == by_severity
    )
    return by_resolution(f"{title} (points of top-1, with 95% intervals)", ["models", ""], entries, results)


def evaluation_tables(results: dict[str, Any]) -> list[Table]:
    attacked = (
        ((row["model"], _attack_label(row["attack"], results["attacks"][row["attack"]])), row, row["metrics"]["top1"])
        for row in results["rows"]
        if row["attack"]
    )
    costs = (
        ((name, f"{model['parameters'] / 1e6:.2f} M", label), {"resolution": int(resolution)}, f"{value:.3g}")
        for name, model in results["models"].items()
        for label, key in (("GFLOPs", "gflops"), (f"ms on {model['device']}", "latency_ms"))
        for resolution, value in model[key].items()
    )
    tables = [
        clean_table(results),
        _comparison_table(results, "Paired differences", by_severity=False),
        *_corruption_tables(results),
        by_resolution("Top-1 (%) under attack", ["model", "attack"], attacked, results),
        by_resolution("Cost of one image", ["model", "parameters", ""], costs, {"rows": []}),
    ]
    return [table for table in tables if table.rows]


def _corruption_tables(results: dict[str, Any]) -> list[Table]:
    scores = mean_over_severities(results["rows"])
    if not scores:
        return []

    def label(model: str, name: str) -> tuple[str, str]:
        seen = set(results["models"][model].get("seen_corruptions", ()))
        return model, name + "†" * bool(seen & set(MEANS.get(name, name.split("+"))))

    def explained(table: Table) -> Table:
        marked = any(row[1].endswith("†") for row in table.rows)
        return table._replace(caption=f"{table.caption} {OVERLAP * marked}".strip())

    corrupted = ((label(*key[:2]), {"resolution": key[2]}, top1) for key, top1 in scores.items())
    errors = (
        (label(summary["model"], name), summary, value)
        for summary in results["corruption_errors"]
        for name, value in {**summary["ce"], "noise mCE": summary["noise_mce"], "mCE": summary["mce"]}.items()
        if value is not None
    )
    under, labels, severities = corruption_caption(results), ["model", "corruption"], results["severities"]
    mean = f"{'mean of severities' if len(severities) > 1 else 'severity'} {', '.join(map(str, severities))}"
    return [
        explained(by_resolution(f"Top-1 (%) under {under}, {mean}", labels, corrupted, results)),
        explained(by_resolution(f"CE (% of AlexNet's error; lower is better) under {under}", labels, errors, results)),
    ]


def _attack_label(name: str, strengths: dict[str, Any]) -> str:
    bound = f"{255 * strengths['epsilon']:g}/255, " if "epsilon" in strengths else ""
    origin = f"from {strengths['source']}" if strengths["source"] else "white-box"
    return f"{name} ({bound}{strengths['steps']} step{'s' * (strengths['steps'] > 1)}, {origin})"
