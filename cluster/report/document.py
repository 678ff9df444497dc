"""Figures and tables into one HTML file."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.text import Text

from cluster.report.lettering import Key
from cluster.report.tables import Table
from cluster.runs.folder import REPORT, RunFolder

DPI = 150
CSS_PIXELS_PER_INCH = 96

# Users' names stay text: "$5 or $10" is no formula.
styled = matplotlib.rc_context(
    {
        "text.parse_math": False,
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
)


class Figure(NamedTuple):
    """A finished figure."""

    title: str
    caption: str
    png: bytes
    width: int


class Matrix(NamedTuple):
    title: str
    caption: str
    names: list[str]
    counts: list[list[int]]


class Card(NamedTuple):
    jpeg: bytes
    truth: str
    answer: str
    file: str


class Gallery(NamedTuple):
    title: str
    caption: str
    cards: list[Card]


Part = Figure | Table | Matrix | Gallery | None


def canvas(width: float, height: float, rows: int = 1, columns: int = 1) -> tuple[matplotlib.figure.Figure, Any]:
    """A figure, sized in inches, and its axes as a flat array."""
    figure = matplotlib.figure.Figure((width, height), layout="constrained")
    return figure, np.ravel(figure.subplots(rows, columns))


def render(title: str, caption: str, figure: matplotlib.figure.Figure) -> Figure:
    file, key = io.BytesIO(), Key()
    for text in figure.findobj(Text):
        text.set_text(key.label(text.get_text()))
    figure.savefig(file, format="png", dpi=DPI)
    return Figure(title, caption + key.caption(), file.getvalue(), round(figure.get_figwidth() * CSS_PIXELS_PER_INCH))


def write_page(
    folder: RunFolder, title: str, summary: str, parts: Sequence[Part], findings: Sequence[str] = ()
) -> None:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    folder.write(
        REPORT, template.render(title=title, summary=summary, findings=findings, parts=list(filter(None, parts)))
    )
