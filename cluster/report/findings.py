"""The sentences that open a report: how good a model is, where it is weakest, and what to try."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cluster.report.failures import Analysis, can_rank, size_name, weakest_first
from cluster.report.tables import data_caption, interval, mean_over_severities, resolution_name
from cluster.runs.results import DEGRADED, NATIVE, Row, headline, headline_row, is_clean, wilson_interval
from pacfno.labels import readable

NOTABLE = 5  # points


class Finding(NamedTuple):
    fact: str
    advice: str = ""


def findings(results: dict[str, Any], name: str, mirrored: Sequence[tuple[str, str]] = (), flips: bool = False) -> str:
    """A paragraph on one model. `flips` says that its training is known to have flipped the images."""
    rows = [row for row in results["rows"] if row["model"] == name]
    clean, analysis = list(filter(is_clean, rows)), results.get("analysis", {}).get(name)
    found = [_overall(results, headline_row(clean))] if clean else []
    if analysis:
        main = headline_row(clean)
        found += _mirroring(analysis, main, mirrored, flips)
        found += _weak_class(analysis, {own for pair in mirrored for own in pair})
        found += [*_weak_size(analysis), *_calibration(analysis, main)]
    found += [*_low_resolution(clean), *_worst_corruption(rows, name)]
    advice = [own.advice for own in found if own.advice][:2]
    return " ".join([own.fact for own in found] + [f"What to try: {'; '.join(advice)}."] * bool(advice))


def verdicts(results: dict[str, Any]) -> str:
    """Which models differ on clean samples, at the headline resolution."""
    clean, sentences = list(filter(is_clean, results.get("comparisons", ()))), []
    for pair in dict.fromkeys((own["model"], own["against"]) for own in clean):
        own = headline_row([own for own in clean if (own["model"], own["against"]) == pair])
        sign = 1 if own["difference"] >= 0 else -1
        (better, worse), (low, high) = pair[::sign], sorted((sign * own["low"], sign * own["high"]))
        gap = f"{abs(own['difference']):.1f} points at {resolution_name(own, long=True)}"
        paired = f"(paired 95% interval {low:.1f} to {high:.1f})"
        sentences.append(
            f"{better} is better than {worse}, by {gap} {paired}."
            if low > 0
            else f"These samples do not tell {better} from {worse}: the gap is {gap} {paired}."
        )
    return " ".join(sentences)


def _overall(results: dict[str, Any], row: Row) -> Finding:
    metrics, data = row["metrics"], data_caption(results)
    how = "taken as `predict` takes them" if row["resolution"] == NATIVE else f"at {resolution_name(row, long=True)}"
    if "top1" not in metrics:
        return Finding(f"{row['model']} has an AP of {headline(row):.1f} on {data}, {how}.")
    fact = f"{row['model']} is right on {metrics['top1']:.1f}% (95% interval {interval(metrics)}) of {data}, {how}."
    if metrics["top1"] - metrics.get("balanced", 100) > NOTABLE:
        fact += f" With every class counting alike, that is {metrics['balanced']:.1f}%."
    return Finding(fact)


def _mirroring(analysis: Analysis, main: Row, pairs: Sequence[tuple[str, str]], flips: bool) -> Iterator[Finding]:
    swapped = sum(
        own["count"] for own in analysis["confusions"] if any({own["label"], own["predicted"]} == set(p) for p in pairs)
    )
    if swapped:
        names = ", and ".join(f"{_quoted(one)} into {_quoted(other)}" for one, other in pairs)
        yield Finding(
            f"Mirroring turns {names}. Taking one for the other costs {100 * swapped / main['count']:.1f} points.",
            "train with `--augment.flip false`" + ("" if flips else ", unless it was trained so"),
        )


def _weak_class(analysis: Analysis, explained: set[str]) -> Iterator[Finding]:
    classes = weakest_first(analysis)
    weakest, name = classes[0], classes[0]["class"]
    if len(classes) < 2 or weakest["recall"] == 100:
        return
    recall = f"{_quoted(name)}, with a recall of {weakest['recall']:.0f}% ({weakest['hits']:,} of {weakest['count']:,})"
    if not can_rank(classes):
        yield Finding("There are too few samples of each class to say which is weakest.")
    elif not _stands_out(weakest, classes):
        yield Finding(f"No class is clearly weaker than the rest; the last is {recall}.")
    else:
        rival = next((own["predicted"] for own in analysis["confusions"] if own["label"] == name), None)
        yield Finding(
            f"The weakest class is {recall}" + (f", most often taken for {_quoted(rival)}." if rival else "."),
            "" if name in explained else f"check the labels of {_quoted(name)}, and add training samples of it",
        )


def _weak_size(analysis: Analysis) -> Iterator[Finding]:
    bands = analysis["sizes"]
    if len(bands) > 1 and _stands_out(weakest := min(bands, key=lambda own: own["top1_high"]), bands):
        yield Finding(
            f"Pictures of {size_name(weakest)} are the weakest, at {weakest['top1']:.0f}% of {weakest['count']:,}, "
            f"against {_rate_of_the_rest(weakest, bands):.0f}% for the rest.",
            f"add training pictures of {size_name(weakest)}, or train for longer",
        )


def _stands_out(group: dict[str, Any], groups: list[dict[str, Any]]) -> bool:
    return wilson_interval(group["hits"], group["count"])[1] < _rate_of_the_rest(group, groups)


def _rate_of_the_rest(group: dict[str, Any], groups: list[dict[str, Any]]) -> float:
    others = [own for own in groups if own is not group]
    return float(100 * sum(own["hits"] for own in others) / sum(own["count"] for own in others))


def _calibration(analysis: Analysis, main: Row) -> Iterator[Finding]:
    confidence, metrics = analysis["confidence"], main["metrics"]
    if not metrics["top1_low"] - NOTABLE < confidence < metrics["top1_high"] + NOTABLE:
        side = "over" if confidence > metrics["top1"] else "under"
        yield Finding(f"It is {side}confident: its answers have a mean probability of {confidence:.0f}%.")


def _low_resolution(clean: list[Row]) -> Iterator[Finding]:
    numbered = [row for row in clean if row["resolution"] != NATIVE]
    lowest = min(numbered, key=lambda row: row["resolution"], default=None)
    if lowest and headline(headline_row(clean)) - headline(lowest) > NOTABLE:
        yield Finding(
            f"At {resolution_name(lowest)} it falls to {headline(lowest):.1f}.",
            f"if pictures will be that small, train for longer with {lowest['resolution']} among `--resolutions`",
        )


def _worst_corruption(rows: list[Row], name: str) -> Iterator[Finding]:
    if corrupted := [row for row in rows if row["corruption"]]:
        main = headline_row(corrupted)
        scores = mean_over_severities([row for row in corrupted if row["resolution"] == main["resolution"]])
        (_, worst, _), top1 = min(scores.items(), key=lambda item: item[1])
        which = f"The worst corruption for {name} is {worst}, which" if len(scores) > 1 else f"The corruption {worst}"
        which = "Degrading every image with the training's camera model" if worst == DEGRADED else which
        yield Finding(f"{which} leaves {top1:.1f}% at {resolution_name(main, long=True)}.")


def _quoted(name: str) -> str:
    return f"“{readable(name)}”"
