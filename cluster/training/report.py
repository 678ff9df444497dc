"""What the report of a training run holds."""

from typing import Any

from cluster.config import keys
from cluster.report import charts, tables
from cluster.report.document import write_page
from cluster.runs.results import Row
from cluster.tasks.samples import diagnose, sample_figures
from cluster.training.plan import TrainingPlan, model_name
from pacfno.model import Model


def write_report(plan: TrainingPlan, results: dict[str, Any], model: Model) -> str:
    """Gives the paragraph that it opens with."""
    name = model_name(plan.config)
    curves: dict[str, list[Row]] = {}
    for validation in (own for own in results["validations"] if own["milestone"]):
        for row in validation["rows"]:
            curves.setdefault(tables.milestone_name(validation, row), []).append(row)
    # Reports get shared, and paths are of no use to others.
    config = keys.values_of(plan.config) | {
        "data": results["data"]["name"],
        "model.pretrained": bool(plan.config.model.pretrained),
        "teacher": plan.teacher and plan.teacher.config.backbone,
        "unlabelled": plan.config.unlabelled and plan.config.unlabelled.rpartition("/")[2],
        "model.sr": list(model.config.sr),
    }
    paragraph, failures = diagnose(results, name, model, plan.shards, plan.validation_source, plan.config.augment.flip)
    shown = "val" if "val" in plan.shards.manifest.splits else "train"
    degrade = plan.config.degrade if plan.config.degrade.probability else None
    parts = [
        charts.accuracy_by_resolution(curves, tables.enlargement_note(results)),
        tables.training_table(results),
        tables.clean_table(results),
        *failures,
        charts.training_curves(plan.folder.metrics(), results["validations"]),
        *sample_figures(plan.shards, shown, plan.resolutions, {name: model}, degrade=degrade),
        tables.Table(
            "Configuration",
            ["key", "value"],
            [[key, str(value)] for key, value in config.items() if key != "out"],
            folded=True,
        ),
    ]
    steps = results["validations"][-1]["step"]
    summary = (
        f"Trained on {results['images_seen']:,} images in {steps:,} steps, and measured on "
        f"{tables.data_caption(results)}."
    )
    write_page(plan.folder, name, summary, parts, [paragraph])
    return paragraph
