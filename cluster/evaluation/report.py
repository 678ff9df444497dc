"""What the report of an evaluation holds."""

from typing import Any

from cluster.evaluation.plan import EvaluationPlan
from cluster.report import charts, pictures, tables
from cluster.report.document import Figure, write_page
from cluster.report.findings import verdicts
from cluster.runs.results import NATIVE, is_clean
from cluster.tasks.samples import diagnose, sample_figures
from data_shards.corruptions import CROP, CorruptedViews
from data_shards.loader import ShardLoader
from data_shards.sources.imagenet_c import split_name

CORRUPTIONS_IN_A_ROW = 7


def write_report(plan: EvaluationPlan, results: dict[str, Any]) -> list[str]:
    """Gives the paragraphs that it opens with."""
    rows, config = results["rows"], plan.config
    models = {evaluated.name: evaluated.model.cpu() for evaluated in plan.models}
    split = config.split if plan.has_clean else next(iter(plan.shards.manifest.splits))
    diagnoses = [diagnose(results, name, model, plan.shards, split) for name, model in models.items()]
    paragraphs = [*(paragraph for paragraph, _ in diagnoses), *filter(None, [verdicts(results)])]
    numbered = sorted({row["resolution"] for row in rows} - {NATIVE})
    curves = {name: [row for row in rows if row["model"] == name and is_clean(row)] for name in models}
    parts = [
        charts.accuracy_by_resolution(curves, tables.enlargement_note(results)),
        *tables.evaluation_tables(results),
        *(charts.corruption_heat_map(results, name) for name in models),
        *(part for _, own in diagnoses for part in own),
        *sample_figures(plan.shards, split, numbered, models),
        *_corrupted_samples(plan),
        *tables.severity_tables(results),
    ]
    summary = f"Measured in {results['precision']} on {tables.data_caption(results)}."
    if denoising := results["denoising"]:
        summary += f" Images were denoised with {denoising['wavelet']} at a threshold of {denoising['threshold']}."
    write_page(plan.folder, ", ".join(models), summary, parts, paragraphs)
    return paragraphs


def _corrupted_samples(plan: EvaluationPlan) -> list[Figure]:
    config, figures = plan.config, []
    severity = config.severities[len(config.severities) // 2]
    for first in range(0, len(config.corruptions), CORRUPTIONS_IN_A_ROW):
        columns = {}
        for name in config.corruptions[first : first + CORRUPTIONS_IN_A_ROW]:
            if plan.published:
                batch = next(ShardLoader(plan.published, split_name(name, severity), 1, [CROP]).epoch())
            else:
                viewer = CorruptedViews(name, [severity], [CROP], config.seed, plan.protocol)
                batch = next(ShardLoader(plan.shards, config.split, 1, [CROP]).viewed(viewer))
            (columns[name],) = batch.views.values()
        figures.append(pictures.image_grid(f"Corruptions at severity {severity}", f"At {CROP} px.", columns, [""]))
    return figures
