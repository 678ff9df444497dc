"""What the reports of a training run and of an evaluation hold."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from cluster.config import keys
from cluster.report import charts, pictures, tables
from cluster.report.document import Figure, write_page
from cluster.runs.folder import REPORT
from cluster.runs.results import is_clean
from cluster.training.plan import TrainingPlan, model_name
from data_shards.corruptions import CROP, CorruptedViews
from data_shards.loader import ShardLoader
from data_shards.manifest import ShardSet
from data_shards.sources.imagenet_c import split_name
from pacfno.model import Classifier, Model

if TYPE_CHECKING:
    from cluster.evaluation.plan import Plan

SAMPLES = 3
CORRUPTIONS_IN_A_ROW = 7


def write_training_report(plan: TrainingPlan, results: dict[str, Any], model: Model) -> None:
    name = model_name(plan.config)
    curves = {v["milestone"]: v["rows"] for v in results["validations"] if v["milestone"]}
    # Reports get shared, and paths are of no use to others.
    config = keys.values_of(plan.config) | {
        "data": results["data"]["name"],
        "model.pretrained": bool(plan.config.model.pretrained),
        "model.sr": list(model.config.sr),
    }
    parts = [
        charts.accuracy_by_resolution(curves),
        tables.training_table(results),
        tables.clean_table(results),
        charts.training_curves(plan.folder.metrics(), results["rows"][0]),
        *_samples(plan.shards, "val", plan.resolutions, {name: model}),
        tables.Table(
            "Configuration", ["key", "value"], [[key, str(value)] for key, value in config.items() if key != "out"]
        ),
    ]
    summary = (
        f"Trained on {results['images_seen']:,} images in {plan.steps:,} steps, and measured on "
        f"{tables.data_caption(results)}."
    )
    write_page(plan.folder / REPORT, name, summary, parts)


def write_evaluation_report(plan: "Plan", results: dict[str, Any]) -> None:
    rows, config = results["rows"], plan.config
    models = {evaluated.name: evaluated.model.cpu() for evaluated in plan.models}
    split = config.split if plan.has_clean else next(iter(plan.shards.manifest.splits))
    parts = [
        charts.accuracy_by_resolution(
            {name: [row for row in rows if row["model"] == name and is_clean(row)] for name in models}
        ),
        *(charts.corruption_heat_map(rows, name) for name in models),
        *tables.evaluation_tables(results),
        *_samples(plan.shards, split, sorted({row["resolution"] for row in rows}), models),
        *_corrupted_samples(plan),
        tables.severity_table(results) if any(row["corruption"] for row in rows) else None,
    ]
    summary = f"Measured in {results['precision']} on {tables.data_caption(results)}."
    if denoising := results["denoising"]:
        summary += f" Images were denoised with {denoising['wavelet']} at a threshold of {denoising['threshold']}."
    write_page(plan.folder / REPORT, ", ".join(models), summary, parts)


def _samples(
    shards: ShardSet, split: str, resolutions: Sequence[int], models: Mapping[str, Model]
) -> list[Figure | None]:
    sizes = sorted({*resolutions, *(model.size for model in models.values())})
    batch = next(ShardLoader(shards, split, SAMPLES, sizes).epoch())
    figures: list[Figure | None] = [pictures.contact_sheet(shards, batch, resolutions)]
    for name, model in models.items():
        if shards.kind == "boxes":
            figures.append(pictures.detections(name, model, batch.views[model.size]))
        elif isinstance(model, Classifier) and shards.kind == "images":
            classes = [shards.classes[label] for label in batch.targets.tolist()]
            figures += [
                pictures.branch_responses(name, model),
                pictures.noise_in_features(name, model, batch.views[model.size], classes),
            ]
    return figures


def _corrupted_samples(plan: "Plan") -> list[Figure]:
    config, figures = plan.config, []
    severity = config.severities[len(config.severities) // 2]
    for first in range(0, len(config.corruptions), CORRUPTIONS_IN_A_ROW):
        columns = {}
        for name in config.corruptions[first : first + CORRUPTIONS_IN_A_ROW]:
            if plan.published:
                batch = next(ShardLoader(plan.published, split_name(name, severity), 1, [CROP]).epoch())
            else:
                viewer = CorruptedViews(name, [severity], [CROP], config.seed)
                batch = next(ShardLoader(plan.shards, config.split, 1, [CROP]).viewed(viewer))
            (columns[name],) = batch.views.values()
        figures.append(
            pictures.image_grid(f"Corruptions at severity {severity}", "Before the image is reduced.", columns, [""])
        )
    return figures
