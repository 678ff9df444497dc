"""Classify images or meshes, or find the objects in images. A small image keeps its own resolution."""

import json
import sys
from typing import Any

from pydantic import PositiveInt

from cluster.cli.parser import MODEL_HELP, Parser
from cluster.config import keys
from cluster.config.training import Share
from cluster.errors import RunError, plain_errors
from cluster.report import console
from data_shards import storage
from pacfno.config import Section


class Options(Section):
    top: PositiveInt = 3
    """How many classes a classifier gives for each file."""
    least_score: Share = 0.5
    """A detector gives the boxes that score at least this."""
    draw: str | None = None
    """A folder in which to write each image with its boxes."""


def main(argv: list[str]) -> None:
    with plain_errors():
        parser = Parser("predict", __doc__, Options)
        parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
        parser.add_argument("files", nargs="+", metavar="IMAGE", help="an image or a mesh, or a folder of them")
        parser.add_argument("--json", action="store_true", help="print a JSON list, not a table")
        named, values = parser.parse(argv)
        options = keys.build(Options, values)
        from cluster.inference import predict as prediction
        from cluster.runs.models import open_model

        model = open_model(named.model)
        if options.draw and not model.config.detector:
            raise RunError(f"--draw is for a detector's boxes, and {named.model} is a classifier; leave it out")
        files = prediction.list_files(named.files, model.config.kind)
        answers = list(prediction.predict(model, files, options.top, options.least_score))
        if options.draw:
            prediction.draw(answers, storage.absolute(options.draw))
        if named.json:
            print(json.dumps(answers, indent=1))
        elif good := [answer for answer in answers if "error" not in answer]:
            (_show_objects if model.config.detector else _show_guesses)(good)
        failures = [f"error: {answer['image']}: {answer['error']}" for answer in answers if "error" in answer]
        if failures:
            sys.exit("\n".join(failures))


def _show_guesses(answers: list[dict[str, Any]]) -> None:
    rows = [[answer["image"], answer["resolution"], *map(_named, answer["predictions"])] for answer in answers]
    console.show_table("", ["image", "px", *(f"guess {n}" for n in range(1, len(rows[0]) - 1))], rows)


def _show_objects(answers: list[dict[str, Any]]) -> None:
    rows = []
    for answer in answers:
        found = [[_named(own), *own["box"]] for own in answer["predictions"]]
        rows += [[answer["image"], *cells] for cells in found or [["nothing", *[None] * 4]]]
    console.show_table("", ["image", "object", "left", "top", "right", "bottom"], rows)


def _named(prediction: dict[str, Any]) -> str:
    return f"{prediction['name']} {prediction['probability']:.1%}"
