"""Where a classifier fails, from its outcomes (see `predictions.OUTCOME`). Rates are in percent."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cluster.runs.predictions import NO_CLASS
from cluster.runs.results import Z_95, wilson_interval

CALIBRATION_BINS = 15
MATRIX_CLASSES = 20  # up to which every confusion is kept
WORST_PAIRS = 40
MISTAKES, MISTAKES_OF_A_PAIR = 18, 6
SIZE_EDGES = (16, 32, 48, 64, 128, 224, 512)  # of the short side, in pixels


def hits(outcomes: np.ndarray) -> np.ndarray:
    return outcomes["predicted"] == outcomes["label"]


def balanced_accuracy(outcomes: np.ndarray) -> float:
    """The mean recall of the classes that are present."""
    counts, right = np.bincount(outcomes["label"]), np.bincount(outcomes["label"], hits(outcomes))
    return float(100 * np.mean(right[counts > 0] / counts[counts > 0]))


def calibration_error(outcomes: np.ndarray) -> float:
    """ECE: the mean gap between accuracy and the top probability, over bins of that probability of equal width."""
    confidence = outcomes["probability"]
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(np.int8), CALIBRATION_BINS - 1)
    gaps = np.bincount(bins, hits(outcomes) - confidence)
    return round(float(100 * np.abs(gaps).sum() / len(outcomes)), 2)  # further digits depend on the batching


def paired_difference(ours: np.ndarray, theirs: np.ndarray) -> dict[str, Any]:
    """Between two models' hits on the same images, with Agresti and Min's 95% interval.

    An image that is scored in several views has the mean of its hits, and so still counts once.
    """
    gaps = ours.astype(float) - theirs
    wins, losses, gain, count = int((gaps > 0).sum()), int((gaps < 0).sum()), float(gaps.sum()), len(ours) + 2
    reach = Z_95 * math.sqrt(np.square(gaps).sum() + 1 - gain**2 / count)
    low, high = (100 * min(max((gain + side * reach) / count, -1), 1) for side in (-1, 1))
    return {"difference": 100 * gain / len(ours), "low": low, "high": high, "wins": wins, "losses": losses}


def analyse(
    outcomes: np.ndarray, classes: Sequence[str], files: Sequence[str], sides: np.ndarray | None
) -> dict[str, Any]:
    """`files` and the source images' short `sides` go by position."""
    wrong = outcomes[~hits(outcomes) & (outcomes["predicted"] != NO_CLASS)]
    return {
        "confidence": round(100 * float(outcomes["probability"].mean(dtype=float)), 2),
        "classes": _by_class(outcomes, classes),
        "confusions": _confusions(wrong, classes),
        "mistakes": _confident_mistakes(wrong, classes, files),
        "sizes": [] if sides is None else _by_size(hits(outcomes), sides[outcomes["position"]]),
    }


def _by_class(outcomes: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
    """Those that are present or predicted."""
    labels, predicted = outcomes["label"], outcomes["predicted"]
    tallies = (labels, labels[hits(outcomes)], predicted[predicted != NO_CLASS])
    counts = zip(classes, *(np.bincount(own, minlength=len(classes)).tolist() for own in tallies), strict=True)
    return [
        {
            "class": name,
            "count": count,
            "hits": right,
            "recall": 100 * right / count if count else None,
            "precision": 100 * right / chosen if chosen else None,
        }
        for name, count, right, chosen in counts
        if count or chosen
    ]


def _confusions(wrong: np.ndarray, classes: Sequence[str]) -> list[dict[str, Any]]:
    """The most frequent first."""
    pairs, counts = np.unique(wrong["label"].astype(np.int64) * len(classes) + wrong["predicted"], return_counts=True)
    order = np.argsort(-counts, kind="stable")[: None if len(classes) <= MATRIX_CLASSES else WORST_PAIRS]
    return [
        {"label": classes[pair // len(classes)], "predicted": classes[pair % len(classes)], "count": count}
        for pair, count in zip(pairs[order].tolist(), counts[order].tolist(), strict=True)
    ]


def _confident_mistakes(wrong: np.ndarray, classes: Sequence[str], files: Sequence[str]) -> list[dict[str, Any]]:
    """The most confident first, but only a few of any one confusion."""
    found: list[dict[str, Any]] = []
    left = wrong[np.argsort(-wrong["probability"].round(4), kind="stable")]
    while len(left) and len(found) < MISTAKES:
        (position, label, predicted, probability), left = left[0].tolist(), left[1:]
        pair = {"label": classes[label], "predicted": classes[predicted]}
        found.append({"file": files[position], "position": position, **pair, "probability": round(probability, 4)})
        if sum(own.items() >= pair.items() for own in found) == MISTAKES_OF_A_PAIR:
            left = left[(left["label"] != label) | (left["predicted"] != predicted)]
    return found


def _by_size(right: np.ndarray, sides: np.ndarray) -> list[dict[str, Any]]:
    bands, found = np.digitize(sides, SIZE_EDGES), []
    for band in np.unique(bands):
        own, count, scored = sides[bands == band], int((bands == band).sum()), int(right[bands == band].sum())
        low, high = wilson_interval(scored, count)
        rates = {"top1": 100 * scored / count, "top1_low": low, "top1_high": high}
        found.append({"least": int(own.min()), "most": int(own.max()), "count": count, "hits": scored, **rates})
    return found
