"""The one results format, for training and evaluation alike."""

import csv
import io
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple

import numpy as np

from cluster.errors import RunError
from cluster.runs.folder import REPORT, RESULTS, RESULTS_CSV, RunFolder
from data_shards import storage, survey
from data_shards.manifest import ShardSet

FORMAT_VERSION = 2
NATIVE: Final = "native"  # the resolution at which each image is taken as `predict` takes it
DEGRADED: Final = "degraded"  # the corruption in a training's rows: its own camera model
Z_95 = 1.959964
FAR_FEWER = 0.75  # of a resolution: a side below this has about half the pixels
CONDITION = ("model", "resolution", "corruption", "severity", "attack")

Row = dict[str, Any]


@dataclass(frozen=True)
class Result:
    """What `pacfno.train` and `pacfno.evaluate` give. A training's serves wherever a model's path does."""

    folder: str
    results: dict[str, Any] = field(repr=False)  # the content of results.json

    @property
    def rows(self) -> list[Row]:
        return list(self.results["rows"])

    @property
    def report(self) -> str:
        return storage.join(self.folder, REPORT)

    def __fspath__(self) -> str:
        return self.folder


class Score(NamedTuple):
    samples: int
    metrics: dict[str, Any]  # in percent
    outcomes: np.ndarray | None = None  # a classifier's, for each sample in order; see `predictions.OUTCOME`


def make_row(
    model: str,
    resolution: int | str,
    score: Score,
    corruption: str | None = None,
    severity: int | None = None,
    attack: str | None = None,
) -> Row:
    condition = dict(zip(CONDITION, (model, resolution, corruption, severity, attack), strict=True))
    return {**condition, "count": score.samples, "metrics": score.metrics | {"relative": None}}


def accuracy(count: int, top1: int, top5: int) -> Score:
    """From numbers of hits."""
    low, high = wilson_interval(top1, count)
    metrics = {"top1": 100 * top1 / count, "top5": 100 * top5 / count, "relative": None}
    return Score(count, metrics | {"top1_low": low, "top1_high": high})


def headline_key(row: Row) -> str:
    """The metric by which models are compared."""
    return "ap" if "ap" in row["metrics"] else "top1"


def headline(row: Row) -> float:
    return float(row["metrics"][headline_key(row)])


def resolution_order(resolution: Any) -> float:
    return math.inf if resolution == NATIVE else float(resolution)


def headline_row(rows: Iterable[Row]) -> Row:
    """The native one or, without that, the largest."""
    return max(rows, key=lambda row: resolution_order(row["resolution"]))


def mark_enlarged(rows: Iterable[Row], data: dict[str, Any]) -> None:
    """Say of each row whether a tenth of the images, or more, have far fewer pixels than its resolution."""
    for row in rows:
        small = data["short_side"]["tenth_percentile"] if data.get("short_side") else math.inf
        row["enlarged"] = row["resolution"] != NATIVE and small < FAR_FEWER * row["resolution"]


def headline_name(row: Row) -> str:
    return {"ap": "AP", "top1": "Top-1"}[headline_key(row)]


def wilson_interval(hits: int, count: int, z: float = Z_95) -> tuple[float, float]:
    """The 95% interval of an accuracy, in percent, for the sampling of the images alone."""
    centre = (hits + z * z / 2) / (count + z * z)
    reach = z * math.sqrt(hits * (count - hits) / count + z * z / 4) / (count + z * z)
    return 100 * max(centre - reach, 0), 100 * min(centre + reach, 1)


def is_clean(row: Row) -> bool:
    return row["corruption"] is None and row["attack"] is None


def set_relative(row: Row, reference: float | None) -> None:
    """Relative accuracy is the headline over `reference`, the same model's clean one at its own size."""
    row["metrics"]["relative"] = 100 * (headline(row) / reference) if reference else None


def write_results(folder: RunFolder, results: dict[str, Any]) -> None:
    rows = [
        {**{key: value for key, value in row.items() if key != "metrics"}, **row["metrics"]} for row in results["rows"]
    ]
    folder.write(RESULTS_CSV, to_csv(rows))
    folder.write(RESULTS, json.dumps(results | {"format_version": FORMAT_VERSION}, indent=1))


def read_results(folder: RunFolder) -> dict[str, Any]:
    results = dict(json.loads(storage.read(folder / RESULTS)))
    if (version := results.get("format_version", 1)) > FORMAT_VERSION:
        raise RunError(
            f"{folder / RESULTS} has results format {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade pacfno"
        )
    return _from_format_1(results) if version == 1 and "finished" in results else results


def _from_format_1(evaluation: dict[str, Any]) -> dict[str, Any]:
    """Its generated corruptions came before the reduction, all of them, and passed through no JPEG."""
    protocol = "paper" if evaluation["corruption_source"] == "published" else "paper_no_jpeg"
    corrupted = [row for row in evaluation["rows"] if row["corruption"]]
    for row in evaluation["rows"]:
        row["protocol"] = protocol if row["corruption"] else None
    severities = sorted({row["severity"] for row in corrupted})
    return evaluation | {"protocol": protocol if corrupted else None, "severities": severities}


def to_csv(rows: Iterable[Mapping[str, Any]]) -> str:
    rows, text = list(rows), io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: as_text(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def as_text(value: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value


def describe_data(shards: ShardSet, name: str, split: str, stored_as: str) -> dict[str, Any]:
    """Names the data without its path, since results get published. `stored_as` is the split that has the samples."""
    manifest = shards.manifest
    return {
        "name": name.rstrip("/").rpartition("/")[2],
        "identity": shards.identity,
        "kind": shards.kind,
        "split": split,
        "classes": len(manifest.classes),
        "generated": manifest.generated,
        "skipped_images": len(manifest.skipped),
        "short_side": None if shards.kind == "voxels" else survey.short_sides(shards, stored_as).model_dump(),
    }
