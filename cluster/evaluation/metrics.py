"""CE and mCE (Hendrycks and Dietterich 2019), and the WaveCNet paper's noise mCE."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from cluster.runs.results import Row
from data_shards.sources.imagenet_c import CORRUPTIONS, SEVERITIES

ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
    "speckle_noise": 0.845388,
    "gaussian_blur": 0.787108,
    "spatter": 0.717512,
    "saturate": 0.658248,
}


def corruption_errors(rows: list[Row]) -> list[dict[str, Any]]:
    """For each model and resolution, in percent of AlexNet's error. Meaningful on ImageNet's classes only.

    A corruption without all five severities has no CE, and a mean without all its corruptions is None.
    """
    errors: dict[tuple[str, int], dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row["corruption"] in ALEXNET_ERRORS:
            errors[row["model"], row["resolution"]][row["corruption"]][row["severity"]] = 100 - row["metrics"]["top1"]
    summaries = []
    for (model, resolution), measured in errors.items():
        ce = {
            name: fmean(own.values()) / ALEXNET_ERRORS[name]
            for name, own in measured.items()
            if len(own) == len(SEVERITIES)
        }
        if ce:
            means = {"mce": _mean(ce, CORRUPTIONS[:15]), "noise_mce": _mean(ce, CORRUPTIONS[:3])}
            summaries.append({"model": model, "resolution": resolution, "ce": ce, **means})
    return summaries


def _mean(ce: dict[str, float], names: tuple[str, ...]) -> float | None:
    return fmean(ce[name] for name in names) if all(name in ce for name in names) else None
