"""The parts of a report that show where a classifier fails. They are HTML, so that names of any script stay text."""

import io
from collections.abc import Iterable
from typing import Any

from PIL import Image

from cluster.report.document import Card, Gallery, Matrix
from cluster.report.tables import Table, cell, interval, resolution_name
from cluster.runs.analysis import MATRIX_CLASSES
from cluster.runs.results import wilson_interval
from pacfno.labels import readable

Analysis = dict[str, Any]

SHOWN = 20  # classes, or pairs of them, where there are too many for all
RANKED_SAMPLES = 5  # a class, on average, for one to be called the weakest
THUMBNAIL = 160


def weakest_first(analysis: Analysis) -> list[dict[str, Any]]:
    """The classes that are present, by the top of recall's interval, so that one unlucky image does not lead."""
    present = (own for own in analysis["classes"] if own["count"])
    return sorted(present, key=lambda own: wilson_interval(own["hits"], own["count"])[1] + 100 * (own["recall"] == 100))


def can_rank(classes: list[dict[str, Any]]) -> bool:
    return bool(sum(own["count"] for own in classes) >= RANKED_SAMPLES * len(classes))


def size_name(band: dict[str, Any]) -> str:
    return f"{band['least']} px" if band["least"] == band["most"] else f"{band['least']}–{band['most']} px"


def size_table(name: str, analysis: Analysis) -> Table | None:
    if len(analysis["sizes"]) < 2:
        return None
    rows = [[size_name(own), f"{own['count']:,}", cell(own["top1"]), interval(own)] for own in analysis["sizes"]]
    header = ["short side of the file", "images", "top-1", "95% interval"]
    return Table(f"Accuracy (%) by source size: {name}", header, rows, _where(analysis))


def class_tables(name: str, analysis: Analysis) -> list[Table]:
    def table(title: str, classes: list[dict[str, Any]], caption: str, folded: bool = False) -> Table:
        rows = [
            [
                _class_name(own["class"]),
                f"{own['count']:,}",
                cell(own["recall"]),
                _recall_interval(own),
                cell(own["precision"]),
            ]
            for own in classes
        ]
        header = ["class", "images", "recall", "95% interval", "precision"]
        return Table(f"{title}: {name}", header, rows, f"{_where(analysis)} {caption}", folded)

    ordered, title = weakest_first(analysis), "Recall and precision (%) by class"
    if len(ordered) <= 2 * SHOWN:
        return [table(title, sorted(ordered, key=lambda own: own["recall"]), "The weakest comes first.")]
    caption = "They are ranked by the top of recall's interval, so more images weigh more."
    weakest = table(f"The {SHOWN} weakest of {len(ordered):,} classes", ordered[:SHOWN], caption)
    every = table(title, analysis["classes"], "These are all that are present or predicted.", folded=True)
    return [weakest, every] if can_rank(ordered) else [every]


def confusions(name: str, analysis: Analysis, classes: int) -> Matrix | Table | None:
    if not analysis["confusions"]:
        return None
    by_name = {own["class"]: own for own in analysis["classes"]}
    if classes > MATRIX_CLASSES:
        rows = [
            [
                _class_name(own["label"]),
                _class_name(own["predicted"]),
                f"{own['count']:,}",
                f"{by_name[own['label']]['count']:,}",
            ]
            for own in analysis["confusions"][:SHOWN]
            if own["count"] > 1
        ]
        if not rows:  # single mistakes have no order
            return None
        return Table(
            f"The most frequent confusions: {name}", ["class", "taken for", "times", "of"], rows, _where(analysis)
        )
    counts = {(own["label"], own["predicted"]): own["count"] for own in analysis["confusions"]}
    counts |= {(label, label): own["hits"] for label, own in by_name.items()}
    grid = [[counts.get((label, predicted), 0) for predicted in by_name] for label in by_name]
    caption = f"{_where(analysis)} A row is a true class, and a column a predicted one. Shades are shares of a row."
    return Matrix(f"Confusion matrix: {name}", caption, list(map(readable, by_name)), grid)


def gallery(name: str, analysis: Analysis, pictures: Iterable[Image.Image]) -> Gallery | None:
    """`pictures` are those of the analysis's mistakes."""
    cards = []
    for own, picture in zip(analysis["mistakes"], pictures, strict=True):
        picture.thumbnail((THUMBNAIL, THUMBNAIL))
        picture.save(file := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        answer = f"{readable(own['predicted'])} ({own['probability']:.1%})"
        cards.append(Card(file.getvalue(), readable(own["label"]), answer, own["file"]))
    caption = f"{_where(analysis)} Wrong labels often show up here. predictions.csv has every image."
    return Gallery(f"Confident mistakes: {name}", caption, cards) if cards else None


def _class_name(name: str) -> str:
    return name if readable(name) == name else f"{readable(name)} ({name})"


def _recall_interval(own: dict[str, Any]) -> str:
    return "{:.0f}–{:.0f}".format(*wilson_interval(own["hits"], own["count"])) if own["count"] else cell(None)


def _where(analysis: Analysis) -> str:
    return f"On clean samples, at {resolution_name(analysis, long=True)}."
