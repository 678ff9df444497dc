"""The figures of a report that show a few samples, and what models make of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from cluster.config.training import DegradeConfig
from cluster.report.document import Figure, Part
from cluster.report.findings import findings
from cluster.runs.results import DEGRADED
from cluster.tasks import default_task, find_task
from cluster.tasks.camera import Camera
from data_shards.loader import ShardLoader
from data_shards.manifest import ShardSet
from pacfno.model import Model


def sample_figures(
    shards: ShardSet,
    split: str,
    resolutions: Sequence[int],
    models: Mapping[str, Model],
    count: int = 3,
    degrade: DegradeConfig | None = None,
) -> list[Figure | None]:
    """The first is the contact sheet. With `degrade`, it shows each image after the camera model too."""
    sizes = sorted({*resolutions, *(model.size for model in models.values())})
    batch = next(ShardLoader(shards, split, min(count, shards.split(split).count), sizes).epoch())
    if degrade and shards.kind == "images":
        camera, clean = Camera(degrade.always(), 0), batch.views[sizes[-1]] / 255
        batch.views |= {(DEGRADED, r): camera(clean, r, r, batch.indices) for r in resolutions}
    figures: list[Figure | None] = [
        default_task(shards.kind).contact_sheet(batch, shards.classes, resolutions or sizes)
    ]
    for name, model in models.items():
        figures += find_task(model.config).figures(name, model, batch, shards.classes)
    return figures


def diagnose(
    results: dict[str, Any], name: str, model: Model, shards: ShardSet, split: str, flips: bool | None = None
) -> tuple[str, list[Part]]:
    """A paragraph on a model, and the parts of a report that show where it fails."""
    task, analysis = find_task(model.config), results.get("analysis", {}).get(name)
    if not analysis:
        return findings(results, name), []
    mirrored = task.mirror_pairs(analysis, shards, split) if flips is not False else []
    return findings(results, name, mirrored, bool(flips)), task.failures(name, analysis, shards, split)
